"""What either ONNX exporter writes runs and gives the same codes, or is refused."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import samebits as sb
from samebits.torch import FakeQuantize, LearnableFakeQuantize, swap
from tests.support import calls
from tests.support.training import to_onnx

pytestmark = pytest.mark.filterwarnings("ignore")
with_either_exporter = pytest.mark.parametrize("dynamo", [False, True])

SCALES = np.float32([0.1, 1 / 255, 0.0173, 3])


class Quantizers(nn.Module):
    """Has a result for each (grid, dialect, options)."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, x):
        return [sb.fake_quantize(x, *case) for case in self.cases]


def near_ties(scales, dtype=torch.float32):
    """A row for each scale, that goes past both ends of any 8-bit codes."""
    ties = ((torch.arange(-270, 270) + 0.5) * torch.as_tensor(scales)[:, None]).to(dtype)
    return torch.cat([ties, *(ties.nextafter(ties * way) for way in (0, 2))], 1)


def run(exported, x):
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported)
    return session.run(None, {session.get_inputs()[0].name: x.numpy()})


def operators(exported):
    return [node.op_type for node in onnx.load_from_string(exported).graph.node]


def assert_exports_exactly(cases, x, **options):
    model = Quantizers(cases)
    exported = to_onnx(model, torch.zeros_like(x), **options)
    for case, y, expected in zip(cases, run(exported, x), model(x), strict=True):
        assert y.dtype == expected.numpy().dtype, case
        assert np.array_equal(y, expected.numpy()), case
    return exported


@with_either_exporter
def test_every_dialect_keeps_its_own_codes(dynamo):
    grids = (sb.Affine(0.1, 3, "uint8"), sb.Affine(SCALES, 0, sb.Int(-127, 127), 0))
    # The newer exporter is slow, so it gets a few that differ.
    dialects = (
        ("pytorch", "pytorch-decomposed", "litert", "tensorflow") if dynamo else calls.DIALECTS
    )
    cases = [(grid, dialect) for grid in grids for dialect in dialects]
    assert_exports_exactly(cases, near_ties(SCALES), dynamo=dynamo)


@pytest.mark.parametrize("dialect", ["pytorch", "litert", "executorch"])
def test_the_nodes_follow_another_dialects_formula(dialect):
    for grid in (sb.Affine(0.1, 3), sb.Affine(SCALES, 0, axis=0)):
        exported = to_onnx(Quantizers([(grid, dialect)]), near_ties(SCALES), dynamo=False)
        assert operators(exported)[-2:] == ["QuantizeLinear", "DequantizeLinear"]


@with_either_exporter
@pytest.mark.parametrize("real", [torch.float16, torch.float32, torch.float64])
def test_every_type_of_data_and_scale(real, dynamo):
    scales = [SCALES.astype(kind) for kind in (np.float16, np.float32, np.float64)]
    grids = [sb.Affine(0.1, 3), *(sb.Affine(scale, 3, axis=0) for scale in scales)]
    dialects = ("onnxruntime", "onnxruntime-opset23", "pytorch")
    cases = [(grid, dialect) for grid in grids for dialect in dialects]
    assert_exports_exactly(
        cases, near_ties(SCALES, real), dynamo=dynamo, opset_version=20 + 3 * dynamo
    )


BLOCKS = sb.Affine(np.repeat(SCALES[:, None], 51, 1), 1, "int4", axis=1, block_size=32)


def test_blocks_and_wide_codes_at_opset_21():
    grids = (BLOCKS, sb.Affine(0.001, 5, "int16"), sb.Affine(0.01, 5, sb.Int(0, 1023)))
    cases = [(grid, dialect) for grid in grids for dialect in ("onnxruntime", "pytorch")]
    exported = assert_exports_exactly(cases, near_ties(SCALES), dynamo=True, opset_version=21)
    assert operators(exported).count("QuantizeLinear") == len(cases)


