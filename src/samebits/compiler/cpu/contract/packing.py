"""Lays the weights out in the order that a kernel reads them.

A pair of products is *loose* if the instruction would saturate it and the dialect does not, or the
other way round. Few pairs have weights so large, so they get slower steps of their own.
"""

from typing import NamedTuple

import numpy as np

from samebits.compiler.cpu.contract import winograd
from samebits.compiler.cpu.contract.dots import Dot
from samebits.compiler.cpu.contract.kernel import Shape
from samebits.compiler.cpu.contract.layer import Layer, are_loose, covering
from samebits.compiler.cpu.contract.staging import flips
from samebits.formula.sums import Pairing
from samebits.formula.types import I16, I32, I64, Array


class Steps(NamedTuple):
    offsets: Array  # from a window's corner, in bytes: one for each step, or two
    weights: Array  # [step, lane, item]
    bounds: Array  # of each block's steps, or each vector's if they are loose


class Packed(NamedTuple):
    main: Steps
    loose: Steps
    start: Array  # of each channel's sum, with the zero points' terms in it


def block_starts(layer: Layer, shape: Shape) -> tuple[Array, int]:
    """Each block's first channel, and how many channels a block has."""
    each = layer.channels // layer.groups
    count = min(each, shape.width)
    return np.add.outer(np.arange(layer.groups) * each, covering(each, count)).ravel(), count


def slots(layer: Layer, dot: Dot) -> Array:
    """The place that each item of each step stands for, or -1. A step's items are neighbours."""
    height, width, depth = layer.window
    pairing = layer.problem.pairing if dot.saturates else None
    by_tap = layer.columns.dilation > 1 or (pairing is Pairing.WITHIN_TAP and depth % 2)
    runs, length = (height * width, depth) if by_tap else (height, width * depth)
    # A run may start an item early, so that the instruction's pairs are the dialect's.
    firsts = np.arange(runs)[:, None] * length
    early = firsts % 2 * (pairing is Pairing.ALONG_WINDOW)
    within = np.arange(max(-(-(length + early.max()) // dot.depth), 1) * dot.depth) - early
    return np.where((within >= 0) & (within < length), firsts + within, -1).reshape(-1, dot.depth)


def doubtful_pairs(layer: Layer, dot: Dot) -> tuple[Array, Array, int]:
    """The pairs that are loose if their weights add up to more than a limit, and those weights."""
    if not dot.saturates:
        return layer.pairs, layer.raw, layer.pair_limit
    pairs = slots(layer, dot).reshape(-1, 2)
    pairs = pairs[(pairs >= 0).all(1)]
    if layer.problem.pairing is None:
        return pairs, layer.centred, 128
    return layer.pairs[~np.isin(layer.pairs[:, 0], pairs[:, 0])], layer.raw, 128


def pack(layer: Layer, shape: Shape, lanes: Array, staged_width: int, is_winograd: bool) -> Packed:
    """`lanes` has the channel in each lane of each block, or -1."""
    dot, (height, width, depth) = shape.dot, layer.window
    steps = (staged_width * depth * layer.rows.dilation, depth * layer.columns.dilation, 1)
    offsets = np.dot(steps, np.indices((height, width, depth)).reshape(3, -1)) * dot.x.itemsize
    # Index -1 finds a weight of zero.
    main, offsets = np.pad(layer.centred, ((0, 1), (0, 1))), np.append(offsets, 0)

    pairs, weights, limit = doubtful_pairs(layer, dot)
    is_loose = np.pad(are_loose(pairs, weights, limit), ((0, 1), (0, 0)))
    channel, pair = is_loose.nonzero()
    main[channel[:, None], pairs[pair]] -= weights[channel[:, None], pairs[pair]]
    vectors = lanes.reshape(-1, dot.lanes)
    kept = np.asarray(is_loose[vectors].any(1))
    vector, pair = kept.nonzero()
    own = weights[vectors[vector][:, :, None], pairs[pair][:, None]].astype(I16)
    loose = Steps(
        offsets[pairs[pair]], own * is_loose[vectors[vector], pair[:, None], None], _bounds(kept)
    )

    start = layer.start
    if flips(layer.source, dot.x):
        start = start + (128 if dot.x.kind == "i" else -128) * main[:-1].sum(1, I64)
    if is_winograd:
        by_pair = _by_step(main[lanes, :-1]).reshape(len(lanes), height * width, -1)
        points = winograd.transformed(by_pair)
        bounds = np.arange(len(lanes) + 1) * winograd.POINTS * depth // 2
        return Packed(Steps(offsets[:0], points, bounds), loose, start)
    places = slots(layer, dot)
    early = (places[:, 0] < 0) * 1
    offsets = offsets[places[np.arange(len(places)), early]] - early * dot.x.itemsize
    own = _by_step(main.astype(dot.w).take(places.ravel(), 1)[lanes], dot.depth)
    kept = np.asarray(own.reshape(*own.shape[:2], shape.width * dot.depth).any(2))
    kept[:, :1] = True
    return Packed(Steps(offsets[kept.nonzero()[1]], own[kept], _bounds(kept)), loose, start)


def _by_step(weights: Array, depth: int = 2) -> Array:
    """From [block, lane, place] to [block, step, lane, item]."""
    whole = np.ascontiguousarray(weights).view(I32 if depth * weights.itemsize == 4 else I16)
    return np.ascontiguousarray(whole.swapaxes(1, 2))[..., None].view(weights.dtype)


def _bounds(kept: Array) -> Array:
    return np.append(0, kept.sum(1).cumsum())
