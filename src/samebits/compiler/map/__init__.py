"""The nest that visits each element of a tensor, and reduces its groups, on any target."""
