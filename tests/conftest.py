import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import samebits as sb

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning would starve the other workers
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # the kernels that pytorch-onednn stands for
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture
def threads():
    """Sets the thread count for one test."""
    before = sb.get_num_threads()
    yield sb.set_num_threads
    sb.set_num_threads(before)


@pytest.fixture
def run_python():
    """Runs a program in a fresh interpreter, with extra environment variables. Gives its output."""

    def run(program, **environment):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)],
            env=os.environ | environment,
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
