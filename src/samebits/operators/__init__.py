"""Operators as records, and the binding of one to the types and shapes of its operands."""

# Each family's records list themselves as they are made.
from samebits.operators import quantizing, training, arithmetic, narrow_codes, rescaling  # noqa: F401, I001
