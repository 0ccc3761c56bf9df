"""Runs the GPU tests and the GPU benchmark, and writes build/gpu-report.md."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import samebits as sb
from benchmarks import formulas
from benchmarks.timing import medians

SHAPES = [(36, 40, 48), (96, 104, 112), (312, 320, 336), (624, 640, 672)]


def both_passes(function, inputs):
    return lambda: torch.autograd.grad(function(), inputs, inputs[0].detach())


def cells(x):
    """(name, bytes moved for each element, ours, PyTorch's own, compiled)."""
    for kind, axis in (("tensor", ()), ("channel", (0,)), ("channel", (2,))):
        count = x.shape[axis[0]] if axis else 1
        scale = torch.linspace(0.02, 0.03, count, device=x.device)
        zero = torch.full((count,), 3, dtype=torch.int32, device=x.device)
        shape = [count if (index,) == axis else 1 for index in range(3)]
        wide, grid = (scale.view(shape), zero.view(shape)), sb.Affine(scale, zero, "int8", *axis)
        own_grid = (scale, zero, *axis) if axis else (0.02, 3)
        where = f"axis {axis[0]}" if axis else "tensor"

        yield (
            f"fake-quantize, {where}",
            8,
            partial(sb.fake_quantize, x, grid, "pytorch-cuda"),
            partial(getattr(torch, f"fake_quantize_per_{kind}_affine"), x, *own_grid, -128, 127),
            partial(formulas.compiled(formulas.fake_quantize), x, *wide),
        )
        yield (
            f"quantize, {where}",
            5,
            partial(sb.quantize, x, grid, "pytorch-cuda"),
            partial(getattr(torch, f"quantize_per_{kind}"), x, *own_grid, torch.qint8),
            partial(formulas.compiled(formulas.quantize), x, *wide),
        )
        inputs = [t.detach().float().requires_grad_() for t in (x, scale, zero)]
        learned = sb.Affine(*inputs[1:], "int8", *axis)
        own = getattr(torch, f"_fake_quantize_learnable_per_{kind}_affine")
        broadcasting = [inputs[0], *(t.detach().float().requires_grad_() for t in wide)]
        yield (
            f"learnable, both passes, {where}",
            20,
            both_passes(
                partial(sb.fake_quantize, inputs[0], learned, "pytorch-cuda", True), inputs
            ),
            both_passes(partial(own, *inputs, *axis, -128, 127), inputs),
            both_passes(
                partial(formulas.compiled(formulas.straight_through), *broadcasting), broadcasting
            ),
        )
    fused = torch.ao.quantization.FusedMovingAvgObsFakeQuantize().to(x.device)
    yield (
        "measured fake-quantize, tensor",
        12,
        partial(sb.fake_quantize, x, sb.Dynamic("uint8"), "pytorch-fused"),
        partial(fused, x),
        partial(formulas.compiled(formulas.dynamic_fake_quantize, axes=(0, 1, 2)), x),
    )


def table(device, shapes, finish):
    yield "| cell | elements | µs | x PyTorch | x torch.compile | copy bandwidth |"
    yield "|---|--:|--:|--:|--:|--:|"
    ratios = []
    for shape in shapes:
        x = torch.randn(shape, device=device)
        copy = partial(torch.empty_like(x).copy_, x)
        for name, traffic, *functions in cells(x):
            ours, own, compiled, copying = medians(
                dict(enumerate([*functions, copy])), finish
            ).values()
            ratios.append(own / ours)
            figures = f"{ours:.1f} | {own / ours:.2f} | {compiled / ours:.2f} | {copying * traffic / 8 / ours:.0%}"
            yield f"| {name} | {x.numel():,} | {figures} |"
    yield f"\nGeometric mean: {geometric_mean(ratios):.2f}x PyTorch's own kernels."


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU and a CUDA build of PyTorch.")
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=line", "tests/gpu"],
        capture_output=True,
        text=True,
    )
    title = f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    report = "\n".join(
        [title, f"\n```\n{tests.stdout}```\n", *table("cuda", SHAPES, torch.cuda.synchronize)]
    )
    Path("build").mkdir(exist_ok=True)
    Path("build/gpu-report.md").write_text(report + "\n", encoding="utf-8")
    print(report)
    sys.exit(tests.returncode)
