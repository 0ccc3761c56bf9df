"""Forward cells. Each function takes a float tensor, and gives the contest for one job on it."""

from functools import partial

import numpy as np
import tensorflow as tf
import torch
from onnx import helper
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from torchao.quantization import quant_primitives as torchao

import samebits as sb
from benchmarks import formulas
from benchmarks.cell import OWN, Contest
from benchmarks.formulas import compilers
from samebits.compat import executorch as executorch_drop_in
from samebits.compat import mxnet as mxnet_drop_in
from samebits.compat import tensorflow as tensorflow_drop_in
from tests.runtimes import executorch, litert, pytorch
from tests.runtimes import onnxruntime as ort
from tests.runtimes.pytorch import decomposed, to_torch

ORT = "ONNX Runtime"
ADD_SCALES, ADD_ZEROS = (0.0213, 0.0371, 0.0457), (121, 130, 127)
assert executorch  # imported for its kernels


def tensor_of(x):
    return to_torch(x) if x.flags.c_contiguous else torch.from_numpy(x)


def grid_for(x, axis):
    """An int8 grid, and its scale and zero point shaped to broadcast against x."""
    if axis is None:
        return sb.Affine(0.0237, 3), np.float32([0.0237]), np.float32([3])
    scale = np.linspace(0.02, 0.03, x.shape[axis], dtype=np.float32)
    zero = np.arange(x.shape[axis], dtype=np.int32) % 7
    shape = [-1 if index == axis % x.ndim else 1 for index in range(x.ndim)]
    return sb.Affine(scale, zero, axis=axis), scale.reshape(shape), np.float32(zero).reshape(shape)


def contest(call, peers, read, written):
    return Contest(call, call, peers, read, written)


def in_onnxruntime(maker, x, grid):
    if x.dtype.name not in ("float32", "float16"):
        return {}
    axis = {} if grid.axis is None else {"axis": grid.axis}
    return {
        ORT: partial(maker(x, np.asarray(grid.scale, x.dtype), grid.zero_point, "int8", **axis), x)
    }


def with_own(peers, dialect, own):
    """ONNX Runtime is a peer in every cell, and the runtime in its own."""
    if dialect == "onnxruntime":
        return {OWN if name == ORT else name: peer for name, peer in peers.items()}
    return peers | ({OWN: own()} if own else {})


def affine_peers(formula, maker, x, axis):
    grid, scale, zero = grid_for(x, axis)
    return grid, compilers(formula, x, scale, zero) | in_onnxruntime(maker, x, grid)


def pytorch_grid(grid):
    return (
        (grid.scale, grid.zero_point)
        if grid.axis is None
        else (to_torch(grid.scale), to_torch(grid.zero_point), grid.axis)
    )


def fake_quantize(x, axis=None):
    grid, peers = affine_peers(formulas.fake_quantize, ort.fake_quantizer, x, axis)
    own = (
        torch.fake_quantize_per_tensor_affine
        if axis is None
        else torch.fake_quantize_per_channel_affine
    )
    peers[OWN] = partial(own, tensor_of(x), *pytorch_grid(grid), -128, 127)
    return contest(lambda: sb.fake_quantize(x, grid, "pytorch"), peers, x.nbytes, x.nbytes)


def pytorch_quantizer(x, grid):
    own = torch.quantize_per_tensor if grid.axis is None else torch.quantize_per_channel
    return partial(own, tensor_of(x), *pytorch_grid(grid), torch.qint8)


def quantize(x, axis=None, dialect="pytorch"):
    grid, peers = affine_peers(formulas.quantize, ort.quantizer, x, axis)
    tensor, codes = tensor_of(x), np.empty(x.shape, np.int8)
    arguments = (grid.scale, grid.zero_point, -128, 127, torch.int8)

    def own():
        if dialect.startswith("litert"):
            stored = litert.Tensor(codes, grid.scale, grid.zero_point)
            return partial(
                litert.operator(
                    dialect, "QUANTIZE", litert.Tensor(x), stored, threads=sb.get_num_threads()
                ),
                x,
            )
        if dialect == "executorch":
            return lambda: decomposed.quantize_per_tensor.out(
                tensor, *arguments, out=torch.empty(x.shape, dtype=torch.int8)
            )
        if dialect == "pytorch-decomposed":
            return partial(decomposed.quantize_per_tensor, tensor, *arguments)
        return pytorch_quantizer(x, grid)

    peers = with_own(peers, dialect, own if x.dtype == np.float32 else None)
    return contest(lambda: sb.quantize(x, grid, dialect).codes, peers, x.nbytes, x.size)


