"""The layers without weights in each of LiteRT's kernel sets, and what each refuses."""

from dataclasses import replace

from samebits.dialects import litert_activations as activations
from samebits.dialects import litert_pooling as pooling
from samebits.dialects import litert_softmax as softmax
from samebits.dialects.dialect import Formula
from samebits.dialects.grid import AffineGrid
from samebits.dialects.litert_grids import is_8_bit, power_of
from samebits.dialects.restricted import Demands, Restricted, are_same
from samebits.dialects.window import copy, max_pool
from samebits.formula import Value, equal, f32

_BYTES, _ALL = ("int8", "uint8"), ("int8", "uint8", "int16")


def _centred(source: AffineGrid, grid: AffineGrid) -> Demands:
    if is_8_bit(source):
        return {}
    both = equal(source.zero_point, 0) & equal(grid.zero_point, 0)
    return {both: "int16 codes must have a zero point of 0"}


def _fraction(source: AffineGrid, grid: AffineGrid) -> Demands:
    if is_8_bit(source):
        return {}
    exponent, is_near = power_of(grid)
    return _centred(source, grid) | {
        is_near & equal(exponent, -15): "params must have a scale of 1/32768"
    }


def _unit(grid: AffineGrid) -> Demands:
    """The codes run from 0 to 1."""
    count = 256**grid.codes.storage.itemsize
    holds = equal(grid.zero_point, -count // 2) & (abs(f32(grid.scale) * count - 1) <= 0.001)
    return {holds: f"params must have a scale of 1/{count} and a zero point of {-count // 2}"}


def _probabilities(source: AffineGrid, grid: AffineGrid) -> Demands:
    return _unit(grid) if grid.codes.storage.name == "int8" else _fraction(source, grid)


def _not_too_fine(source: AffineGrid, grid: AffineGrid) -> Demands:
    ratio = f32(source.scale) / 128 / f32(grid.scale)
    return {ratio < 1: "params must have a scale above 1/128 of that of x"}


def _unscaled(source: AffineGrid, grid: AffineGrid) -> Demands:
    return {are_same(source, grid): "every input must be on the grid params"}


def _joinable(source: AffineGrid, grid: AffineGrid) -> Demands:
    return _unscaled(source, grid) if grid.codes.storage.name == "int8" else _centred(source, grid)


def _nearly_unscaled(source: AffineGrid, grid: AffineGrid) -> Demands:
    near: Value = abs(f32(source.scale) - f32(grid.scale)) <= 1e-6
    return {near & equal(source.zero_point, grid.zero_point): "params must be the grid of x"}


REFERENCE = {
    "max_pool2d": Restricted(max_pool, _ALL),
    "average_pool2d": Restricted(pooling.average_pool, _ALL),
    "mean": Restricted(pooling.mean, _ALL),
    "concatenate": Restricted(pooling.concatenate, _ALL, _joinable),
    "pad": Restricted(copy, _ALL),
    "softmax": Restricted(softmax.softmax, _ALL, _probabilities, may_widen=True),
    "logistic": Restricted(activations.logistic, _ALL, _fraction),
    "tanh": Restricted(activations.tanh, _ALL, _fraction),
    "hard_swish": Restricted(activations.hard_swish, _BYTES, _not_too_fine),
    "relu": Restricted(activations.relu, _ALL),
}


def _changed(**formulas: Formula) -> dict[str, Restricted]:
    return {name: replace(REFERENCE[name], formula=own) for name, own in formulas.items()}


OPTIMIZED = _changed(
    mean=pooling.mean_optimized,
    softmax=softmax.softmax_optimized,
    logistic=activations.logistic_optimized,
    tanh=activations.tanh_optimized,
)
XNNPACK = _changed(
    mean=pooling.mean_xnnpack, logistic=activations.logistic_xnnpack, tanh=activations.tanh_xnnpack
)
_SIGNED = REFERENCE | _changed(
    softmax=softmax.softmax_micro,
    logistic=activations.logistic_micro,
    tanh=activations.tanh_micro,
    relu=activations.relu_micro,
)
_MICRO_DEMANDS = {
    "average_pool2d": _nearly_unscaled,
    "concatenate": _unscaled,
    "softmax": lambda source, grid: _unit(grid) if is_8_bit(source) else _fraction(source, grid),
    "logistic": lambda source, grid: (
        _fraction(source, grid)
        or {equal(grid.zero_point, -128): "params must have a zero point of -128"}
    ),
}
MICRO = {
    name: replace(
        own,
        types=tuple(type for type in own.types if type != "uint8"),
        demands=_MICRO_DEMANDS.get(name, own.demands),
    )
    for name, own in _SIGNED.items()
}
