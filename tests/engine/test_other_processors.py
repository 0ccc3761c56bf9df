"""The same bits from code for older x86 processors. `scripts/check_aarch64.py` covers Arm."""

import platform

import pytest

from samebits.compiler.cpu.isa import host


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize("level", ["avx2", "sse4", "sse2"])
def test_with_fewer_instructions(level, run_python):
    if level.upper() == host().name:
        pytest.skip("all the other tests run this code")
    output = run_python(
        "import tests.engine.portable_checks as checks; checks.main()", SAMEBITS_MAX_ISA=level
    )
    assert output.split()[0] == level.upper()


@pytest.mark.parametrize(
    ("triple", "names"),
    [("aarch64", "oryon-1 ampere1b apple-m1 neoverse-v2"), ("x86_64", "znver3 skylake-avx512")],
)
def test_machine_code_fuses_nothing(triple, names, run_python):
    """In its own process, since LLVM aborts on what it cannot compile."""
    run_python(f"""
        import re, numpy as np, samebits as sb
        from samebits.compiler.cpu import isa, program
        from tests.support.interpreter import problem_of

        def fused(name, dialect):
            q = sb.Quantized(np.ones(99, "i1"), sb.Affine(0.1))
            problem = problem_of(sb.add, q, q, q.params, dialect)
            processor = isa.Isa("{triple}-unknown-linux-gnu", name, "")
            return re.search(r"fn?m(add|sub|la|ls)", program.assembly(problem, processor))

        for name in {names!r}.split():
            assert fused(name, "onnxruntime") and not fused(name, "executorch"), name
    """)