def dequantize(x, axis=None, dialect="pytorch"):
    grid, scale, zero = grid_for(x, axis)
    q = sb.quantize(x, grid, dialect)
    node = helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], axis=axis or 0)
    session = ort.session(
        [node], {"q": q.codes}, {"s": np.float32(grid.scale), "z": np.int8(grid.zero_point)}, ["y"]
    )
    peers = compilers(formulas.dequantize, q.codes, scale, zero) | {
        ORT: partial(session.run, None, {"q": q.codes})
    }
    peers = with_own(peers, dialect, lambda: pytorch_quantizer(x, grid)().dequantize)
    return contest(lambda: sb.dequantize(q, dialect), peers, x.size, x.nbytes)


def other_axes(x, axis):
    return tuple(index for index in range(x.ndim) if axis is None or index != axis % x.ndim)


def dynamic_quantize(x, axis=None, dialect="pytorch"):
    dynamic, tensor = sb.Dynamic("uint8", axis), tensor_of(x)
    peers = compilers(formulas.dynamic_quantize, x, axes=other_axes(x, axis))
    if axis is None:
        peers[ORT] = partial(ort.dynamic_quantizer(x), x)

    def observe_and_quantize():
        observer = torch.ao.quantization.PerChannelMinMaxObserver(axis)
        return torch.quantize_per_channel(
            observer(tensor), *observer.calculate_qparams(), axis, torch.quint8
        )

    whole = partial(torch.quantize_per_tensor_dynamic, tensor, torch.quint8, False)
    peers = with_own(peers, dialect, lambda: whole if axis is None else observe_and_quantize)
    return contest(lambda: sb.quantize(x, dynamic, dialect), peers, x.nbytes, x.size)


def add(x, dialect):
    a, b = np.random.default_rng(0).integers(0, 256, (2, *x.shape), np.uint8)
    grids = [
        sb.Affine(scale, zero, "uint8") for scale, zero in zip(ADD_SCALES, ADD_ZEROS, strict=True)
    ]
    peers = compilers(formulas.add, a, b, scales=ADD_SCALES, zeros=ADD_ZEROS)
    peers[ORT] = partial(ort.adder(a, b, ADD_SCALES, ADD_ZEROS), a, b)
    qa, qb = sb.Quantized(a, grids[0]), sb.Quantized(b, grids[1])

    def own():
        if dialect == "pytorch":
            return partial(
                torch.ops.quantized.add,
                *map(pytorch.quantized, (a, b), ADD_SCALES, ADD_ZEROS),
                ADD_SCALES[2],
                ADD_ZEROS[2],
            )
        if dialect == "executorch":
            arguments = executorch_arguments(to_torch(a), to_torch(b))
            return lambda: decomposed.add.out(*arguments, out=torch.empty_like(arguments[0]))
        tensors = map(litert.Tensor, (a, b, a), ADD_SCALES, ADD_ZEROS)
        return partial(
            litert.operator(
                dialect, "ADD", *tensors, options=litert.add_options(), threads=sb.get_num_threads()
            ),
            a,
            b,
        )

    return contest(
        lambda: sb.add(qa, qb, grids[2], dialect).codes,
        with_own(peers, dialect, own),
        2 * x.size,
        x.size,
    )


def executorch_arguments(a, b):
    grids = [(scale, zero, 0, 255) for scale, zero in zip(ADD_SCALES, ADD_ZEROS, strict=True)]
    return a, *grids[0], b, *grids[1], *grids[2]


def add_drop_in(x):
    result = add(x, "executorch")
    arguments = executorch_arguments(
        *np.random.default_rng(0).integers(0, 256, (2, *x.shape), np.uint8)
    )
    result.ours = lambda: executorch_drop_in.add(*arguments)
    return result


def requantize(x, dialect):
    scales, zeros = ADD_SCALES[:2], (3, -5)
    source, grid = map(sb.Affine, scales, zeros)
    q = sb.quantize(x, source, dialect)
    peers = compilers(formulas.requantize, q.codes, scales=scales, zeros=zeros)
    tensors = map(litert.Tensor, (q.codes, q.codes), scales, zeros)
    peers[OWN] = partial(
        litert.operator(dialect, "QUANTIZE", *tensors, threads=sb.get_num_threads()), q.codes
    )
    return contest(lambda: sb.requantize(q, grid, dialect).codes, peers, x.size, x.size)


