"""The nest of linear layers and convolutions: sums over windows, which feed a formula."""
