"""`samebits.torch` against the modules that it stands in for."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import samebits as sb
from samebits.compat import pytorch as drop_ins
from samebits.torch import FakeQuantize, LearnableFakeQuantize, swap
from tests.support import calls
from tests.support.training import (
    IMAGES,
    LABELS,
    QCONFIGS,
    assert_same_state,
    network,
    prepared,
    prepared_pt2e,
    train,
    train_through_switches,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("kind", QCONFIGS)
def test_training_ends_with_identical_weights(kind):
    theirs, ours = prepared(kind), prepared(kind)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (theirs, ours)]
    assert swap(ours) is ours
    assert sum(isinstance(m, FakeQuantize | LearnableFakeQuantize) for m in ours.modules()) >= 7
    for model, optimizer in zip((theirs, ours), optimizers, strict=True):
        train_through_switches(model, optimizer)
    assert_same_state(ours, theirs)
    assert not torch.equal(ours[1].weight, network()[1].weight)


def test_learned_parameters_get_pytorchs_gradients():
    theirs = prepared("learnable")
    train(theirs, 3)
    for module in theirs.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.enable_param_learning()
    ours = swap(copy.deepcopy(theirs))
    train(theirs, 1), train(ours, 1)
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad)


@pytest.mark.parametrize("kind", ["plain", "fused"])
def test_state_dicts_copies_and_convert(kind):
    theirs, ours = prepared(kind), swap(prepared(kind))
    train(ours, 5)
    theirs.load_state_dict(ours.state_dict())
    fresh = swap(prepared(kind))
    fresh.load_state_dict(theirs.state_dict())
    restored = pickle.loads(pickle.dumps(ours))
    assert list(map(type, restored.modules())) == list(map(type, ours.modules()))
    assert_same_state(restored, ours)
    outputs = [
        ao.convert(model.eval())(IMAGES[:50]) for model in (theirs, fresh, copy.deepcopy(ours))
    ]
    assert torch.equal(outputs[0], outputs[1])
    assert torch.equal(outputs[0], outputs[2])


def test_pt2e():
    theirs, ours = prepared_pt2e("fused"), swap(prepared_pt2e("fused"))
    assert any(isinstance(module, FakeQuantize) for module in ours.modules())
    # Some releases of torchao convert no model that has PyTorch's modules beside their own.
    assert not any(isinstance(module, ao.FakeQuantize) for module in ours.modules())
    for model in (theirs, ours):
        train(model, 10)
        model.apply(pt2e.disable_observer)
        train(model, 3)
    assert_same_state(ours, theirs)
    assert torch.equal(
        convert_pt2e(copy.deepcopy(ours))(IMAGES[:32]), convert_pt2e(theirs)(IMAGES[:32])
    )


@pytest.mark.parametrize(
    "module",
    [
        ao.FakeQuantize(ao.MinMaxObserver, 0, 255, qscheme=torch.per_tensor_symmetric),
        ao.FakeQuantize(ao.PerChannelMinMaxObserver, -8, 7, dtype=torch.qint8, ch_axis=1, eps=0.3),
        pt2e.FakeQuantize(
            pt2e.MovingAverageMinMaxObserver,
            0,
            65535,
            dtype=torch.uint16,
            qscheme=torch.per_tensor_symmetric,
        ),
        pt2e.FusedMovingAvgObsFakeQuantize(
            averaging_constant=0.3, qscheme=torch.per_tensor_symmetric
        ),
        pt2e.learnable_fake_quantize.LearnableFakeQuantize(pt2e.PerChannelMinMaxObserver),
    ],
)
def test_observer_settings_are_reproduced(module):
    ours = pickle.loads(pickle.dumps(swap(copy.deepcopy(module))))
    for seed in range(4):
        x = torch.from_numpy(calls.tensor((5, 6), seed=seed, finite=True))
        assert torch.equal(ours(x), module(x))
    assert_same_state(ours, module)


def test_what_cannot_be_reproduced_is_named_and_nothing_changes():
    class Own(ao.FakeQuantize):
        def forward(self, x):
            return x

    model = nn.ModuleDict(
        {"fine": ao.FakeQuantize(), "own": Own(), "histogram": ao.default_histogram_fake_quant()}
    )
    with pytest.raises(ValueError, match=r"own \(Own\).*histogram.*HistogramObserver"):
        swap(model)
    assert type(model["fine"]) is ao.FakeQuantize
    with pytest.raises(ValueError, match=r"quantizers: 0 \(Own\)[^;]*, like 2 more\.$"):
        swap(nn.Sequential(Own(), Own(), Own()))
    with pytest.raises(ValueError, match="no fake-quantizers"):
        swap(network())


@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
@pytest.mark.parametrize("dialect", [*calls.DIALECTS, "onnxruntime-nbits"])
def test_modules_use_their_dialect(dialect, kind):
    x = torch.from_numpy(calls.tensor((5, 60), finite=True))
    module = kind(sb.Dynamic("int8", 0, symmetric=True), dialect, "min-max")
    y = module(x)
    assert torch.equal(
        y, sb.fake_quantize(x, module.params, dialect, kind is LearnableFakeQuantize)
    )
    assert (y - x).abs().max() <= 1.01 * module.scale.max()
    module.disable_fake_quant()
    assert torch.equal(module(x), x)


def test_learned_parameters_are_kept_valid():
    module = LearnableFakeQuantize().enable_param_learning()
    module.scale.data.fill_(-1), module.zero_point.data.fill_(300)
    assert module(torch.tensor([-1.0, 1.0])).tolist() == [-255 * 2.0**-23, 0]


@pytest.mark.parametrize("kind", QCONFIGS)
def test_a_swapped_model_compiles_whole(kind):
    # The hooks through which `prepare_qat` calls quantizers are closed to `torch.compile`.
    qconfig = QCONFIGS[kind]()
    eager = swap(
        nn.Sequential(
            nn.Flatten(),
            nn.Linear(64, 32),
            qconfig.weight(),
            nn.Linear(32, 10),
            qconfig.activation(),
        )
    )
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for switch in (
        ao.enable_observer,
        ao.disable_fake_quant,
        ao.enable_fake_quant,
        ao.disable_observer,
    ):
        for module, parameters in ((eager, eager), (compiled, model)):
            parameters.apply(switch)
            train(module, 2)
    assert_same_state(model, eager)


def test_a_swapped_model_exports():
    model = swap(prepared("fused"))
    train(model, 2)
    model.eval().apply(ao.disable_observer)
    assert torch.equal(
        torch.export.export(model, (IMAGES[:9],)).module()(IMAGES[:9]), model(IMAGES[:9])
    )


@pytest.mark.parametrize("dialect", ["onnxruntime", "tensorflow"])
def test_convert_takes_the_grid_that_was_trained(dialect):
    model = swap(prepared("fused"), dialect)
    train(model, 3)
    scale = model[0].activation_post_process.scale.item()
    converted = ao.convert(model.eval())
    assert converted[0].scale == scale
    assert converted(IMAGES[:5]).shape == (5, 10)


def test_a_model_from_prepare_qat_fx():
    mapping = ao.get_default_qat_qconfig_mapping()
    theirs, ours = (
        quantize_fx.prepare_qat_fx(network()[1:-1], mapping, (IMAGES,)) for _ in range(2)
    )
    for model in (theirs, swap(ours)):
        train(model, 10)
    assert_same_state(ours, theirs)
    assert torch.equal(*(quantize_fx.convert_fx(model)(IMAGES[:9]) for model in (ours, theirs)))


def test_a_replica_whose_parameters_are_plain_attributes():
    """`nn.DataParallel` makes its replicas so."""
    x, module = torch.from_numpy(calls.tensor((5, 60), finite=True)), LearnableFakeQuantize()
    replica = copy.deepcopy(module)._replicate_for_data_parallel()
    for name, parameter in module.named_parameters():
        setattr(replica, name, parameter.clone())
    assert torch.equal(replica(x), module(x))


@pytest.mark.parametrize("dialect", ["onnxruntime", "litert", "executorch", "pytorch-fused"])
@pytest.mark.parametrize("kind", ["plain", "fused"])
def test_convert_takes_what_was_observed_with_quantizing_off(kind, dialect):
    model = swap(prepared(kind), dialect).apply(ao.disable_fake_quant)
    model(IMAGES[:32])
    weight, codes = model[1].weight.detach(), sb.Int(0, 127)
    converted = ao.convert(model.eval())
    expected = sb.calibrate(weight, sb.Dynamic("int8", 0, symmetric=True), dialect)
    assert torch.equal(converted[1].weight().q_per_channel_scales().float(), expected.scale.float())
    assert converted[0].scale == sb.calibrate(IMAGES[:32], sb.Dynamic(codes), dialect).scale.float()
    assert (converted[1].weight().dequantize() - weight).abs().max() < 0.01


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("observer", ["min-max", "fused"])
def test_convert_takes_what_an_observer_saw_by_itself(observer, axis):
    x, params = torch.tensor([[-1.0, 2], [0.5, 3]]), sb.Dynamic("uint8", axis)
    module = FakeQuantize(params, "onnxruntime", observer)
    module.activation_post_process(x)
    expected = sb.calibrate(x, params, "onnxruntime")
    scale, zero_point = module.calculate_qparams()
    assert torch.equal(scale, expected.scale.ravel())
    assert zero_point.tolist() == expected.zero_point.ravel().tolist()


def without_fixed_grids(kind):
    """A fixed grid turns NaN into a code, swapped or not."""
    model = nn.Sequential(ao.QuantStub(), nn.Flatten(), nn.Linear(64, 10)).train()
    model.qconfig = QCONFIGS[kind]()
    return ao.prepare_qat(model)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kind", QCONFIGS)
def test_a_bad_batch_reaches_the_loss_and_spoils_no_range(kind, bad):
    theirs = without_fixed_grids(kind)
    train(theirs, 2)
    ours, x = swap(copy.deepcopy(theirs)), IMAGES[:32].clone()
    ours(x), theirs(x)
    x[3, 0, 4, 4] = bad
    frozen = [copy.deepcopy(model).apply(ao.disable_observer)(x) for model in (ours, theirs)]
    assert torch.equal(*frozen)
    before = copy.deepcopy(ours[0])
    for model in (theirs, ours):
        assert nn.functional.cross_entropy(model(x), LABELS[:32]).isnan()
    assert_same_state(ours[0], before)
    assert ours(IMAGES[:32]).isfinite().all()


@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_nan_spoils_its_own_channel_in_every_dialect(dialect, kind):
    x = torch.from_numpy(calls.tensor((5, 60), finite=True))
    x[2, 59] = torch.nan
    module = kind(sb.Dynamic("int8", 0, symmetric=True), dialect, "min-max")
    assert module(x).isnan().sum(1).tolist() == [0, 0, 60, 0, 0]
    assert module.scale.isfinite().all()


@pytest.mark.parametrize("dialect", ["pytorch", "onnxruntime", "tensorflow", "mxnet"])
def test_a_learned_scale_that_diverged_reaches_the_loss(dialect):
    module = LearnableFakeQuantize(dialect=dialect).enable_param_learning()
    module.scale.data.fill_(torch.nan)
    (loss := module(torch.ones(3)).sum()).backward()
    assert loss.isnan()


@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
def test_nan_reaches_a_compiled_loss(kind):
    module = kind(dialect="tensorflow")
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([1.0, torch.nan])).isnan().all()
    assert compiled(torch.tensor([1.0, 2.0])).isfinite().all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
def test_a_first_batch_under_inference_mode(kind, compiled):
    module, other = (kind(sb.Dynamic("int8", 0)) for _ in range(2))
    torch.compiler.reset()
    run = torch.compile(module, backend="aot_eager") if compiled else module
    with torch.inference_mode():
        run(IMAGES[:4])
    other(IMAGES[4:8])
    module.load_state_dict(other.state_dict())
    x = IMAGES[8:12].clone().requires_grad_()
    (y := run(x)).sum().backward()
    assert torch.equal(y, other(x))


@pytest.mark.parametrize("kind", QCONFIGS)
def test_jit_trace_passes_its_own_check_and_can_be_saved(kind):
    model = swap(prepared(kind), "litert")
    train(model, 2)
    model.eval().apply(ao.disable_observer)
    torch.jit.save(torch.jit.trace(model, IMAGES[:4]), file := io.BytesIO())
    assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(IMAGES[:9]), model(IMAGES[:9]))


def test_a_scripted_module_obeys_the_switches():
    scripted = torch.jit.script(swap(nn.Sequential(ao.FusedMovingAvgObsFakeQuantize())))
    x = torch.tensor([0.123, 1.0])
    assert not torch.equal(scripted(x), x)
    assert torch.equal(scripted.apply(ao.disable_fake_quant)(x), x)


@pytest.mark.parametrize("axis", [None, 0])
def test_the_learnable_drop_in_trains_on_once_its_zero_point_leaves_the_codes(axis):
    """With one element a grid, no sum has an order."""
    name = f"fake_quantize_learnable_per_{'tensor' if axis is None else 'channel'}_affine"
    learned = []
    for function in (getattr(drop_ins, name), getattr(torch, f"_{name}")):
        size = 1 if axis is None else 2
        grid = [nn.Parameter(torch.full((size,), value)) for value in (0.1, 0.0)]
        optimizer, x = torch.optim.Adam(grid, 0.3), torch.full((size, 1), 1000.0)
        for _ in range(5):
            optimizer.zero_grad()
            (function(x, *grid, *[0] * (axis == 0), 0, 255) - x).square().sum().backward()
            optimizer.step()
        learned.append(torch.cat(grid))
    assert learned[0][-1] < -1
    assert torch.equal(*learned)


@pytest.mark.parametrize("zero_point", [2.5, 3.4, -7.2, 300.0])
@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("dialect", ["pytorch", "onnxruntime"])
def test_a_learned_grid_is_one_that_quantize_takes(dialect, axis, zero_point):
    module = LearnableFakeQuantize(sb.Dynamic("uint8", axis), dialect, channels=1)
    module.enable_param_learning()
    module.scale.data.fill_(0.5), module.zero_point.data.fill_(zero_point)
    x = torch.arange(-600.0, 600)[None] / 4
    assert torch.equal(sb.dequantize(sb.quantize(x, module.params, dialect), dialect), module(x))


def narrowed(module):
    module.quant_max = module.activation_post_process.quant_max = 15
    module.activation_post_process.averaging_constant = 0.5


@pytest.mark.parametrize("change", [narrowed, nn.Module.double, nn.Module.bfloat16])
@pytest.mark.parametrize(
    "module",
    [
        ao.FakeQuantize(),
        _LearnableFakeQuantize(ao.MovingAverageMinMaxObserver),
        _LearnableFakeQuantize(ao.MinMaxObserver, reduce_range=True),
    ],
)
def test_changes_after_the_swap_act_as_they_did_before(module, change):
    theirs, ours = copy.deepcopy(module), swap(copy.deepcopy(module))
    change(theirs), change(ours)
    for seed in range(4):
        x = torch.from_numpy(calls.tensor((5, 60), seed=seed, finite=True)).to(theirs.scale.dtype)
        assert torch.equal(ours(x), theirs(x))
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("kind", QCONFIGS)
def test_a_module_that_runs_twice_in_a_pass(kind):
    gradients = []
    for prepare in (copy.copy, swap):
        module, x = prepare(QCONFIGS[kind]().activation()), IMAGES[:4].clone().requires_grad_()
        (module(x * 3 - 1) + module(x * -40)).sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_a_fused_module_that_is_frozen_before_it_has_observed():
    theirs = ao.FusedMovingAvgObsFakeQuantize().apply(ao.disable_observer)
    assert torch.equal(swap(copy.deepcopy(theirs))(IMAGES[:4]), theirs(IMAGES[:4]))


@pytest.mark.parametrize("dialect", ["pytorch", "tensorflow"])
def test_a_module_that_is_off_ignores_its_scale_in_a_graph(dialect):
    module, x = FakeQuantize(dialect=dialect), torch.randn(5)
    module.disable_observer()
    module.disable_fake_quant()
    module.scale.zero_()
    assert torch.equal(torch.export.export(module, (x,)).module()(x), x)


def test_a_dialect_without_integers_is_refused_before_anything_changes():
    model = torch.nn.Sequential(torch.ao.quantization.FakeQuantize())
    with pytest.raises(ValueError, match="'ocp' has no integers"):
        swap(model, "ocp")
    assert type(model[0]) is torch.ao.quantization.FakeQuantize
    with pytest.raises(ValueError, match="'ocp' has no integers"):
        FakeQuantize(dialect="ocp")
