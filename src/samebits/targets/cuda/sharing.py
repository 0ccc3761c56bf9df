"""How a stage's work is shared among threads. No choice here changes the order of a sum."""

from typing import NamedTuple

from samebits.formula.graph import Graph, hoisted, steps_to
from samebits.formula.value import Level, Value
from samebits.targets.cuda.memory import WIDEST_ACCESS
from samebits.targets.cuda.team import BLOCK, WARP
from samebits.targets.problem import is_packed
from samebits.targets.schedule import Stage
from samebits.targets.tiling import LANES, Tiling

LONGEST_RUN = 1 << 14  # of a team that measures a row, and then finds it in the cache
SMALL_BLOCK = 128
IN_FLIGHT = 16  # elements that a thread loads before it waits for the first
MEASURED_PER_THREAD = 64  # elements, over which a thread spreads the cost of finding their grid
ROWS_PER_THREAD = 8  # by column
SUM_LANES, SUM_BATCH = 4, 4
SCALAR_BATCH = 8


class Share(NamedTuple):
    lanes: int  # elements in a vector
    batch: int  # vectors in flight
    team: int  # threads for a tile
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.team if self.team > WARP else SMALL_BLOCK

    @property
    def blocks(self) -> int:
        return -(-self.tiling.tiles * self.team // self.threads)


def share(stage: Stage, aligned: bool) -> Share:
    graph, tiling = stage.graph, stage.tiling
    lanes, batch = _vectors(graph, aligned or any(place.walk for place in stage.places))
    if tiling.by_column:
        # Each lane keeps its own parameters in registers.
        if len(hoisted(graph.outputs)) > 6 and not any(map(is_packed, graph.outputs)):
            lanes = min(lanes, 4)
        free = not graph.reductions and not tiling.own_groups
        rows = ROWS_PER_THREAD if free else tiling.tile_rows
        return Share(lanes, batch, 1, tiling._replace(tile_rows=rows, tile_length=lanes))

    length, per_thread = tiling.tile_length, lanes * batch
    if graph.has_totals:
        team = LANES // lanes
    elif graph.reductions:
        team = max(_team(length, MEASURED_PER_THREAD), min(_team(length, per_thread), 8))
    else:
        team = _team(length, per_thread)
        length = team * per_thread
    return Share(lanes, batch, team, tiling._replace(tile_rows=1, tile_length=length))


def _team(length: int, per_thread: int) -> int:
    return min(1 << ((length - 1) // per_thread).bit_length(), BLOCK)


def _vectors(graph: Graph, in_one_piece: bool) -> tuple[int, int]:
    """The lanes and the batch. Neighbours must store side by side, or the bandwidth drops."""
    read, written = (_sizes(values) for values in (graph.inputs, graph.outputs))
    if any(map(is_packed, graph.inputs + graph.outputs)):
        return 8, 4
    if graph.has_totals:
        return SUM_LANES, SUM_BATCH
    widest = max(read + written, default=4)
    if not in_one_piece:
        return max(4 // widest, 1), SCALAR_BATCH
    lanes = min(WIDEST_ACCESS // max(written, default=widest), 16 if widest == 1 else 8)
    if any(_is_wide(step) for step in steps_to(graph.outputs, lambda s: s.op == "shortcut")):
        lanes = min(lanes, 4)  # or the steps take more registers than a thread has
    return lanes, max(IN_FLIGHT // lanes, 2)


def _sizes(values: tuple[Value, ...]) -> list[int]:
    return [value.type.itemsize for value in values if value.level == Level.ELEMENT]


def _is_wide(step: Value) -> bool:
    return step.level == Level.ELEMENT and step.type.itemsize == 8
