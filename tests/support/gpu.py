"""Moving data to a real GPU, and comparing it there."""

import torch

from tests.runtimes.pytorch import to_torch

DEVICE = "cuda"
CHUNK = 1 << 26


def on_gpu(array, requires_grad=False):
    return to_torch(array).to(DEVICE).requires_grad_(requires_grad)


def every_float32():
    for start in range(-(2**31), 2**31, CHUNK):
        yield torch.arange(start, start + CHUNK, device=DEVICE).int().view(torch.float32)


def differing(actual, expected):
    """Any NaN equals any NaN; -0 differs from +0."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    expected = expected.to(actual.device)
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    return ~(same | (actual.isnan() & expected.isnan()))


def assert_same_tensors(actual, expected, note=""):
    wrong = differing(actual, expected)
    if wrong.any():
        examples = [t.detach().to(wrong.device)[wrong][:4].tolist() for t in (actual, expected)]
        raise AssertionError(f"{note} {wrong.sum()} of {wrong.numel()} differ: {examples}")
