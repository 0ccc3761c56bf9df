"""Linear layers and convolutions whose accumulators sit on ties."""

from typing import NamedTuple

import numpy as np

import samebits as sb
from tests.support.interpreter import interpreted


class Shapes(NamedTuple):
    """Channels last. Filters with two axes make a linear layer."""

    x: tuple
    w: tuple
    stride: tuple = (1, 1)
    padding: object = "valid"
    dilation: tuple = (1, 1)


class Case(NamedTuple):
    shapes: Shapes
    x: sb.Quantized
    w: sb.Quantized
    bias: object
    params: object

    def run(self, dialect, clamp=None):
        """Our codes, or accumulators."""
        if self.is_linear:
            y = sb.linear(*self[1:], dialect, clamp)
        else:
            y = sb.conv2d(*self[1:], dialect, *self.shapes[2:], "NHWC", clamp)
        return y if self.params is None else y.codes

    @property
    def is_linear(self):
        return len(self.shapes.w) == 2

    @property
    def groups(self):
        return self.shapes.x[-1] // self.shapes.w[-1]

    @property
    def step(self):
        return np.float64(self.x.params.scale) * np.float64(self.w.params.scale)

    def arrays(self):
        """All that was drawn, by name, for a recording."""
        grids = {"x": self.x.params, "w": self.w.params, "y": self.params or self.x.params}
        values = {f"{name}_{i}": own._values[i] for name, own in grids.items() for i in (0, 1)}
        return {"x": self.x.codes, "w": self.w.codes, "bias": self.bias, **values}

    def with_arrays(self, arrays):
        def grid(name, like):
            scale, zero = (arrays[f"{name}_{i}"] for i in (0, 1))
            return like and sb.Affine(scale, zero, like.dtype, like.axis)

        x, w = (
            sb.Quantized(arrays[n], grid(n, q.params)) for n, q in zip("xw", self[1:3], strict=True)
        )
        return Case(self.shapes, x, w, arrays["bias"], grid("y", self.params))


def _codes(rng, shape, zero_point, dtype, narrow):
    span = sb.Int.of(dtype)
    if narrow:
        return (zero_point + rng.integers(-1, 2, shape)).astype(dtype)
    # The end codes come often, so that pairs of products saturate.
    return rng.integers(span.min - 40, span.max + 40, shape).clip(span.min, span.max).astype(dtype)


def case(
    shapes,
    dialect,
    x_type="int8",
    w_type="int8",
    seed=0,
    *,
    per_channel=True,
    w_zero=None,
    bias="i4",
):
    """One pixel of each channel is on a tie or beside it.

    With an odd seed the codes are close to their zero points, which puts every pixel near one.
    The ratio of the scales is a round number for half of the seeds.
    """
    rng, narrow, is_round = np.random.default_rng(seed), seed % 2, seed % 4 >= 2
    span, channels, size = sb.Int.of(x_type), shapes.w[0], np.prod(shapes.w[1:])
    x_zero, zero = (0, 0) if x_type == "int16" else rng.integers(span.min + 1, span.max, 2).tolist()
    w_zero = (0 if w_type == "int8" else 131) if w_zero is None else w_zero
    x = _codes(rng, shapes.x, x_zero, x_type, narrow)
    w = _codes(
        rng, shapes.w, np.reshape(w_zero, (-1,) + (1,) * (len(shapes.w) - 1)), w_type, narrow
    )
    w = np.maximum(w, -127) if w_type == "int8" else w

    least = 2.0**-30 * span.steps  # which keeps the biases in int32
    ratios = least * (1 / least) ** rng.random(channels) if narrow else np.full(channels, 0.01)
    ratios = ratios / (1 if narrow else np.sqrt(size))
    x_scale, scale = np.float32(
        2.0 ** -rng.integers(3, 7, 2) if is_round else rng.uniform(0.01, 0.1, 2)
    )
    if is_round:
        ratios = 2.0 ** np.ceil(np.log2(ratios)) * rng.choice([1, 1, 0.75, 0.625], channels)
    w_scale = np.float32(
        ratios * scale / x_scale * (1 if is_round else rng.uniform(1, 1.3, channels))
    )
    grid = (
        sb.Affine(w_scale, w_zero, w_type, 0)
        if per_channel
        else sb.Affine(w_scale[0], w_zero, w_type)
    )
    blank = Case(
        shapes,
        sb.Quantized(x, sb.Affine(x_scale, x_zero, x_type)),
        sb.Quantized(w, grid),
        None,
        None,
    )
    params = sb.Affine(scale, zero, x_type)
    if bias is None:
        return blank._replace(params=params)

    sums = interpreted(blank.run, dialect).reshape(-1, channels)
    chosen = sums[rng.integers(len(sums), size=channels), np.arange(channels)]
    ties = rng.integers(span.min, span.max, channels) - zero + 0.5
    ratios = blank.step / scale
    if dialect.startswith("pytorch"):
        return blank._replace(bias=np.float32((ties / ratios - chosen) * blank.step), params=params)
    # Double rounding moves a tie by half a unit of its first rounding.
    ties += rng.choice([0, 0, -1, 1], channels) * 2.0 ** np.floor(np.log2(ratios))
    wanted = np.rint(ties / ratios) + rng.integers(-1, 2, channels)
    return blank._replace(bias=np.int64(wanted - chosen).astype(bias), params=params)
