"""Matrices for the quantizers that measure their own scales."""

import ml_dtypes
import numpy as np

import samebits as sb
from tests.support import inputs

TYPES = [ml_dtypes.bfloat16, np.float16, np.float32]
WIDTH = 256


@np.errstate(invalid="ignore")
def ml_dtypes_codes(x, name):
    """Its cast, after saturating. NaN is 0 in a type that has none."""
    type = getattr(ml_dtypes, name)
    most, x = np.float32(ml_dtypes.finfo(type).max), np.float32(x)
    has_nan = np.isnan(np.float32(np.nan).astype(type))
    return (x if has_nan else np.where(np.isnan(x), 0, x)).clip(-most, most).astype(type)


def every_value(codes):
    if isinstance(codes, sb.Int):
        return np.arange(codes.min, codes.max + 1.0)
    values = np.arange(1 << codes.bits, dtype=np.uint8).view(codes.storage).astype(float)
    return np.unique(values[np.isfinite(values)])


@np.errstate(all="ignore")
def hard_rows(codes, real, count=256):
    """Weights of all sizes; then rows whose every 16 have one peak, and lie on and beside ties."""
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(real)
    least = np.log2(float(info.smallest_subnormal))
    sizes = 2.0 ** np.r_[rng.uniform(least, info.maxexp - 5, count // 4), [-5] * (count // 8)]
    rows = rng.standard_normal((len(sizes), WIDTH)) * sizes[:, None]
    rows[1::5], rows[2::5] = abs(rows[1::5]), -abs(rows[2::5])
    rows[3], rows[4], rows[5, ::2], rows[6, :128], rows[7] = 0, -0.0, -0.0, 0, 1
    rows[8::8, ::3] *= 2.0 ** rng.uniform(2 * least, 0, rows[8::8, ::3].shape)

    values = every_value(codes)
    ties = (values[1:] + values[:-1]) / 2 - (values[0] + values[-1]) // 2
    reach = [ties[-1], (values[-1] - values[0]) / 2, ties[-1] + 1]
    tied = []
    for index in range(count - len(rows)):
        step = 2.0 ** rng.integers(-12, -1) * (1, 1, rng.uniform(1, 2))[index % 3]
        row = rng.choice(inputs.neighbours((ties * step).astype(real), 1), WIDTH)
        # Some peaks are where an MX rule moves on to the next power of two.
        edge = 2.0 ** np.floor(np.log2(values[-1])) * rng.choice([1, 1.5, 1.75, 1.875, 1.9375])
        peak = np.array([(rng.choice(reach) if index % 2 else edge) * step], real)
        row[::16] = rng.choice(inputs.neighbours(peak, 3)) * (-1) ** (index // 2)
        row[1::16] = -row[::16] if index % 5 else row[1::16]
        tied.append(row)
    return np.vstack([rows.astype(real), tied])


def matrices(codes, real, count=256):
    """The whole, and parts of it in which the tensor's own peak is another."""
    rows = hard_rows(codes, real, count)
    tied = rows[-(count // 2) :]
    return [rows, tied, *((tied * factor).astype(real) for factor in (2**-14, 1e-4, 0.37))]
