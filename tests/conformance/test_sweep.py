"""A slice of the sweep over every float32."""

import numpy as np
import pytest

from scripts import sweep


def spread_over_all_floats():
    return (np.arange(sweep.CHUNK, dtype=np.uint32) * 4096 + offset for offset in (0, 2731))


@pytest.mark.parametrize("dialect", sweep.LIVE)
def test_only_documented_departures(dialect):
    counts = sweep.sweep(dialect, spread_over_all_floats)
    assert sum(counts.values()) >= 6 * sweep.CHUNK
    assert sweep.undocumented(dialect, counts) == 0


@pytest.mark.parametrize("name", sweep.ELEMENTS)
def test_float_formats(name):
    assert sweep.sweep_format(name, spread_over_all_floats) == (2 * sweep.CHUNK, 0)
