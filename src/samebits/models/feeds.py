"""A model's inputs: fitting those that are given, and making some up."""

from collections.abc import Mapping
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from samebits.arrays.numpy import as_array
from samebits.formula import FLOATS
from samebits.formula.types import Array, Shape
from samebits.models.graph import Graph, Tensor, fits
from samebits.params import Affine, Quantized

Inputs: TypeAlias = ArrayLike | Quantized | Mapping[str, ArrayLike | Quantized]
Feed: TypeAlias = dict[str, Array]  # for one run
GENERATED_LENGTH = 16  # of an axis that the model leaves open, other than the first
MOST_GENERATED = 1 << 25  # elements


def named(graph: Graph, inputs: Inputs) -> Feed:
    """In the model's order and types."""
    names = list(graph.inputs)
    if not isinstance(inputs, Mapping):
        if len(names) != 1:
            raise TypeError(f"the model's inputs are {names}, so pass a mapping by name.")
        inputs = {names[0]: inputs}
    given = {
        name if name in names else graph.aliases.get(name, name): inputs[name] for name in inputs
    }
    if given.keys() != graph.inputs.keys() or len(given) != len(inputs):
        raise ValueError(f"the model's inputs are {names}, but those given are {list(inputs)}.")
    return {
        name: typed(given[name], own, f"the input {name!r}") for name, own in graph.inputs.items()
    }


def typed(given: ArrayLike | Quantized, tensor: Tensor, label: str) -> Array:
    if isinstance(given, Quantized):
        given = _codes_on(given, tensor, label)
    array, dtype = as_array(given, label), tensor.dtype
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        raise TypeError(f"{label} must hold numbers, not {array.dtype}.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype not in FLOATS and not np.array_equal(converted, array):
        grid = f" Its codes are on {tensor.params}: quantize real values to that grid first."
        raise ValueError(f"{label} has values that are not {dtype}.{grid * bool(tensor.params)}")
    return converted


def _codes_on(given: Quantized, tensor: Tensor, label: str) -> Array:
    """A model stores its scales as float32."""
    own, wanted = given.params, tensor.params
    if wanted is None:
        raise TypeError(f"{label} is a Quantized, but the model has no grid for it. Pass an array.")
    if not (
        isinstance(own, Affine)
        and own.axis == wanted.axis
        and np.array_equal(np.float32(own.scale), np.float32(wanted.scale))
        and np.array_equal(own.zero_point, wanted.zero_point)
    ):
        raise ValueError(f"{label} is on {own}, but the model takes codes on {wanted}.")
    return as_array(given.codes, label)


def check_shape(name: str, shape: Shape, tensor: Tensor) -> None:
    if not fits(shape, tensor.shape):
        raise ValueError(
            f"the input {name!r} has shape {shape}, but the model takes {tensor.shape}."
        )


def batches(graph: Graph, inputs: Inputs | None, generated: int = 1) -> list[Feed]:
    """The runs that some inputs stand for, as files hold them. Without any, seeded ones.

    Several runs may be stacked along the first axis, and each sample may be flat. One array is
    taken for a model's one input, whatever its name.
    """
    if inputs is None:
        rng, size = np.random.default_rng(0), sum(map(prod, usual_shapes(graph).values()))
        if size > MOST_GENERATED:
            raise ValueError(f"its inputs have {size:,} elements, too many to make up. Give them.")
        count = max(min(generated, 2**20 // max(size, 1)), 1)
        return [{n: _generated(n, t, rng) for n, t in graph.inputs.items()} for _ in range(count)]
    if isinstance(inputs, Mapping) and len(inputs) == len(graph.inputs) == 1:
        (inputs,) = inputs.values()
    runs = {
        name: _runs(name, own, graph.inputs[name]) for name, own in named(graph, inputs).items()
    }
    if len(counts := set(map(len, runs.values()))) > 1:
        raise ValueError(f"the inputs hold different numbers of samples: {sorted(counts)}.")
    return [dict(zip(runs, row, strict=True)) for row in zip(*runs.values(), strict=True)] or [{}]


def _runs(name: str, array: Array, tensor: Tensor) -> list[Array]:
    if not array.size:
        raise ValueError(f"the input {name!r} is empty.")
    if tensor.shape is None or fits(array.shape, tensor.shape):
        return [array]
    first, *rest = tensor.shape or (1,)
    sample = [length for length in rest if length is not None]
    whole = (first or 1) * prod(sample)
    if None not in rest and whole and not array.size % whole:
        # Other ways to have the right number of elements are mistakes, such as a wrong layout.
        own, wanted = ([n for n in shape if n != 1] for shape in (array.shape, sample))
        is_flat = len(own) <= 1 or (len(own) == 2 and own[1] in (whole, prod(sample)))
        if is_flat or (own[len(own) - len(wanted) :] == wanted and len(own) <= len(wanted) + 2):
            stacked = array.reshape(-1, first, *sample) if first else array.reshape(1, -1, *sample)
            return [run.reshape(run.shape if tensor.shape else ()) for run in stacked]
    if fits((1, *array.shape), tensor.shape):
        return [array[None]]
    check_shape(name, array.shape, tensor)
    return [array]


def usual_shapes(graph: Graph) -> dict[str, Shape]:
    return {name: _usual_shape(tensor) for name, tensor in graph.inputs.items()}


def _usual_shape(tensor: Tensor) -> Shape:
    lengths = enumerate((None, None) if tensor.shape is None else tensor.shape)
    return tuple(n if n is not None else GENERATED_LENGTH if axis else 1 for axis, n in lengths)


def _generated(name: str, tensor: Tensor, rng: np.random.Generator) -> Array:
    dtype, shape = tensor.dtype, _usual_shape(tensor)
    if dtype in FLOATS:
        return rng.standard_normal(shape).astype(dtype)
    if dtype.itemsize <= 2 and dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    # Wider integers are masks or indices, and an index must stay within its table.
    ends = (1, 2) if "mask" in name else (0, 100) if name.endswith("input_ids") else (0, 2)
    return rng.integers(*ends, shape).astype(dtype)
