"""How LiteRT's kernels read a grid."""

from samebits.dialects.fixed_point import binary_exponent, power_of_two
from samebits.dialects.grid import AffineGrid
from samebits.formula import Value, f32, f64, i32


def is_8_bit(*grids: AffineGrid) -> bool:
    return all(grid.codes.storage.itemsize == 1 for grid in grids)


def wide_scale(grid: AffineGrid) -> Value:
    """A model stores its scales as float32. Ratios of them are taken in float64."""
    return f64(f32(grid.scale))


def steps(q: Value, grid: AffineGrid) -> Value:
    return i32(q) - i32(grid.zero_point)


def power_of(grid: AffineGrid) -> tuple[Value, Value]:
    """The scale's nearest power of two, and whether it is within the source's 0.001 of it."""
    exponent = binary_exponent(wide_scale(grid) * 1.5)
    ratio = wide_scale(grid) / power_of_two(exponent)
    return exponent, (ratio > 2**-0.001) & (ratio < 2**0.001)
