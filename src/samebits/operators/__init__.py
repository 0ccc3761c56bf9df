"""Operators as records, and the binding of one to the types and shapes of its operands."""

# Each family's records list themselves as they are made.
from samebits.operators import quantizing, training, arithmetic, contraction  # noqa: F401, I001
from samebits.operators import pooling, activations, moving, narrow_codes, rescaling  # noqa: F401