def tensorflow_fake_quant(x, axis=None, *, drop_in=False):
    _, peers = affine_peers(formulas.fake_quantize, ort.fake_quantizer, x, axis)
    low, high = (
        (-3.0, 3.1)
        if axis is None
        else np.linspace([-3, 3], [-2, 4], x.shape[-1], dtype="f4").T.copy()
    )
    name = (
        "fake_quant_with_min_max_args"
        if axis is None
        else "fake_quant_with_min_max_vars_per_channel"
    )
    ends = (low, high) if axis is None else map(tf.constant, (low, high))
    peers[OWN] = partial(getattr(tf.quantization, name), tf.constant(x), *ends)
    grid = sb.Range(low, high, "uint8", axis)
    result = contest(lambda: sb.fake_quantize(x, grid, "tensorflow"), peers, x.nbytes, x.nbytes)
    if drop_in:
        result.ours = partial(getattr(tensorflow_drop_in, name), x, low, high)
    return result


def tensorflow_qdq(x, axis=None, *, measured):
    grid = sb.Dynamic("int8", axis) if measured else sb.Range(-3.0, 3.1)
    if measured:
        peers = compilers(formulas.dynamic_fake_quantize, x, axes=other_axes(x, axis))
    else:
        _, peers = affine_peers(formulas.fake_quantize, ort.fake_quantizer, x, axis)
    ends = (tf.fill([] if axis is None else [x.shape[axis]], end) for end in (-3.0, 3.1))
    own = tf.quantization.quantize_and_dequantize_v2
    peers[OWN] = partial(own, tf.constant(x), *ends, range_given=not measured, axis=axis)
    return contest(lambda: sb.fake_quantize(x, grid, "tensorflow-qdq"), peers, x.nbytes, x.nbytes)


def mxnet(x, *, measured):
    """MXNet cannot be installed beside the others, so these cells have only the other peers."""
    peers = (dynamic_quantize if measured else quantize)(x).peers
    peers["PyTorch"] = peers.pop(OWN)
    bounds = () if measured else (-3.0, 3.1)
    return contest(lambda: mxnet_drop_in.quantize_asym(x, *bounds), peers, x.nbytes, x.size)


def int4_blocks(x, size, *, measured):
    x = x.reshape(-1, x.shape[-1])
    dynamic, tensor, blocks = sb.Dynamic("int4", 1, size), to_torch(x), x.reshape(-1, size)
    grid, shape = sb.calibrate(x, dynamic, "onnxruntime"), (1, size)
    scale, zero = to_torch(grid.scale), to_torch(grid.zero_point)
    if not measured:
        parameters = (grid.scale.reshape(-1, 1), np.float32(grid.zero_point).reshape(-1, 1))
        peers = compilers(formulas.quantize, blocks, *parameters, low=-8, high=7)
        peers[OWN] = partial(
            ort.quantizer(
                x, grid.scale, grid.zero_point, "int4", axis=1, block_size=size, widen=False
            ),
            x,
        )
        peers["torchao"] = partial(
            torchao.quantize_affine, tensor, shape, scale, zero, torch.int8, -8, 7
        )
        return contest(lambda: sb.quantize(x, grid, "onnxruntime").codes, peers, x.nbytes, x.size)

    def in_torchao():
        chosen = torchao.choose_qparams_affine(
            tensor, torchao.MappingType.ASYMMETRIC, shape, torch.int8, -8, 7
        )
        return torchao.quantize_affine(tensor, shape, *chosen, torch.int8, -8, 7)

    def in_onnxruntime():
        outputs = (
            np.empty(x.size // 2, "u1"),
            np.empty(len(blocks), "f4"),
            np.empty(len(blocks), "u1"),
        )
        quantize_matmul_4bits(outputs[0], columns, *outputs[1:], size, *x.shape, False)

    columns = x.T.copy()
    peers = compilers(formulas.dynamic_quantize, blocks, axes=(1,), steps=15)
    peers |= {OWN: in_onnxruntime, "torchao": in_torchao}
    return contest(lambda: sb.quantize(x, dynamic, "onnxruntime"), peers, x.nbytes, x.size)
