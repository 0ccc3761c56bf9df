"""PyTorch tensors through the `sb.` functions."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import samebits as sb
from samebits.arrays.torch import ops
from samebits.compat import pytorch as ours
from samebits.compat.tensorflow import quantize_and_dequantize_v2
from samebits.operators.operator import OPERATORS
from samebits.operators.request import Request
from samebits.operators.training import Training
from tests.runtimes.pytorch import to_numpy, to_torch
from tests.support import calls
from tests.support.bits import assert_same_bits
from tests.support.frameworks import assert_same_as_numpy

GRID = sb.Affine(0.02, 3, "int8")


def image(shape=(4, 8, 5, 5), memory_format=torch.contiguous_format):
    data = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 2
    return data.contiguous(memory_format=memory_format).requires_grad_()


def fake(x, params=GRID, **options):
    return sb.fake_quantize(x, params, "pytorch", **options)


@pytest.mark.parametrize("real", calls.FLOAT_TYPES)
@pytest.mark.parametrize(
    ("dialect", "axis", "block_size"),
    [("pytorch", None, None), ("litert", 1, None), ("tensorflow", 0, 4)],
)
def test_every_operator_gives_numpys_bits(dialect, axis, block_size, real):
    for call in calls.every_operator(dialect, (9, 37), real, "int8", axis, block_size):
        assert_same_as_numpy(call, to_torch, to_numpy, torch.Tensor)


def test_large_results_are_ordinary_tensors():
    x = image((1200, 1000))
    first, second = fake(x), fake(x.detach())
    assert first.data_ptr() != second.data_ptr()
    first.relu_().sum().backward()
    expected = torch.fake_quantize_per_tensor_affine(x, 0.02, 3, -128, 127)
    assert torch.equal(second, expected)
    assert torch.equal(x.grad, torch.autograd.grad(expected.relu().sum(), x)[0])


@pytest.mark.parametrize("dy_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
def test_layouts_are_kept_and_gradients_match(x_format, dy_format):
    x, dy = image(memory_format=x_format), image(memory_format=dy_format).detach()
    grid = (torch.linspace(0.005, 0.03, 8), torch.arange(8, dtype=torch.int32), 1, -128, 127)
    y = ours.fake_quantize_per_channel_affine(x, *grid)
    expected = torch.fake_quantize_per_channel_affine(x, *grid)
    assert y.stride() == x.stride()
    assert torch.equal(y, expected)
    assert_same_bits(*(torch.autograd.grad(result, x, dy)[0] for result in (y, expected)))


@pytest.mark.parametrize(
    "params", [GRID, sb.Affine(np.full(8, 0.02), 0, axis=1), sb.Dynamic("int4", 0)]
)
def test_a_fixed_grid_saves_one_bit_an_element(params):
    x, saved = image(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        fake(x, params)
    assert saved == [x.numel() // 8]


@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_autograd_equals_fake_quantize_grad(dialect):
    x, dy = image(), image().detach().flip(0)
    scale, zero_point = (
        torch.full((8,), 0.02, requires_grad=True),
        torch.ones(8, requires_grad=True),
    )
    params = sb.Affine(scale, zero_point, "int8", 1)
    y = sb.fake_quantize(x, params, dialect, learnable=True, grad_factor=0.5)
    expected = sb.fake_quantize_grad(dy, x, params, dialect, True, 0.5)
    for actual, wanted in zip(
        torch.autograd.grad(y, (x, scale, zero_point), dy), expected, strict=True
    ):
        assert_same_bits(actual, wanted)
    for fixed in (GRID, sb.Dynamic("int4")):
        (dx,) = torch.autograd.grad(sb.fake_quantize(x, fixed, dialect), x, dy)
        assert_same_bits(dx, sb.fake_quantize_grad(dy, x, fixed, dialect)[0])


def test_a_range_learns_its_ends():
    x, low, high = (
        torch.tensor([-3.0, -2, 0.5, 4]),
        torch.tensor(-1.0, requires_grad=True),
        torch.tensor([1.0], requires_grad=True),
    )
    sb.fake_quantize(x, sb.Range(low, high, "uint8"), "tensorflow").sum().backward()
    assert (low.grad.tolist(), high.grad.tolist()) == (2, [1])


def test_a_shared_zero_point_gets_the_sum_over_channels():
    scale, zero_point = torch.ones(2, requires_grad=True), torch.tensor(0.0, requires_grad=True)
    fake(
        torch.tensor([200.0, 300.0]), sb.Affine(scale, zero_point, axis=0), learnable=True
    ).sum().backward()
    assert (scale.grad.tolist(), zero_point.grad.item()) == ([127, 127], -2)


def test_a_measured_qdq_range_masks_by_the_bounds_passed():
    x = torch.tensor([-2.0, 0.5, 3], requires_grad=True)
    quantize_and_dequantize_v2(x, -1.0, 1.0).sum().backward()
    assert x.grad.tolist() == [0, 1, 0]


def test_gradients_without_the_flag_are_an_error():
    with pytest.raises(ValueError, match="learnable"):
        fake(image(), sb.Affine(torch.tensor(0.1, requires_grad=True)))


def test_tensor_parameters_are_read_and_checked_on_every_call():
    scale, x = torch.tensor(1.0), torch.tensor([1.4])
    params = sb.Affine(scale)
    assert fake(x, params).item() == 1
    scale.data.fill_(0.5)
    assert fake(x, params).item() == 1.5
    scale.fill_(0)
    with pytest.raises(ValueError, match="scale must be finite and nonzero"):
        fake(x, params, out=x)
    assert x.item() == np.float32(1.4)


def test_second_derivatives_pass_through_the_mask():
    x = torch.tensor([0.5, 9.0], requires_grad=True)
    (dx,) = torch.autograd.grad(fake(x).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(dx.sum(), x)[0].tolist() == [2, 0]


def test_forward_mode_is_refused_rather_than_zero():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="reverse-mode"):
        fake(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def test_out_bumps_the_version():
    x = image()
    kept = x.exp()
    with torch.no_grad():
        assert fake(kept, out=kept) is kept
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kept.sum().backward()
    with pytest.raises(ValueError, match="out cannot carry gradients"):
        fake(x, out=torch.empty_like(x))


def test_out_may_overlap_the_input():
    x = image((1000,)).detach()
    expected = fake(x[:-1])
    assert torch.equal(fake(x[:-1], out=x[1:]), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    x = image()
    with mode():
        y, fresh = fake(x), x.clone()
        assert torch.equal(fake(fresh, out=fresh), y)
    assert not y.requires_grad


def test_autocast():
    x, layer = image(), torch.nn.Conv2d(8, 3, 1)
    with torch.autocast("cpu", torch.bfloat16):
        y = fake(hidden := layer(x))
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, torch.fake_quantize_per_tensor_affine(hidden, 0.02, 3, -128, 127))
    y.sum().backward()
    assert x.grad.dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    x, y = image(), image()
    checkpoint(lambda t: fake(t.sin() * 4).square(), x, use_reentrant=reentrant).sum().backward()
    fake(y.sin() * 4).square().sum().backward()
    assert torch.equal(x.grad, y.grad)


def test_lazily_negated_tensors():
    x = torch.tensor([1 + 1j, 2 - 0.5j]).conj().imag
    assert fake(x).tolist() == [-1, 0.5]


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(2).to_sparse(),
        torch.ones(2, dtype=torch.complex64),
        torch.ones(2, dtype=torch.int32),
    ],
)
def test_unusable_tensors_are_refused(x):
    with pytest.raises(TypeError, match="fake_quantize"):
        fake(x)


SCALE, ZERO_POINT = torch.full((8,), 0.02, requires_grad=True), torch.zeros(8, requires_grad=True)
BY_CHANNEL = sb.Affine(np.full(8, 0.02), 0, axis=1)
TRACEABLE = {
    "fixed": fake,
    "numpy parameters": lambda x: fake(x, BY_CHANNEL),
    "built inside": lambda x: fake(x, sb.Affine([0.01] * 8, 3, sb.Int(-127, 127), 1)),
    "learnable": lambda x: fake(x, sb.Affine(SCALE, ZERO_POINT, torch.int8, 1), learnable=True),
    "blocks": lambda x: fake(x, sb.Dynamic("int4", axis=1, block_size=3, symmetric=True)),
    "range": lambda x: sb.fake_quantize(x, sb.Range(-1, 1, "uint8"), "tensorflow"),
    "drop-in": lambda x: ours.fake_quantize_per_tensor_affine(x, 0.01, 3, 0, 255),
    "round trip": lambda x: (
        x + sb.dequantize(sb.quantize(x, sb.Dynamic("int8", 1), "litert"), "litert")
    ),
}


def assert_same_passes(function, other, x):
    results = [
        (y := f(x), *torch.autograd.grad(y, (x, SCALE), x.detach(), allow_unused=True))
        for f in (function, other)
    ]
    for actual, expected in zip(*results, strict=True):
        assert (actual is None and expected is None) or torch.equal(actual, expected)


@pytest.mark.filterwarnings("error:.*Dynamo")
@pytest.mark.parametrize("name", TRACEABLE)
def test_compiles_without_a_graph_break(name):
    compiled = torch.compile(TRACEABLE[name], fullgraph=True, backend="aot_eager")
    for batch in (4, 6, 7):
        assert_same_passes(compiled, TRACEABLE[name], image((batch, 8, 5, 5), torch.channels_last))


def test_compiles_with_inductor():
    def function(x):
        return TRACEABLE["learnable"](fake(x * 2)) + 1

    assert_same_passes(
        torch.compile(function, fullgraph=True), function, image(memory_format=torch.channels_last)
    )


def test_the_first_call_may_be_a_compiled_one(run_python):
    run_python("""
        import torch, samebits as sb
        f = lambda x: sb.fake_quantize(x, sb.Affine(0.5), "pytorch")
        assert torch.compile(f, fullgraph=True, backend="eager")(torch.tensor([0.7])).item() == 0.5
    """)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in TRACEABLE if name != "learnable"])
def test_jit_trace(name):
    traced = torch.jit.trace(TRACEABLE[name], image())
    assert_same_passes(traced, TRACEABLE[name], image((6, 8, 5, 5)))


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_of_a_learned_grid():
    def function(x, scale):
        return fake(x, sb.Affine(scale, 0, axis=1), learnable=True)

    traced = torch.jit.trace(function, (image(), SCALE * 3))
    assert_same_passes(lambda x: traced(x, SCALE), lambda x: function(x, SCALE), image())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["fixed", "numpy parameters", "blocks", "round trip"])
def test_exports(name, strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return TRACEABLE[name](x)

    shapes = {"x": {0: torch.export.Dim("batch", min=2)}}
    program = torch.export.export(
        Model(), (image().detach(),), dynamic_shapes=shapes, strict=strict
    )
    assert_same_passes(program.module(), Model(), image((6, 8, 5, 5)))


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("fake_quantize", Training()),
        ("fake_quantize_with_mask", Training()),
        ("fake_quantize", Training(learnable=True)),
        ("quantize", ()),
    ],
)
def test_opcheck(name, attributes):
    option = any(attributes)
    params = sb.Affine(SCALE, ZERO_POINT, axis=1) if option else GRID
    x = image(memory_format=torch.channels_last).requires_grad_(name != "quantize")
    operands = (x, *params._values, *[1.0] * bool(option))
    arguments = ops.split(
        Request(OPERATORS[name], "pytorch", (params._form,), attributes), operands
    )
    assert set(torch.library.opcheck(ops.run, arguments).values()) == {"SUCCESS"}


def test_follows_pytorchs_threads(run_python):
    output = run_python("""
        import os, torch, samebits as sb
        x, counts = torch.ones(1 << 20), []
        for threads in (1, 5):
            torch.set_num_threads(threads)
            before = len(os.listdir("/proc/self/task"))
            sb.quantize(x, sb.Affine(0.1), "pytorch")
            counts.append(len(os.listdir("/proc/self/task")) - before)
        print(counts[0], counts[1] >= 3)
    """)
    assert output.split() == ["0", "True"]
