"""What only a real GPU can show. `python -m benchmarks.gpu` runs these, and then the benchmark."""

import os

import pytest
import torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    yield
    torch.cuda.empty_cache()
