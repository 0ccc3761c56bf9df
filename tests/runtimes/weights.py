"""The libraries that quantize a language model's weights, run eagerly on the CPU.

Each function takes a matrix and a `Dynamic`, and gives a `Result` of NumPy arrays.
"""

from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

import samebits as sb


class Result(NamedTuple):
    codes: np.ndarray
    scale: np.ndarray
    values: np.ndarray  # dequantized
    zero_point: np.ndarray | None = None
    of_tensor: np.ndarray | None = None


def to_torch(array):
    bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name, torch.uint8))


def to_numpy(tensor, like=None):
    """`like` names the type that a tensor of bits stands for."""
    name = like or str(tensor.dtype).removeprefix("torch.")
    bits = tensor.detach().contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(getattr(ml_dtypes, name, name))


def _result(*parts):
    return Result(*(to_numpy(own) if torch.is_tensor(own) else own for own in parts))


def nibbles(packed):
    data = to_numpy(packed, "uint8")
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


def _float_codes(data, codes):
    bits = nibbles(data) if codes.bits == 4 else to_numpy(data, "uint8")
    return bits.view(codes.storage)


def block_shape(x, dynamic):
    if dynamic.block_size is None:
        return tuple(x.shape) if dynamic.axis is None else (1, x.shape[1])
    return dynamic.block_size if isinstance(dynamic.block_size, tuple) else (1, dynamic.block_size)


def _granularity(x, dynamic):
    from torchao.quantization import PerBlock, PerRow, PerTensor

    if dynamic.block_size:
        return PerBlock(block_shape(x, dynamic))
    return PerTensor() if dynamic.axis is None else PerRow()


def torchao_tensor(w, dynamic, mode="RCEIL"):
    from torchao import quantization as ao
    from torchao.prototype.mx_formats import ScaleCalculationMode, mx_tensor, nvfp4_tensor

    codes = dynamic.dtype
    if isinstance(codes, sb.Int):
        mapping = ao.MappingType["SYMMETRIC" if dynamic.symmetric else "ASYMMETRIC"]
        if mode == "INT8":
            return ao.Int8Tensor.from_hp(w, _granularity(w, dynamic), mapping)
        target = getattr(torch, str(codes))
        return ao.IntxUnpackedToInt8Tensor.from_hp(
            w, block_shape(w, dynamic), target, mapping_type=mapping
        )
    if codes.has_tensor_scale:
        own = nvfp4_tensor.per_tensor_amax_to_scale(w.abs().max())
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(w, per_tensor_scale=own)
    element = {6: f"fp6_{codes.element[7:11]}", 4: torch.float4_e2m1fn_x2}.get(codes.bits)
    element = element or getattr(torch, codes.element)
    if codes.block_size:
        return mx_tensor.MXTensor.to_mx(w, element, 32, ScaleCalculationMode[mode])
    return ao.Float8Tensor.from_hp(w, element, _granularity(w, dynamic))


def torchao(x, dynamic, mode="RCEIL"):
    w, codes = to_torch(x), dynamic.dtype
    # Its block formats refuse float16, and widen the rest.
    q = torchao_tensor(
        w.float() if codes.block_size and x.dtype == np.float16 else w, dynamic, mode
    )
    if isinstance(codes, sb.Int):
        return _result(q.qdata, q.scale, q.dequantize(), q.zero_point)
    of_tensor = getattr(q, "per_tensor_scale", None)
    return _result(_float_codes(q.qdata, codes), q.scale, q.dequantize(w.dtype), None, of_tensor)


def compressed_args(dynamic):
    from compressed_tensors.quantization import QuantizationArgs

    codes, size = dynamic.dtype, dynamic.block_size
    fields = {"num_bits": codes.bits, "symmetric": dynamic.symmetric}
    fields["type"] = "int" if isinstance(codes, sb.Int) else "float"
    if isinstance(size, tuple):
        return QuantizationArgs(**fields, strategy="block", block_structure=list(size))
    if size is None:
        return QuantizationArgs(**fields, strategy="tensor" if dynamic.axis is None else "channel")
    if codes.block_size:
        fields["scale_dtype"] = torch.float8_e4m3fn if codes.has_tensor_scale else torch.uint8
    strategy = "tensor_group" if str(codes) == "nvfp4" else "group"
    return QuantizationArgs(**fields, strategy=strategy, group_size=size)


