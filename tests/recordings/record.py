"""Records results from runtimes that cannot share an environment with the live ones.

From the repository's root, with the Python of an environment that has the runtime:

    python -m tests.recordings.record torch         # torch==2.14.1
    python -m tests.recordings.record torch-cuda    # torch==2.11.0, on an NVIDIA GPU
    python -m tests.recordings.record tensorflow    # tensorflow-cpu==2.8.4, protobuf<3.20
    python -m tests.recordings.record mxnet         # mxnet==1.9.1, numpy<1.24
    python -m tests.recordings.record saturating    # this environment, on x86 without VNNI
    python -m tests.recordings.record network       # the same

Those for tensorflow and mxnet need Python 3.8. Each case is stored as the arrays `NUMBER.FIELD`.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from tests.support import inputs


def torch_operators(device):
    import torch

    for name, low, high in (("quint8", 0, 255), ("qint8", -128, 127), ("qint32", -99, 99)):
        dtype, tensor = getattr(torch, name), partial(torch.tensor, device=device)
        for scale, zero in inputs.grids(low, high):
            x = inputs.near_ties(scale, zero, low, high, count=40)
            q = torch.quantize_per_tensor(tensor(x), scale, zero, dtype)
            fake = torch.fake_quantize_per_tensor_affine(tensor(x), scale, zero, low, high)
            results = {"codes": q.int_repr(), "y": q.dequantize(), "fake": fake}
            yield {"x": x, "scale": scale, "zero_point": zero, "ends": [low, high], **results}
        scales, zeros, x = inputs.channels(low, high)
        q = torch.quantize_per_channel(*map(tensor, (x[:, ::3], scales, zeros)), 0, dtype)
        results = {"codes": q.int_repr(), "y": q.dequantize()}
        yield {"x": x[:, ::3], "scale": scales, "zero_point": zeros, **results}


def record_torch():
    import torch

    cases = list(torch_operators("cpu"))
    for dtype in (np.uint8, np.int8, np.int32):
        for scales in inputs.scale_triples(1):
            a, b = (codes[::63][:1024].copy() for codes in inputs.code_pairs(dtype))
            a, b = (a >> 12, b >> 12) if dtype == np.int32 else (a, b)
            pair = [
                torch._make_per_tensor_quantized_tensor(torch.from_numpy(codes), scale, 5)
                for codes, scale in ((a, scales[0]), (b, scales[1]))
            ]
            total = torch.ops.quantized.add(*pair, scales[2], 5).int_repr()
            cases.append({"a": a, "b": b, "scales": scales, "sum": total})
    return torch.__version__.split("+")[0], cases


def record_saturating():
    from tests.conformance.test_contractions import saturating_cases
    from tests.runtimes.contractions import in_runtime, saturates

    cases = []
    for dialect, case in saturating_cases():
        assert saturates(dialect)
        cases.append({**case.arrays(), "y": in_runtime(case, dialect)})
    return "avx2", cases


def record_network():
    """The model is kept too, as its calibration depends on the processor."""
    import samebits as sb
    from tests.models import networks, real

    assert real.onnxruntime_here() == "onnxruntime-avx2"
    model, x = sb.load_model(networks.onnx("residual", "QDQ")), networks.samples(1, 3, 11, 13)
    tensors = real.tensors(model, {"x": x}, "onnxruntime-avx2", model.graph.computed)
    contents = {
        "model": model.path.read_bytes(),
        "tensors": b"".join(own.tobytes() for own in tensors.values()),
    }
    return "avx2", [
        {"x": x, **{key: np.frombuffer(own, np.uint8) for key, own in contents.items()}}
    ]


def record_torch_cuda():
    import torch

    from tests.runtimes.pytorch import learned_terms, observed_states, observing_modules

    cases = list(torch_operators("cuda"))
    cases.append(learned_terms(torch._fake_quantize_learnable_per_channel_affine, "cuda"))
    cases += (observed_states(module, "cuda") for module in observing_modules())
    return torch.__version__.split("+")[0], cases


def record_tensorflow():
    import tensorflow as tf

    cases = []
    for bits, narrow in ((2, False), (4, True), (8, False), (8, True), (16, False)):
        ranges = np.float32(inputs.ranges(3))
        levels, columns = 2**bits - 1 - narrow, []
        for low, high in ranges.tolist():
            step = (high - low) / levels
            x = inputs.near_ties(step, min(max(round(-low / step), 0), levels), 0, levels, count=30)
            columns.append(np.resize(inputs.with_extremes(x), 350))
        x, settings = np.stack(columns, axis=1), {"num_bits": bits, "narrow_range": narrow}
        each = list(zip(columns, ranges.tolist()))  # noqa: B905
        quantization = tf.quantization
        results = {
            "args": [quantization.fake_quant_with_min_max_args(c, *r, **settings) for c, r in each],
            "vars": [quantization.fake_quant_with_min_max_vars(c, *r, **settings) for c, r in each],
            "per_channel": quantization.fake_quant_with_min_max_vars_per_channel(
                x, *ranges.T, **settings
            ),
        }
        cases.append({"x": x, "ranges": ranges, **settings, **results})
    return tf.__version__, cases


def record_mxnet():
    import mxnet as mx

    cases = []
    for low, high in [(0.0, 255.0), *inputs.ranges(5)]:
        step = (high - low) / 255
        x = inputs.near_ties(step, -low / step, 0, 255, count=60)
        given = {"min_calib_range": low, "max_calib_range": high}
        unbounded = np.concatenate([x, inputs.extremes()[1:]])
        for data, bounds in ((unbounded, given), (np.clip(x, low, high), {})):
            # Any other rank crashes the wheel.
            results = mx.nd.contrib.quantize_asym(mx.nd.array(data[None, None]), **bounds)
            codes, scale, shift = (result.asnumpy() for result in results)
            bounds = list(bounds.values())
            cases.append(
                {
                    "x": data[None, None],
                    "bounds": bounds,
                    "codes": codes,
                    "scale": scale,
                    "shift": shift,
                }
            )
    return mx.__version__, cases


if __name__ == "__main__":
    runtime = sys.argv[1]
    version, cases = {
        "torch": record_torch,
        "torch-cuda": record_torch_cuda,
        "tensorflow": record_tensorflow,
        "mxnet": record_mxnet,
        "saturating": record_saturating,
        "network": record_network,
    }[runtime]()
    arrays = {
        f"{n}.{field}": np.asarray(value.cpu() if hasattr(value, "cpu") else value)
        for n, case in enumerate(cases)
        for field, value in case.items()
    }
    np.savez_compressed(Path(__file__).with_name(f"{runtime}-{version}.npz"), **arrays)
