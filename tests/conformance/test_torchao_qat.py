"""`swap` on torchao's `QATConfig` models, against torchao's own modules and its convert step."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.qat import MXFakeQuantizeConfig, NVFP4FakeQuantizeConfig
from torchao.quantization import qat
from torchao.quantization.qat.fake_quantize_config import Int4WeightFakeQuantizeConfig as Int4
from torchao.quantization.quant_primitives import TorchAODType, ZeroPointDomain

import samebits as sb
from samebits.torch import swap
from tests.runtimes.weights import compressed_tensors, to_numpy, to_torch
from tests.support import weights
from tests.support.bits import assert_close_sums, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")
Intx, Float8 = qat.IntxFakeQuantizeConfig, qat.Float8FakeQuantizeConfig
LEARNED = {"is_dynamic": False, "range_learning": True, "zero_point_precision": torch.float32}
CONFIGS = {
    "groups": Intx(torch.int4, group_size=32),
    "channels": Intx(torch.int8, "per_channel", scale_precision=None),
    "unsigned": Intx(torch.uint1, group_size=16, scale_precision=torch.bfloat16),
    "offset": Intx(torch.uint8, group_size=32, is_symmetric=False, scale_precision=None),
    "static": Intx(TorchAODType.INT2, group_size=32, is_dynamic=False, eps=1e-3),
    "learned": Intx(torch.int4, group_size=32, **LEARNED),
    "tokens": Intx(torch.int8, "per_token", is_symmetric=False, scale_precision=None),
    "tokens, eps": Intx(torch.int8, "per_token", is_symmetric=False, eps=2.0**-23),
    "tokens, learned": Intx(torch.int4, "per_token", is_symmetric=False, **LEARNED),
    "float8": Float8(),
    "float8, bounded": Float8(torch.float8_e5m2, hp_value_lb=1e-3, hp_value_ub=0.3),
    "float8, tensor": Float8(torch.float8_e4m3fnuz, ao.PerTensor()),
    "int4": Int4(32, torch.bfloat16),
    "int4 over float8": Int4(32),
}
INT4_WEIGHTS = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
BASES = {
    "int4 weights": INT4_WEIGHTS,
    "int8 and int4": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "float8": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "int4 for GPUs": ao.Int4WeightOnlyConfig(32),
}


def assert_same(ours, theirs):
    for got, wanted in zip(ours, theirs, strict=True):
        assert_same_bits(to_numpy(got), to_numpy(wanted))


def both_passes(module, x):
    leaf = x.clone().requires_grad_()
    y = module(leaf)
    y.backward(torch.randn(x.shape, generator=torch.manual_seed(0)).to(x.dtype) * 100)
    return [y, leaf.grad, *(own.grad for own in module.parameters())]


@pytest.mark.parametrize("real", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("name", CONFIGS)
def test_both_passes_on_ties_and_every_size(name, real):
    codes = sb.Dynamic("float8_e4m3fn" if "float8" in name else "int4").dtype
    for x in weights.matrices(codes, real, 96)[:2]:
        theirs = qat.FakeQuantizerBase.from_config(CONFIGS[name])
        ours = swap(copy.deepcopy(theirs))
        for module in (ours, theirs):
            qat.initialize_fake_quantizers(module, (to_torch(x),))
        assert_same(both_passes(ours, to_torch(x)), both_passes(theirs, to_torch(x)))
        if isinstance(theirs.config, Intx):
            assert_same([ours.scale, ours.zero_point], [theirs.scale, theirs.zero_point])


@pytest.mark.parametrize("real", [ml_dtypes.bfloat16, np.float32])
def test_the_function_equals_the_module(real):
    x = to_torch(weights.hard_rows(sb.Int.of("int4"), real, 96))
    wanted = both_passes(qat.FakeQuantizerBase.from_config(CONFIGS["groups"]), x)
    function = nn.Module()
    function.forward = lambda x: sb.fake_quantize(x, sb.Dynamic("int4", 1, 32, True), "torchao-qat")
    assert_same(both_passes(function, x), wanted)


def test_the_float8_function_equals_the_module_but_for_a_sum_at_each_peak():
    x = torch.randn(16, 64, generator=torch.manual_seed(0))
    y, dx = both_passes(qat.FakeQuantizerBase.from_config(Float8()), x)
    function = nn.Module()
    function.forward = lambda x: sb.fake_quantize(x, sb.Dynamic("float8_e4m3fn", 0), "torchao-qat")
    own_y, own_dx = both_passes(function, x)
    within = x.abs() < x.abs().amax(1, keepdim=True)
    assert_same([own_y, own_dx[within]], [y, dx[within]])
    assert_close_sums(own_dx[~within], dx[~within], 100 * 64)


class Block(nn.Module):
    """Its input has several uses, so the order in which their gradients are added shows."""

    def __init__(self):
        super().__init__()
        self.first, self.gate, self.up = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        return x + self.gate(x).tanh() * self.up(x)


def prepared(base=None, dtype=torch.float32, **configs):
    torch.manual_seed(0)
    model = Block().to(dtype)
    ao.quantize_(model, qat.QATConfig(base, step="prepare", **configs))
    return model


def trained(model):
    optimizer, dtype = torch.optim.SGD(model.parameters(), 1e-4), model.up.weight.dtype
    for x in torch.randn(4, 2, 5, 64, generator=torch.manual_seed(1)).to(dtype):
        optimizer.zero_grad()
        (model(x).square().sum() * 10).backward()
        optimizer.step()
    return list(model.state_dict().values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("base", BASES)
def test_training_gives_the_same_weights(base, dtype):
    theirs, ours = prepared(BASES[base], dtype), swap(prepared(BASES[base], dtype))
    before = theirs.first.weight.clone()
    assert ours.up.weight_fake_quantizer.dialect == "torchao-qat"
    assert_same(trained(ours), trained(theirs))
    assert theirs.first.weight.isfinite().all()
    assert not theirs.first.weight.equal(before)
    theirs.load_state_dict(ours.state_dict())


def test_learned_ranges_train_and_convert():
    models = [prepared(weight_config=CONFIGS["learned"]) for _ in range(2)]
    swap(models[0])
    for model in models:
        qat.initialize_fake_quantizers(model, (torch.ones(1, 64),))
    assert_same(*map(trained, models))
    for model in models:
        ao.quantize_(model, qat.QATConfig(INT4_WEIGHTS, step="convert"))
    assert_same(*([model.up.weight.dequantize()] for model in models))


def seen_weights(model):
    return [layer.weight_fake_quantizer(layer.weight) for layer in model.children()]


@pytest.mark.parametrize("base", list(BASES)[:3])
def test_training_sees_the_weights_that_torchao_converts_to(base):
    model = prepared(BASES[base], torch.bfloat16)
    trained(swap(model, "torchao"))
    seen = seen_weights(model)
    if base == "float8":  # whose convert step asks for a GPU
        held = [ao.Float8Tensor.from_hp(layer.weight) for layer in model.children()]
    else:
        x = torch.randn(3, 64).bfloat16()
        y = model(x)
        ao.quantize_(model, qat.QATConfig(BASES[base], step="convert"))
        held = [layer.weight for layer in model.children()]
        assert_same([y], [model(x)])
    assert_same(seen, [own.dequantize() for own in held])


@pytest.mark.parametrize(
    ("config", "dynamic"),
    [
        (CONFIGS["groups"], sb.Dynamic("int4", 1, 32, True)),
        (Intx(torch.int4, group_size=32, is_symmetric=False), sb.Dynamic("int4", 1, 32)),
        (CONFIGS["channels"], sb.Dynamic("int8", 0, symmetric=True)),
        (Float8(), sb.Dynamic("float8_e4m3fn", 0)),
    ],
    ids=["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC"],
)
def test_training_sees_the_weights_that_compressed_tensors_stores(config, dynamic):
    model = swap(prepared(dtype=torch.bfloat16, weight_config=config), "compressed-tensors")
    for seen, layer in zip(seen_weights(model), model.children(), strict=True):
        assert_same_bits(to_numpy(seen), compressed_tensors(to_numpy(layer.weight), dynamic).values)


def test_bounds_on_the_peak_hold_in_another_dialect():
    theirs = qat.FakeQuantizerBase.from_config(CONFIGS["float8, bounded"])
    x = torch.randn(3, 32) * torch.tensor([[0], [0.01], [1]])
    assert_same([swap(copy.deepcopy(theirs), "torchao")(x)], [theirs(x)])


@pytest.mark.parametrize("dialect", [None, "torchao"])
@pytest.mark.parametrize("name", ["tokens", "float8"])
def test_nan_reaches_the_loss(name, dialect):
    x = torch.randn(2, 32)
    x[1, 3] = torch.nan
    y = swap(qat.FakeQuantizerBase.from_config(CONFIGS[name]), dialect)(x)
    assert y.isnan().any(1).tolist() == [False, True]


def test_switches_copies_and_a_second_swap():
    model, x = swap(prepared(INT4_WEIGHTS, torch.bfloat16)), torch.randn(3, 64).bfloat16()
    assert_same([pickle.loads(pickle.dumps(model))(x)], [model(x)])
    assert not swap(copy.deepcopy(model), "compressed-tensors")(x).equal(model(x))
    model.apply(qat.linear.disable_linear_fake_quant)
    assert model.up.weight_fake_quantizer(x) is x


@pytest.mark.parametrize(("base", "dialect"), [("float8", None), ("int4 weights", "torchao")])
def test_under_torch_compile(base, dialect):
    eager, model = (swap(prepared(BASES[base]), dialect).up for _ in range(2))
    x = torch.randn(5, 64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(both_passes(compiled, x), both_passes(eager, x))


@pytest.mark.parametrize(
    ("config", "dialect", "cause"),
    [
        (MXFakeQuantizeConfig(), None, "a forward pass of its own"),
        (NVFP4FakeQuantizeConfig(), None, "a forward pass of its own"),
        (Intx(torch.uint4, group_size=32, zero_point_domain=ZeroPointDomain.FLOAT), None, "FLOAT"),
        (CONFIGS["learned"], "torchao", "keeps its scales"),
        (CONFIGS["int4"], "compressed-tensors", "IntxWeightOnlyConfig"),
        (Float8(), "litert", "float8_e4m3fn codes"),
    ],
)
def test_what_cannot_be_reproduced_is_named_and_nothing_is_swapped(config, dialect, cause):
    model = prepared(INT4_WEIGHTS)
    model.up = nn.Linear(64, 64)
    both = {"activation_config": config} if "MX" in repr(config) or "NV" in repr(config) else {}
    ao.quantize_(model, qat.QATConfig(weight_config=config, **both), lambda _, name: name == "up")
    with pytest.raises(ValueError, match=f"fake-quantizers: up[^;]*{cause}"):
        swap(model, dialect)
    assert type(model.gate.weight_fake_quantizer) is qat.IntxFakeQuantizer
