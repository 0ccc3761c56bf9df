"""`samebits.torch` against the modules that it stands in for."""

import copy
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import samebits as sb
from samebits.torch import FakeQuantize, LearnableFakeQuantize, swap
from tests.support import calls
from tests.support.training import (
    IMAGES,
    LABELS,
    QCONFIGS,
    assert_same_state,
    network,
    prepared,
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


def prepared_pt2e():
    model = nn.Sequential(*list(network())[1:3], nn.Flatten(), nn.Linear(288, 10))
    quantizer = x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config(is_qat=True)
    )
    return prepare_qat_pt2e(torch.export.export(model, (IMAGES[:32],)).module(), quantizer)


def test_pt2e():
    theirs, ours = prepared_pt2e(), swap(prepared_pt2e())
    assert any(isinstance(module, FakeQuantize) for module in ours.modules())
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
    with pytest.raises(ValueError, match="no fake-quantizers"):
        swap(network())


@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
@pytest.mark.parametrize("dialect", calls.DIALECTS)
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


def test_an_overflowing_batch_does_not_spoil_the_range():
    module = FakeQuantize()
    expected = module(torch.tensor([0.0, 1.0]))
    assert torch.equal(module(torch.tensor([torch.nan, torch.inf]))[1], expected[1])
    assert module.activation_post_process.max_val == 1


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


@pytest.mark.parametrize(
    "params",
    [
        sb.Dynamic("uint8"),
        sb.Dynamic("int4", 0, symmetric=True),
        sb.Dynamic(sb.Int(-127, 127), 1),
        sb.Dynamic("int16"),
    ],
)
@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
def test_onnx_export_gives_the_same_codes(kind, params):
    module = kind(params, "onnxruntime")
    module(torch.from_numpy(calls.tensor((5, 300), finite=True)))
    module.eval().disable_observer()
    scale = module.scale.detach().reshape([-1 if axis == params.axis else 1 for axis in range(2)])
    x = ((torch.arange(1500) % 301 - 150.5).reshape(5, 300) * scale).contiguous()
    model = torch.onnx.export(
        nn.Sequential(module).eval(), (x,), dynamo=True, opset_version=21, verbose=False
    ).model_proto
    operators = [node.op_type for node in model.graph.node]
    assert operators.count("QuantizeLinear") == operators.count("DequantizeLinear") == 1
    model.graph.output.add().name = model.graph.node[-1].input[0]
    y, codes = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {model.graph.input[0].name: x.numpy()}
    )
    assert np.array_equal(y, module(x).detach())
    assert np.array_equal(codes, sb.quantize(x, module.params, "onnxruntime").codes)


def test_ranks_agree_on_observed_ranges(run_python, tmp_path):
    run_python(
        f"""
        import torch.multiprocessing
        from tests.frameworks.test_torch_modules import train_one_rank
        torch.multiprocessing.spawn(train_one_rank, ({str(tmp_path)!r},), 2)
    """,
        GLOO_SOCKET_IFNAME="lo",
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert first["0.activation_post_process.max_val"].tolist() == [2] * 8


def train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.Sequential(
        FakeQuantize(sb.Dynamic("uint8", 2), observer="min-max"), swap(prepared("fused"))
    )
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        nn.functional.cross_entropy(wrapped(IMAGES[:32] * (rank + 1)), LABELS[:32]).backward()
        optimizer.step()
    torch.save(model.state_dict(), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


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
