"""Turns a layer into one step of a chain: a kernel, and the tables that it reads."""

from collections.abc import Sequence
from math import prod

import numpy as np

from samebits.compiler.contract.problem import Contraction
from samebits.compiler.cpu.chain import OWN, SHARED, Link, Place, chained, is_shared_in_vain
from samebits.compiler.cpu.comparing import comparison
from samebits.compiler.cpu.contract import depthwise, winograd
from samebits.compiler.cpu.contract.choice import Choice, choose
from samebits.compiler.cpu.contract.epilogue import specialised
from samebits.compiler.cpu.contract.kernel import Direct
from samebits.compiler.cpu.contract.layer import Layer, covering
from samebits.compiler.cpu.contract.packing import block_starts, pack
from samebits.compiler.cpu.contract.records import BLOCK, LAYER, PIXEL, TASK, table
from samebits.compiler.cpu.contract.staging import SLACK, Stager, flips
from samebits.compiler.cpu.isa import Isa
from samebits.compiler.cpu.memory import CACHE_LINE
from samebits.compiler.cpu.transposing import transposition
from samebits.compiler.cpu.work import Step, Word, Work
from samebits.compiler.problem import Spec
from samebits.formula.types import Array, Shape


def is_ready(problem: Contraction) -> bool:
    """Whether x is dense, with its channels last or in the place that the shape gives them."""
    return any(_is_dense(problem.specs[0], order) for order in (problem.channels_last, None))


def _is_dense(spec: Spec, order: Shape | None) -> bool:
    wanted = Spec.dense(spec.type, spec.shape, order).strides or ()
    return all(
        n == 1 or a == b for n, a, b in zip(spec.shape, spec.strides or (), wanted, strict=True)
    )


def contraction_work(
    problem: Contraction, operands: Sequence[Array | float], isa: Isa, threads: int
) -> Work:
    """For x, the result, and w in memory order, which is compared with the one that was packed.

    Unless x `is_ready`, it must be copied with its channels last.
    """
    if not problem.size:
        return chained([], 3)
    (x, *_), (result,), last = problem.specs, problem.results, problem.channels_last
    source, target, before, after = Place(0), Place(1), list[Link](), list[Link]()
    images, rest = x.shape[0], _in_lines(x.nbytes)
    if x.nbytes and is_ready(problem) and not _is_dense(x, last):
        source, shape = Place(SHARED), (images, x.shape[1], prod(x.shape[2:]))
        before.append(transposition(Place(0), source, x.type, shape, threads))
    if not _is_dense(result, last):
        target, shape = Place(SHARED, rest), (images, prod(result.shape[2:]), problem.channels)
        after.append(transposition(target, Place(1), result.type, shape, threads))
    links = [*before, link(Layer(problem, operands), source, target, isa, threads), *after]
    if (w := np.ravel(operands[1], "K")).size:
        links.append(comparison(Place(2), w, threads))
    if is_shared_in_vain(links):
        return contraction_work(problem, operands, isa, 1)
    return chained(links, 3, rest + result.nbytes if before or after else 0)


def link(layer: Layer, x: Place | Array, result: Place, isa: Isa, threads: int) -> Link:
    """Both tensors are dense, with their channels last."""
    return depthwise.link(layer, x, result, isa, threads) or _tiled(layer, x, result, isa, threads)


