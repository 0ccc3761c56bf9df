"""Whether an `out` array could overwrite an input before it is read."""

from samebits.compiler.problem import Spec


def clashes(address: int, spec: Spec, out_address: int, out: Spec) -> bool:
    """In place, element for element, is safe. Any other sharing of a span of memory may not be."""
    if (address, spec.type.itemsize, spec[1:]) == (out_address, out.type.itemsize, out[1:]):
        return False
    (start, end), (out_start, out_end) = _span(address, spec), _span(out_address, out)
    return start < out_end and out_start < end


def _span(address: int, spec: Spec) -> tuple[int, int]:
    reaches = [(n - 1) * step for n, step in zip(spec.shape, spec.strides or (), strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return address + below, address + above + spec.type.itemsize
