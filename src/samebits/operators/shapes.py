"""Rules for the shape of an operator's result. A length that is not known yet is None."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

Lengths: TypeAlias = tuple[int | None, ...]
# (the shapes of the tensors that are not packed, the attributes) -> the result's
ShapeRule: TypeAlias = Callable[[Mapping[str, Lengths], Any], Lengths]


def same_shape(shapes: Mapping[str, Lengths], attributes: object) -> Lengths:
    mismatch = ValueError(f"{_listed(shapes)}, but they must be the same.")
    if len(set(map(len, shapes.values()))) > 1:
        raise mismatch
    return tuple(_agreed(lengths, mismatch) for lengths in zip(*shapes.values(), strict=True))


def broadcast(shapes: Mapping[str, Lengths], attributes: object) -> Lengths:
    mismatch = ValueError(f"{_listed(shapes)}, which do not broadcast.")
    axes = zip_longest(*(shape[::-1] for shape in shapes.values()), fillvalue=1)
    return tuple(_agreed([n for n in axis if n != 1] or [1], mismatch) for axis in axes)[::-1]


def laid_out(layout: str, *lengths: int) -> tuple[int, ...]:
    """The shape of an image, or of filters, that has these lengths as NCHW."""
    return tuple(lengths["NCHW".index(axis)] for axis in layout)


def _agreed(lengths: Sequence[int | None], mismatch: ValueError) -> int | None:
    known = [length for length in lengths if length is not None]
    if any(length != known[0] for length in known[1:]):
        raise mismatch
    return known[0] if known else None


def _listed(shapes: Mapping[str, Lengths]) -> str:
    return " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
