"""Users' grids as the tools take them, and their single groups."""

from typing import Any

import numpy as np

from samebits.analysis.arrays import as_numpy
from samebits.compiler.problem import Grouping
from samebits.formats import Block
from samebits.params import Affine, Params, Range, grid_of

Grid = Affine | Range


def refuse_blocks(call: str, params: object) -> None:
    if isinstance(codes := getattr(params, "dtype", None), Block):
        raise ValueError(
            f"{call}: the tools do not take {codes}. Only llama.cpp has it, and it codes whole "
            "blocks by a search, not single values."
        )


def on_host(call: str, params: Any) -> Grid:
    refuse_blocks(call, params)
    if not isinstance(params, Affine | Range):
        raise TypeError(
            f"{call}: params must be an Affine or a Range, not {type(params).__name__}."
        )
    if params._form.is_checked:
        return params
    values = (
        o if type(o) in (int, float) else as_numpy(o, f"{call}: params") for o in params._values
    )
    own = dict(zip(parameters(params), values, strict=True))
    return type(params)(**own, dtype=params.dtype, axis=params.axis, block_size=params.block_size)


def one_group(grid: Grid, index: int = 0) -> Grid:
    """One channel's or block's grid, with the same formulas, for a tensor of any shape."""
    if grid.axis is None:
        return grid
    values = tuple(np.asarray(o.flat[index]) if np.ndim(o) else o for o in grid._values)
    grouping = Grouping((0,), grid._form.grouping.block_sizes[-1:])
    group: Grid = grid_of(grid._form._replace(grouping=grouping), values)
    return group


def group_at(grid: Grid, at: tuple[int, ...]) -> Grid:
    return one_group(grid, group_index(grid, np.broadcast_shapes(*map(np.shape, grid._values)), at))


def group_index(grid: Grid, shape: tuple[int, ...], at: tuple[int, ...]) -> int:
    """That of an element's group, in a flattened parameter of this shape."""
    if not (blocks := grid._form.grouping.blocks):
        return 0 if grid.axis is None else at[grid.axis]
    block = list(at)
    for axis, size in blocks.items():
        block[axis] //= size
    return int(np.ravel_multi_index(block, shape)) if shape else 0


def parameters(grid: Params) -> dict[str, Any]:
    pairs = zip(grid._form.kind.parameters, grid._values, strict=True)
    return {own.name: value for own, value in pairs}
