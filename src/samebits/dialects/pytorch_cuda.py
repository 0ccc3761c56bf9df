"""PyTorch's CUDA kernels: today's, and those just after and before commit 4d6110939a72."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from samebits.dialects import pytorch
from samebits.dialects.common import clamp_to_codes, replace_nan, steps_from_zero, within_codes
from samebits.dialects.derived import masked
from samebits.dialects.dialect import Dialect, Gradient, Verified
from samebits.dialects.measuring import observer_rule
from samebits.formula import AffineGrid, Value, cast, clamp, f32, f64, rint, widen


def quantize(x: Value, grid: AffineGrid) -> Value:
    scaled = f64(f32(x)) / f64(grid.scale)
    rounded = rint(scaled)
    return rounded + f64(grid.zero_point)


def quantize_legacy(x: Value, grid: AffineGrid) -> Value:
    scaled = f64(f32(x)) / f64(grid.scale)
    shifted = scaled + f64(grid.zero_point)
    return rint(shifted)


@dataclass(frozen=True)
class FakeQuantize:
    """The three revisions differ in how they round, and in the learnable backward's branch."""

    code: Callable[[Value, AffineGrid], Value]
    clamps_before_branching: bool

    def forward(self, x: Value, grid: AffineGrid) -> Value:
        code = self.code(x, grid)
        code = replace_nan(code, rint(cast(grid.zero_point, code.type)))
        clamped = clamp(f32(code), grid.codes.min, grid.codes.max)
        return steps_from_zero(clamped, grid) * f32(grid.scale)

    def inside(self, x: Value, grid: AffineGrid) -> Value:
        return within_codes(self.code(x, grid), grid.codes)

    def learnable_gradient(self, dy: Value, x: Value, grid: AffineGrid, factor: Value) -> Gradient:
        dy, x, grid, codes = f32(dy), f32(x), pytorch.backward_grid(grid), grid.codes
        code = self.code(x, grid.affine(grid.scale, cast(grid.zero_point, codes.storage)))
        in_range = within_codes(code, codes)
        clamped = clamp_to_codes(code, codes)
        steps = f32(steps_from_zero(clamped, grid))
        error = steps * grid.scale - x
        # After clamping, the lowest and the highest code count as out of range.
        interior = (clamped > codes.min) & (clamped < codes.max)
        branch = interior if self.clamps_before_branching else in_range
        terms = pytorch.learnable_terms(dy, grid, f32(factor), steps, error, branch)
        return Gradient(masked(dy, in_range), *terms)


def _revision(dialect: Dialect[AffineGrid], fake: FakeQuantize) -> Dialect[AffineGrid]:
    return replace(
        dialect,
        fake_quantize=fake.forward,
        inside=fake.inside,
        learnable_gradient=fake.learnable_gradient,
    )


_TODAY = Dialect(
    name="pytorch-cuda",
    description="PyTorch's CUDA kernels: quantize divides in float64",
    verified=(Verified("torch CUDA kernels", "source"),),
    grid=AffineGrid,
    quantize=quantize,
    dequantize=pytorch.dequantize_by_given_scale,
    measure=observer_rule,
)
_PATCH = replace(
    _TODAY,
    name="pytorch-patch",
    description="PyTorch's CUDA source once it added the zero point after rounding (2020)",
    verified=(Verified("pytorch commit 4d6110939a72", "source"),),
)
_LEGACY = replace(
    _TODAY,
    name="pytorch-legacy",
    description="PyTorch's CUDA source while it added the zero point before rounding",
    verified=(Verified("the parent of pytorch commit 4d6110939a72", "source"),),
    quantize=quantize_legacy,
)

DIALECTS = (
    _revision(
        _TODAY, FakeQuantize(lambda x, grid: pytorch.zero_point_after(widen(x), grid), False)
    ),
    _revision(_PATCH, FakeQuantize(lambda x, grid: pytorch.zero_point_after(f32(x), grid), True)),
    _revision(_LEGACY, FakeQuantize(lambda x, grid: pytorch.zero_point_before(f32(x), grid), True)),
)