@with_either_exporter
def test_a_learned_zero_point_is_rounded_and_clamped(dynamo):
    grid = sb.Affine(torch.tensor(SCALES), torch.tensor([2.5, 3.4, -7, 300]), "uint8", 0)
    cases = [(grid, dialect, True) for dialect in ("onnxruntime", "pytorch")]
    assert_exports_exactly(cases, near_ties(SCALES), dynamo=dynamo)


@with_either_exporter
@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (BLOCKS, "opset_version=21"),
        (sb.Affine(0.1, 0, "int16"), "opset_version=21"),
        (sb.Affine(0.1, 0, "int32"), "up to 16 bits"),
        (sb.Affine(SCALES, np.float32([0.5, 1, 2, 3]), axis=0), "whole zero points"),
        (sb.Dynamic(), "only fake_quantize on an Affine"),
    ],
)
def test_what_has_no_nodes_is_refused(grid, message, dynamo):
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match=message):
        to_onnx(Quantizers([(grid, "pytorch")]), near_ties(SCALES), dynamo=dynamo)


@pytest.mark.parametrize(
    ("params", "dynamo"),
    [
        (sb.Dynamic("uint8"), False),
        (sb.Dynamic("int4", 0, symmetric=True), False),
        (sb.Dynamic(sb.Int(-127, 127), 1), True),
        (sb.Dynamic("int16"), True),
    ],
)
@pytest.mark.parametrize("kind", [FakeQuantize, LearnableFakeQuantize])
def test_a_module_in_onnx_runtimes_dialect_is_the_bare_nodes(kind, params, dynamo):
    module = kind(params, "onnxruntime")
    module(torch.from_numpy(calls.tensor((5, 300), finite=True)))
    module.eval().disable_observer()
    scale = module.scale.detach().reshape([-1 if axis == params.axis else 1 for axis in range(2)])
    x = ((torch.arange(1500) % 301 - 150.5).reshape(5, 300) * scale).contiguous()
    exported = to_onnx(nn.Sequential(module), x, dynamo=dynamo, opset_version=20 + dynamo)
    nodes = [name for name in operators(exported) if name not in ("Constant", "Clip")]
    assert nodes == ["QuantizeLinear", "DequantizeLinear"]
    model = onnx.load_from_string(exported)
    model.graph.output.add().name = model.graph.node[-1].input[0]
    session = onnxruntime.InferenceSession(model.SerializeToString())
    y, codes = session.run(None, {model.graph.input[0].name: x.numpy()})
    assert np.array_equal(y, module(x).detach())
    assert np.array_equal(codes, sb.quantize(x, module.params, "onnxruntime").codes)


@with_either_exporter
def test_a_fused_module_exports_what_it_observed_with_quantizing_off(dynamo):
    model = swap(nn.Sequential(ao.FusedMovingAvgObsFakeQuantize())).apply(ao.disable_fake_quant)
    x = torch.linspace(-0.3, 0.4, 1000)
    model(x)
    assert "QuantizeLinear" not in operators(to_onnx(model, x, dynamo=dynamo))
    model.apply(ao.enable_fake_quant).apply(ao.disable_observer)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    (y,) = run(to_onnx(model, x, dynamo=dynamo), x)
    assert np.array_equal(y, model(x))


@with_either_exporter
def test_a_module_with_no_grid_to_export_is_refused(dynamo):
    x, errors = torch.ones(3), (ValueError, torch.onnx.OnnxExporterError)
    with pytest.raises(errors, match="observed nothing"):
        to_onnx(nn.Sequential(FakeQuantize()), x, dynamo=dynamo)
    model = swap(nn.Sequential(ao.default_dynamic_fake_quant()))
    model(x)
    with pytest.raises(errors, match="measures each input"):
        to_onnx(model, x, dynamo=dynamo)


@with_either_exporter
def test_a_batch_of_any_size(dynamo):
    model, x = Quantizers([(sb.Affine(0.1, 3), "pytorch")]), near_ties(SCALES)
    sizes = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    (y,) = run(to_onnx(model, x[:2], dynamo=dynamo, input_names=["x"], **sizes), x)
    assert np.array_equal(y, model(x)[0])