def _tiled(layer: Layer, x: Place | Array, result: Place, isa: Isa, threads: int) -> Link:
    choice, problem, depth = choose(layer, isa, threads), layer.problem, layer.window[2]
    shape, is_winograd, dot = *choice.method[:2], choice.method.shape.dot
    height, width = layer.rows.span(choice.height), layer.columns.span(choice.width)
    staged = height * width * depth * dot.x.itemsize

    starts, count = block_starts(layer, shape)
    lanes = np.where(np.arange(shape.lanes) < count, starts[:, None] + np.arange(shape.lanes), -1)
    main, loose, start = pack(layer, shape, lanes[:, : shape.width], width, is_winograd)
    classes, errors = layer.padding_errors or (np.zeros(0, int), np.zeros((1, 1), int))
    epilogue, columns = specialised(layer, start - errors, lanes, isa)
    blocks = {
        "source": starts * layer.groups // layer.channels * depth,
        "channel": starts,
        "count": count,
        "column": np.arange(len(starts)) * columns.shape[1],
        "first": main.bounds[:-1],
        "end": main.bounds[1:],
        "vector": np.arange(len(starts)) * shape.vectors,
    }
    direct = Direct(
        shape,
        epilogue,
        layer.source,
        is_partial=count < shape.width,
        has_loose=bool(len(loose.weights)),
        loose_saturate=problem.pairing is not None,
        loose_are_words=bool((np.diff(loose.offsets) == 2).all()),
        has_classes=bool(classes.size),
    )
    tasks, pixels = _tasks(layer, choice), _pixels(layer, choice, width, depth * dot.x.itemsize)
    patches = len(pixels)
    pixels = pixels[np.minimum(np.arange(patches + -patches % shape.pixels), patches - 1)]
    transformed = _in_lines(staged + SLACK)
    # An odd number of lines between the points keeps them from crowding a few sets of the cache.
    point = _in_lines(len(pixels) * depth * 2) | CACHE_LINE
    products = transformed + is_winograd * winograd.POINTS * point
    is_one_vector = layer.groups > 1 and depth in (4, 8, 16, 32)
    words: dict[str, Word] = {
        "tasks": tasks,
        "blocks": table(BLOCK, blocks),
        "pixels": pixels,
        "pixel_count": patches,
        "classes": classes * shape.lanes * 4,
        "columns": columns,
        "offsets": main.offsets,
        "weights": main.weights,
        "loose_offsets": loose.offsets,
        "loose_weights": loose.weights,
        "loose_bounds": loose.bounds,
        "ahead": max(
            main.weights.nbytes // len(starts) // (winograd.POINTS if is_winograd else 1), 4096
        ),
        "pace": -(-main.weights.nbytes * shape.pixels // (int(main.bounds[-1]) * len(pixels))),
        "stage": Stager(layer.source, dot.x, depth if is_one_vector else 32, is_one_vector),
        "height": layer.rows.length,
        "width": layer.columns.length,
        "channels": layer.inputs,
        "size": layer.images * layer.rows.length * layer.columns.length * layer.inputs,
        "filler": layer.x_zero ^ 128 * flips(layer.source, dot.x),
        "staged_height": height,
        "staged_width": width,
        "staged_channels": depth,
        "transformed": transformed,
        "products": products,
        "depth_steps": depth // 2,
        "result_line": layer.columns.outputs * layer.channels,
        "result_channels": layer.channels,
    }
    kernel = winograd.Winograd(direct) if is_winograd else direct
    step = Step(kernel, len(tasks), 1, False, [words[name] for name in LAYER[4:]])
    scratch = products + is_winograd * winograd.POINTS * len(pixels) * shape.width * 4
    # A loose step reads a little before its codes.
    buffers = (x, result, Place(OWN, CACHE_LINE))
    return Link(step, buffers, choice.threads, CACHE_LINE + scratch, choice.cycles)


def _in_lines(size: int) -> int:
    return size + -size % CACHE_LINE


def _tasks(layer: Layer, choice: Choice) -> Array:
    rows, columns, blocks = layer.rows, layer.columns, choice.method.blocks
    part, image, row, column = np.ix_(
        np.arange(choice.parts),
        np.arange(layer.images),
        covering(rows.outputs, choice.height),
        covering(columns.outputs, choice.width),
    )
    pixel = row * columns.outputs + column
    fields = {
        "image": image * rows.length * columns.length * layer.inputs,
        "row": row * rows.stride - rows.before,
        "column": column * columns.stride - columns.before,
        "result": (image * rows.outputs * columns.outputs + pixel) * layer.channels,
        "pixel": pixel,
        "first_block": part * blocks // choice.parts,
        "end_block": (part + 1) * blocks // choice.parts,
    }
    return table(TASK, fields)


def _pixels(layer: Layer, choice: Choice, staged_width: int, pixel_bytes: int) -> Array:
    patch = choice.method.patch
    row, column = np.ix_(covering(choice.height, patch), covering(choice.width, patch))
    staged = (row * layer.rows.stride * staged_width + column * layer.columns.stride) * pixel_bytes
    number = row * layer.columns.outputs + column
    return table(PIXEL, {"staged": staged, "result": number * layer.channels, "number": number})
