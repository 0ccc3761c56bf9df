"""What an audit learns from running a model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis.subject import Grid
from samebits.formula.types import Array
from samebits.params import Dynamic

GENERATED_LENGTH = 16  # of an axis that the model leaves open, other than the first


class Node(NamedTuple):
    """A node's inputs and output, as the real runtime had them."""

    name: str
    kind: str  # the model's name for the operator
    op: str
    tensors: tuple[Array, ...]
    grids: tuple[Grid | Dynamic, ...]
    output: Array
    clamp: tuple[int, int] | None = None


class Uncovered(NamedTuple):
    name: str
    kind: str
    reason: str = "not a quantize, dequantize or add of codes"


class Input(NamedTuple):
    type: np.dtype[Any]
    shape: Sequence[int | None]


def feeds(wanted: Mapping[str, Input], given: Mapping[str, Array] | None) -> dict[str, Array]:
    """The given arrays in the model's types, or else seeded ones."""
    if given is None:
        return {name: _generated(name, *spec) for name, spec in wanted.items()}
    if len(given) == len(wanted) == 1:
        given = dict(zip(wanted, given.values(), strict=True))
    if given.keys() != wanted.keys():
        raise ValueError(
            f"the model's inputs are {list(wanted)}, but those given are {list(given)}."
        )
    return {name: _fitted(name, np.asarray(given[name]), *spec) for name, spec in wanted.items()}


def _generated(name: str, type: np.dtype[Any], shape: Sequence[int | None]) -> Array:
    rng = np.random.default_rng(0)
    lengths = [
        n if n is not None else GENERATED_LENGTH if axis else 1 for axis, n in enumerate(shape)
    ]
    if type.kind == "f":
        return rng.standard_normal(lengths).astype(type)
    if type.itemsize <= 2 and type.kind in "iu":
        return rng.integers(np.iinfo(type).min, np.iinfo(type).max, lengths, type, endpoint=True)
    # Wider integers are masks or indices, and an index must stay within its table.
    ends = (1, 2) if "mask" in name else (0, 100) if name.endswith("input_ids") else (0, 2)
    return rng.integers(*ends, lengths).astype(type)


def _fitted(name: str, array: Array, type: np.dtype[Any], shape: Sequence[int | None]) -> Array:
    fitted = array.astype(type)
    if type.kind != "f" and not np.array_equal(fitted, array):
        raise ValueError(f"the input {name!r} has values that are not {type}.")
    known = [n for n in shape if n is not None]
    if array.ndim != len(shape) and array.size == np.prod(known):
        return fitted.reshape([n or 1 for n in shape])
    if array.ndim != len(shape) or any(
        n not in (None, m) for n, m in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(
            f"the input {name!r} has shape {array.shape}, but the model takes {tuple(shape)}."
        )
    return fitted
