"""A small network, prepared for quantization-aware training on scikit-learn's digits."""

import copy
import io
from dataclasses import replace
from functools import cache, partial

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

DIGITS = load_digits()
IMAGES, LABELS = (
    torch.tensor(DIGITS.images[:, None] / 16, dtype=torch.float32),
    torch.tensor(DIGITS.target),
)


def network():
    torch.manual_seed(0)
    body = [
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 6, 3),
        nn.Sigmoid(),
        nn.Flatten(),
        nn.Linear(96, 10),
    ]
    return nn.Sequential(ao.QuantStub(), *body, ao.DeQuantStub())


def learnable_qconfig():
    weight = _LearnableFakeQuantize.with_args(
        observer=ao.MinMaxObserver,
        quant_min=-128,
        quant_max=127,
        dtype=torch.qint8,
        qscheme=torch.per_tensor_symmetric,
        use_grad_scaling=True,
    )
    return ao.QConfig(
        _LearnableFakeQuantize.with_args(observer=ao.MovingAverageMinMaxObserver), weight
    )


QCONFIGS = {
    "plain": partial(ao.get_default_qat_qconfig, "x86", version=0),
    "fused": partial(ao.get_default_qat_qconfig, "x86", version=1),
    "learnable": learnable_qconfig,
}


def prepared(kind):
    model = network().train()
    model.qconfig = QCONFIGS[kind]()
    return ao.prepare_qat(model)


def prepared_fx(kind):
    mapping = ao.get_default_qat_qconfig_mapping().set_global(qconfig := QCONFIGS[kind]())
    for layer in (nn.Conv2d, nn.ReLU, nn.Linear):
        mapping.set_object_type(layer, qconfig)
    return quantize_fx.prepare_qat_fx(network()[1:-1], mapping, (IMAGES,))


def prepared_pt2e(kind):
    """It takes batches of 32."""
    return copy.deepcopy(_prepared_pt2e(kind))


@cache
def _prepared_pt2e(kind):
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.learnable_fake_quantize import LearnableFakeQuantize
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
    if kind != "fused":
        module = pt2e.FakeQuantize if kind == "plain" else LearnableFakeQuantize

        def spec(old, observer):
            return replace(old, observer_or_fake_quant_ctr=module.with_args(observer=observer))

        activation = spec(config.input_activation, pt2e.MovingAverageMinMaxObserver)
        weight = spec(config.weight, pt2e.PerChannelMinMaxObserver)
        config = replace(
            config, input_activation=activation, output_activation=activation, weight=weight
        )
    model = nn.Sequential(*list(network())[1:3], nn.Flatten(), nn.Linear(288, 10))
    exported = torch.export.export(model, (IMAGES[:32],), strict=True).module()
    return prepare_qat_pt2e(exported, x86.X86InductorQuantizer().set_global(config))


def to_onnx(model, x, **options):
    """The bytes of the model that `torch.onnx.export` writes."""
    if options["dynamo"]:
        program = torch.onnx.export(model, (x,), verbose=False, **options)
        return program.model_proto.SerializeToString()
    torch.onnx.export(model, (x,), file := io.BytesIO(), **options)
    return file.getvalue()


def train(model, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    device = next(model.parameters()).device
    for batch in torch.arange(steps * 32).reshape(steps, 32) % len(IMAGES):
        optimizer.zero_grad()
        images, labels = IMAGES[batch].to(device), LABELS[batch].to(device)
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def assert_same_state(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    for name, tensor in state.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert torch.equal(tensor, expected[name]), name


def train_through_switches(model, optimizer=None):
    for module in model.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.enable_static_estimate()
    train(model, 60, optimizer)
    for switch in (ao.disable_fake_quant, ao.enable_fake_quant, ao.disable_observer):
        model.apply(switch)
        train(model, 10, optimizer)
