"""Tensors that are not plain CPU ones: meta, fake, on CUDA (simulated) and on other devices."""

import copy
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import samebits as sb
from samebits.torch import FakeQuantize, LearnableFakeQuantize, swap
from tests.cuda.simulator import simulated_driver
from tests.cuda.test_adapters import torch_on_gpu
from tests.runtimes.pytorch import observed_states, observing_modules

pytestmark = pytest.mark.filterwarnings("ignore")

MODE = FakeTensorMode(allow_non_fake_inputs=True)
PLACES = {"real": torch.clone, "meta": lambda t: t.to("meta"), "fake": MODE.from_tensor}
FLOATS, CODES = torch.ones(3), torch.ones(3, dtype=torch.int8)
SCALE, GRID = torch.tensor(0.5), sb.Affine(0.5)
# Each has two tensors, and a function of them.
PAIRS = {
    "scale": (FLOATS, SCALE, lambda x, s: sb.fake_quantize(x, sb.Affine(s), "pytorch")),
    "zero point": (FLOATS, CODES[0], lambda x, z: sb.quantize(x, sb.Affine(1, z), "litert").codes),
    "range": (FLOATS, SCALE, lambda x, m: sb.fake_quantize(x, sb.Range(0, m), "tensorflow")),
    "codes": (CODES, SCALE, lambda q, s: sb.dequantize((q, sb.Affine(s)), "pytorch")),
    "addend": (CODES, CODES, lambda a, b: sb.add((a, GRID), (b, GRID), GRID, "pytorch").codes),
    "gradient": (FLOATS, FLOATS, lambda dy, x: sb.fake_quantize_grad(dy, x, GRID, "pytorch")[0]),
    "out": (FLOATS, FLOATS, lambda x, out: sb.fake_quantize(x, GRID, "pytorch", out=out)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_tensors_without_values_do_not_mix_with_others(name):
    *tensors, function = PAIRS[name]
    for places in itertools.product(PLACES, repeat=2):
        first, second = (PLACES[place](t) for place, t in zip(places, tensors, strict=True))
        if places[0] != places[1]:
            with pytest.raises(ValueError, match=r"one device|others are fake"):
                function(first, second)
        else:
            result = function(first, second)
            kind = "meta" if result.is_meta else "fake" if type(result) is FakeTensor else "real"
            assert (kind, result.shape) == (places[0], (3,))


@pytest.mark.parametrize("place", ["meta", "fake"])
def test_numpy_data_is_refused_beside_a_scale_without_a_value(place):
    with pytest.raises(ValueError, match="cannot read"):
        sb.fake_quantize(np.ones(3), sb.Affine(PLACES[place](SCALE)), "pytorch")


def test_a_compiled_call_refuses_a_meta_scale_too():
    with pytest.raises((ValueError, RuntimeError), match="one device"):
        torch.compile(PAIRS["scale"][2], backend="aot_eager")(FLOATS, SCALE.to("meta"))


@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
def test_a_module_on_the_meta_device(kind):
    module = swap(kind(sb.Dynamic("int8", 0)).to("meta"))
    assert module(FLOATS.to("meta")).is_meta
    with pytest.raises(ValueError, match="one device"):
        module(FLOATS)


@pytest.mark.parametrize(
    ("device", "hip", "named"),
    [
        ("cuda:0", "6.4", "cuda:0, an AMD GPU under ROCm"),
        ("mps", None, "mps"),
        ("xpu", None, "xpu"),
    ],
)
def test_other_devices_are_named(device, hip, named):
    with (
        mock.patch.object(torch.version, "hip", hip),
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(torch.Tensor, "is_cuda", bool(hip)),
        mock.patch.object(torch.Tensor, "device", torch.device(device)),
        pytest.raises(ValueError, match=f"quantize: runs on CPUs and NVIDIA GPUs, not on {named}"),
    ):
        sb.quantize(torch.ones(37), GRID, "pytorch")


def test_with_no_dialect_a_model_follows_its_device():
    """`pytorch-cuda` is what the vectors recorded on a GPU check."""
    differences = 0
    with simulated_driver():
        for module in list(observing_modules())[::5]:
            moved = swap(copy.deepcopy(module))
            assert moved.dialect == "pytorch"
            with torch_on_gpu():
                assert moved.dialect == "pytorch-cuda"
                states = observed_states(moved, "cpu")
            on_cuda = observed_states(swap(copy.deepcopy(module), "pytorch-cuda"), "cpu")
            on_cpu = observed_states(module, "cpu")
            assert all(np.array_equal(states[name], on_cuda[name]) for name in states)
            differences += any(not np.array_equal(states[name], on_cpu[name]) for name in states)
    assert differences == 4


def test_a_named_dialect_stays_on_any_device():
    module = swap(FakeQuantize(), "pytorch")
    with torch_on_gpu():
        assert module.dialect == "pytorch"


@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
def test_nan_reaches_the_loss_on_cuda_without_waiting(kind):
    module = kind(dialect="tensorflow")
    with simulated_driver(), torch_on_gpu():
        y = module(torch.tensor([1.0, torch.nan]))
    assert y.isnan().all()
    assert module.scale.isfinite().all()
