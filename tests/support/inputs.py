"""Inputs that sit on and beside rounding ties. The recorder runs this on Python 3.8 too."""

import numpy as np

SCALES = (1.0, 3.0, 0.1, 0.02, 1 / 255, 2 / 255, 0.0473, 7.3e-6, 1234.5)


def neighbours(values, reach=2):
    found, up, down = [values], values, values
    with np.errstate(over="ignore"):
        for _ in range(reach):
            up = np.nextafter(up, np.array(np.inf, values.dtype))
            down = np.nextafter(down, np.array(-np.inf, values.dtype))
            found += [up, down]
    return np.concatenate(found)


def edges(dtype=np.float32):
    """Zeros, denormals, and the least normal numbers."""
    wide = np.float64 if dtype == np.float64 else np.float32
    tiny = np.finfo(wide).tiny
    values = np.array([0, tiny * np.finfo(wide).eps, tiny / 2, tiny, 1.5 * tiny], wide)
    return np.concatenate([values, -values]).astype(dtype)


def extremes(dtype=np.float32):
    with np.errstate(over="ignore"):
        return np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 1e19, -1e19, 3e38, -3e38]).astype(
            dtype
        )


def near_ties(scale, zero_point, low, high, dtype=np.float32, count=300):
    """Finite values around the half-steps of a grid, a little beyond its ends too."""
    rng = np.random.default_rng(7)
    if high - low <= count:
        codes = np.arange(low - 3, high + 3, dtype=np.float64)
    else:
        marks = [mark + np.arange(-3.0, 3.0) for mark in (low, zero_point, high)]
        codes = np.concatenate([*marks, np.floor(rng.uniform(low, high, count))])
    steps = np.concatenate([codes + 0.5, codes[::7], rng.uniform(low, high, 40)]) - zero_point
    with np.errstate(over="ignore"):
        values = np.concatenate([neighbours((steps * scale).astype(dtype)), edges(dtype)])
    return values[np.isfinite(values)]


def with_extremes(values):
    return np.concatenate([values, extremes(values.dtype)])


def grids(low, high):
    """(scale, zero point) pairs, with odd, even and outermost zero points."""
    middle = (low + high + 1) // 2
    zero_points = (middle + 1, middle, low, high, min(middle + 3, high), max(middle - 3, low))
    return [(scale, zero_points[index % 6]) for index, scale in enumerate(SCALES)]


def channels(low, high, dtype=np.float32):
    """Scales, zero points, and a row of near-ties for each."""
    pairs = grids(low, high)
    rows = [near_ties(np.float32(scale), zero, low, high, dtype) for scale, zero in pairs]
    length = max(map(len, rows))
    scales, zero_points = zip(*pairs)  # noqa: B905
    return np.array(scales), np.array(zero_points), np.stack([np.resize(r, length) for r in rows])


def ranges(count, seed=3):
    """Round and awkward [min, max] pairs, some of which miss zero."""
    fixed = [(-10, 10), (-6, 6), (0, 1), (0, 5), (-1, 1), (1, 2), (-3, -1), (-0.1, 63.65), (-1, 0)]
    rng = np.random.default_rng(seed)
    drawn = np.sort(rng.standard_normal((count, 2)) * 10 ** rng.uniform(-4, 3, (count, 1)))
    return [(float(low), float(high)) for low, high in np.float32([*fixed, *drawn])]


def samples(count=150, seed=5):
    """Short tensors of all magnitudes, one-sided and constant ones among them."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((count, 24)) * 10 ** rng.uniform(-8, 5, (count, 1))
    rows[0::5], rows[1::5] = np.abs(rows[0::5]), -np.abs(rows[1::5])
    rows[2::5, 0] = np.abs(rows[2::5]).max(axis=1)
    rows[2::5, 1] = -rows[2::5, 0]
    rows[3], rows[4], rows[8] = 0, 2.5, np.linspace(-1, 1, 24)
    return rows.astype(np.float32)


def code_pairs(dtype):
    """Every pair of 8-bit codes, or 65,536 drawn pairs of wider ones."""
    info = np.iinfo(dtype)
    if info.bits == 8:
        codes = np.arange(info.min, info.max + 1).astype(dtype)
        return np.repeat(codes, 256), np.tile(codes, 256)
    rng = np.random.default_rng(11)
    limit = min(info.max, 2**30)
    drawn = rng.integers(-limit, limit, (2, 65536)) >> rng.integers(0, min(info.bits, 30), 65536)
    return drawn[0].astype(dtype), drawn[1].astype(dtype)


def scale_triples(count=6):
    """Scales for an add. Round ones put many sums on ties."""
    fixed = [(1, 1, 2), (0.1, 0.1, 0.2), (0.01, 0.03, 0.02), (0.1, 0.7, 0.2), (0.1, 0.5, 0.6)]
    drawn = 10 ** np.random.default_rng(13).uniform(-2.5, -0.5, (count, 3))
    return [tuple(map(float, triple)) for triple in (*fixed, *drawn)]
