"""The same bits from code for older x86 processors. `scripts/check_aarch64.py` covers Arm."""

import platform

import pytest


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize("level", ["avx2", "sse4", "sse2"])
def test_with_fewer_instructions(level, run_python):
    output = run_python(
        "import tests.engine.portable_checks as checks; checks.main()", SAMEBITS_MAX_ISA=level
    )
    assert output.split()[0] == level.upper()
