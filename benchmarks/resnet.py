"""A whole ResNet-18 training step, before and after `swap`: its time, and its peak memory.

It runs on a GPU if there is one. An argument sets the batch size.
"""

import multiprocessing
import os
import resource
import sys
import warnings

import torch
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

import samebits.torch
from benchmarks.timing import medians

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
BATCH = (int(sys.argv[1]) if sys.argv[1:] else 256 if ON_GPU else 16, 3, 224, 224)
KINDS = {"float": None, "plain": 0, "fused": 1}
warnings.simplefilter("ignore")


def convolution(inputs, outputs, size, stride=1):
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(
            *convolution(inputs, outputs, 1, stride) if stride > 1 else ()
        )

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


def training_step(kind, swapped):
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    images, labels = torch.randn(BATCH), torch.arange(BATCH[0])
    if KINDS[kind] is not None:
        model = quantize_fx.prepare_qat_fx(
            model, get_default_qat_qconfig_mapping("x86", KINDS[kind]), (images,)
        )
    model, images, labels = (each.to(DEVICE) for each in (model, images, labels))
    if swapped:
        samebits.torch.swap(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def peak_megabytes(kind, swapped):
    step = training_step(kind, swapped)
    for _ in range(4):
        step()
    if ON_GPU:
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    variants = [
        (kind, swapped)
        for kind in KINDS
        for swapped in (False, True)
        if kind != "float" or not swapped
    ]
    # Otherwise glibc keeps freed tensors, and the peak varies by 100 MiB from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = pool.starmap(peak_megabytes, variants, chunksize=1)
    steps = {variant: training_step(*variant) for variant in variants}
    times = medians(steps, torch.get_device_module(DEVICE).synchronize)
    print("| model | ms a step | peak MiB |\n|---|--:|--:|")
    for (kind, swapped), peak in zip(variants, peaks, strict=True):
        print(
            f"| {kind}{', swapped' * swapped} | {times[kind, swapped] / 1000:,.1f} | {peak:,.0f} |"
        )
