"""The sums that tell how far a tensor's codes are from it."""

from samebits.formula import Value, cast, f64
from samebits.formula.primitives import total
from samebits.operations.trace import Trace, per_group


def squared_error(trace: Trace, x: Value, codes: Value) -> list[Value]:
    """Each group's sums of the squared error and of x squared. Their order is fixed."""
    restored = cast(trace.dialect.dequantize(codes, trace.grid(x.type)), x.type)
    error = f64(restored) - f64(x)
    return per_group(total(error * error), total(f64(x) * f64(x)))
