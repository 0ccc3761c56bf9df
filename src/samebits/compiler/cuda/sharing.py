"""How a stage's work is shared among threads. No choice here changes the order of a sum.

The numbers were tuned on an H100.
"""

from typing import NamedTuple

from samebits.compiler.cuda.memory import WIDEST_ACCESS
from samebits.compiler.cuda.team import BLOCK, WARP
from samebits.compiler.map.schedule import Stage
from samebits.compiler.map.tiling import LANES, Tiling
from samebits.compiler.problem import is_packed
from samebits.formula.graph import Graph, hoisted, usual_steps
from samebits.formula.value import Level, Value

LONGEST_RUN = 1 << 14  # of a team that measures a row, and then finds it in the cache
SMALL_BLOCK = 128
MEASURED_BYTES = 128  # for each thread. With more, the rows in flight overflow the cache.


class Share(NamedTuple):
    lanes: int  # elements in a vector
    batch: int  # vectors that a thread loads before it waits for the first
    aligned: bool
    team: int  # threads for a tile
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.team if self.team > WARP else SMALL_BLOCK

    @property
    def blocks(self) -> int:
        return -(-self.tiling.tiles * self.team // self.threads)


def share(stage: Stage, arrays_aligned: bool) -> Share:
    graph, tiling, lanes = stage.graph, stage.tiling, _lanes(stage, arrays_aligned)
    aligned, batch = arrays_aligned and tiling.rows_start_on(lanes), _batch(graph, lanes)
    # Where an element costs few bytes, a thread needs more of them to pay for finding its place.
    is_light = max(_sizes(graph.outputs), default=1) == 1 or lanes < 4
    if tiling.by_column:
        free = not graph.reductions and not tiling.own_groups
        rows = (16 if is_light else 4) if free else tiling.tile_rows
        return Share(lanes, batch, aligned, 1, tiling._replace(tile_rows=rows, tile_length=lanes))

    length = tiling.tile_length
    if graph.has_totals:
        team = LANES // lanes
    elif graph.reductions:
        team = _team(length, MEASURED_BYTES // max(_sizes(graph.inputs)), lanes)
    else:
        per_thread = 64 if is_light else 16
        team = _team(length, per_thread, lanes)
        strips = max(round(tiling.length / (team * per_thread)), 1)
        length = -(-max(tiling.length, 1) // (strips * team * lanes)) * team * lanes
    batch = batch if length > 2 * team * lanes else 2
    return Share(lanes, batch, aligned, team, tiling._replace(tile_rows=1, tile_length=length))


def _team(length: int, per_thread: int, lanes: int) -> int:
    """A short row still gets several threads, since one alone would store scraps."""
    wanted = max(-(-length // per_thread), min(-(-length // max(2 * lanes, 8)), 8))
    return min(1 << (wanted - 1).bit_length(), BLOCK)


def _batch(graph: Graph, lanes: int) -> int:
    writes = bool(_sizes(graph.outputs))
    if graph.has_totals:
        return 4 if writes else 8
    if lanes >= (8 if graph.reductions and writes else 16):
        return 2
    return 8 if lanes <= 2 else 4


def _lanes(stage: Stage, arrays_aligned: bool) -> int:
    """Neighbouring threads must store side by side, so a vector is one access where it can be."""
    graph, tiling = stage.graph, stage.tiling
    if any(map(is_packed, graph.inputs + graph.outputs)):
        return 8
    if graph.has_totals:
        return 2  # A sum has LANES chains to a tile, so fewer to a thread gives more threads.
    read, written = _sizes(graph.inputs), _sizes(graph.outputs)
    widest = max(read + written, default=4)
    lanes = min(WIDEST_ACCESS // max(written, default=widest), 16 if widest == 1 else 8)
    # Wide steps, and many parameters in each lane, would take more registers than a thread has.
    if 8 in _sizes(usual_steps(graph.outputs)) or (
        tiling.by_column and len(hoisted(graph.outputs)) > 2
    ):
        lanes = min(lanes, 4)
    if not any(place.walk for place in stage.places):
        while lanes > 1 and not (arrays_aligned and tiling.rows_start_on(lanes)):
            lanes //= 2
    return lanes


def _sizes(values: tuple[Value, ...]) -> list[int]:
    return [value.type.itemsize for value in values if value.level == Level.ELEMENT]