def compressed_state(w, args, siblings=()):
    """A layer's tensors before they are compressed, as llm-compressor calibrates them."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    state = {"weight": w}
    if args.strategy == "tensor_group":
        ends = torch.stack([end for own in (w, *siblings) for end in own.aminmax()])
        state["weight_global_scale"] = generate_gparam(ends.min(), ends.max())
    rows, columns = args.block_structure or (1, args.group_size or w.shape[1])
    rows = w.shape[0] if args.strategy == "tensor" else rows
    padding = (0, -w.shape[1] % columns, 0, -w.shape[0] % rows)
    padded = torch.nn.functional.pad(w, padding) if any(padding) else w
    groups = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero_point = calculate_qparams(
        groups.amin((1, 3)), groups.amax((1, 3)), args, state.get("weight_global_scale")
    )
    state["weight_scale"] = (scale[0] if args.strategy == "tensor" else scale).to(w.dtype)
    return state if args.symmetric else state | {"weight_zero_point": zero_point}


def compressed_tensors(x, dynamic):
    from compressed_tensors import compressors
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize

    codes, args = dynamic.dtype, compressed_args(dynamic)
    state = compressed_state(to_torch(x), args)
    if codes.bits == 6 or (codes.bits == 4 and str(codes) == "float4_e2m1fn"):
        scale = state["weight_scale"]
        q = quantize(state["weight"], scale, None, args)
        if codes.block_size:
            stored = compressors.mx_utils.compress_mx_scale(scale, torch.uint8)
            values = dequantize(q, compressors.mx_utils.decompress_mx_scale(stored), args=args)
            scale = to_numpy(stored, codes.scale_type)
        else:
            values = dequantize(q, scale, args=args)
        return _result(to_numpy(q).astype(codes.storage), scale, values)
    name = {"nvfp4": "nvfp4-pack", "mxfp4": "mxfp4-pack", "mxfp8": "mxfp8"}.get(str(codes), "naive")
    compressor = compressors.BaseCompressor.get_value_from_registry(f"{name}-quantized")
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    stored = compressor.compress(state, scheme)
    q = stored.get("weight", stored.get("weight_packed"))
    return _result(
        q if isinstance(codes, sb.Int) else _float_codes(q, codes),
        to_numpy(stored["weight_scale"], getattr(codes, "scale_type", None)),
        compressor.decompress(stored, scheme)["weight"],
        stored.get("weight_zero_point"),
        stored.get("weight_global_scale"),
    )


def _modelopt_blocks(w, dynamic):
    size = dynamic.block_size
    if dynamic.dtype.bits == 4 or dynamic.dtype.block_size:
        return {-1: size}
    return size and dict(zip((-2, -1), block_shape(w, dynamic), strict=True))


def modelopt_tensor(w, dynamic):
    """With its scales."""
    from modelopt.torch.quantization import qtensor

    name, size = str(dynamic.dtype), dynamic.block_size
    kind = getattr(qtensor, ("FP8" if name == "float8_e4m3fn" else name.upper()) + "QTensor")
    if dynamic.dtype.bits == 4:
        return kind.quantize(w, size)
    if name == "mxfp8":
        return kind.quantize(w)
    blocks = _modelopt_blocks(w, dynamic)
    return kind.quantize(w, axis=None if size else dynamic.axis, block_sizes=blocks)


def modelopt(x, dynamic):
    codes, (q, scale, *of_tensor) = dynamic.dtype, modelopt_tensor(to_torch(x), dynamic)
    second = {"double_scale": of_tensor[0]} if of_tensor else {}
    values = q.dequantize(scale=scale, block_sizes=_modelopt_blocks(x, dynamic), **second)
    if str(codes) == "int4":
        first_high = nibbles(q._quantized_data).reshape(-1, 2)[:, ::-1].reshape(x.shape)
        return _result(first_high.astype(np.int8) - 8, 1 / scale.double(), values)
    if not codes.block_size:
        return _result(q._quantized_data, scale, values)
    scale = to_numpy(scale, codes.scale_type)
    return _result(_float_codes(q._quantized_data, codes), scale, values, None, *of_tensor)


def gfloat(x, dynamic):
    """It works in float64, a block at a time."""
    import gfloat
    from gfloat import formats

    codes = dynamic.dtype
    info = getattr(formats, f"format_info_mxfp{codes.bits}_{codes.element[7:11]}")
    stored, values = [], []
    for block in x.astype(float).reshape(-1, 32):
        scale = gfloat.compute_scale_amax(info.etype.emax, block)
        stored.append(list(gfloat.encode_block(info, scale, block / scale)))
        values.append(list(gfloat.decode_block(info, stored[-1])))
    stored = np.uint8(stored)
    return Result(
        stored[:, 1:].reshape(x.shape).view(codes.storage),
        stored[:, 0].view(ml_dtypes.float8_e8m0fnu),
        np.reshape(values, x.shape).astype(x.dtype),
    )


def matmul_nbits(x, dynamic):
    """The values come from multiplying by the identity, which loses the sign of a zero."""
    from onnx import helper
    from onnxruntime import InferenceSession
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    x = np.float32(x) if x.dtype == ml_dtypes.bfloat16 else x  # which it cannot take
    bits, size, (rows, columns) = dynamic.dtype.bits, dynamic.block_size, x.shape
    config = nbits.DefaultWeightOnlyQuantConfig(size, dynamic.symmetric, bits=bits)
    packed, scale, zeros = nbits.DefaultWeightOnlyQuantizer(config).qbits_block_quant(x.T.copy())

    def unpacked(data, length):
        items = data.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return (items & dynamic.dtype.max).reshape(rows, -1)[:, :length]

    given = {"a": np.eye(columns, dtype=np.float32), "b": packed, "s": np.float32(scale)}
    given |= {} if dynamic.symmetric else {"z": zeros}
    sizes = {"K": columns, "N": rows, "bits": bits, "block_size": size}
    node = helper.make_node("MatMulNBits", given, ["y"], domain="com.microsoft", **sizes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(own.dtype), own.shape)
        for name, own in given.items()
    ]
    graph = helper.make_graph([node], "g", inputs, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (values,) = InferenceSession(model.SerializeToString()).run(None, given)
    zero_point = None if dynamic.symmetric else unpacked(zeros, scale.shape[1])
    return Result(unpacked(packed, columns), scale, values.T.astype(x.dtype), zero_point)


LIBRARIES = {
    "torchao": torchao,
    **{
        f"torchao-{mode}": partial(torchao, mode=mode.upper())
        for mode in ("floor", "ceil", "even", "int8")
    },
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "ocp": gfloat,
    "onnxruntime-nbits": matmul_nbits,
}
