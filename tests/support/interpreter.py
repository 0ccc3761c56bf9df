"""Runs the public functions on the NumPy interpreter instead of compiled code."""

from contextlib import contextmanager
from unittest import mock

from samebits.arrays import dispatch, repeating
from samebits.arrays.numpy import host_operand, spec_of
from samebits.compiler import reference
from samebits.operators.binding import bind
from samebits.operators.request import Request
from samebits.operators.training import FAKE_QUANTIZE, Training
from tests.support.bits import assert_same_results


@contextmanager
def running_on(execute):
    """`execute(request, operands, out)` takes the place of every adapter."""
    with (
        mock.patch.object(dispatch, "execute", execute),
        mock.patch.object(repeating, "repeat", lambda *_: None),
    ):
        yield


def bound(request, operands):
    operands = [host_operand(request, *item) for item in enumerate(operands)]
    return bind(request, list(map(spec_of, operands))), operands


def _interpret(request, operands, out=None):
    binding, operands = bound(request, operands)
    results, held = reference.run(binding.problem, operands)
    if not all(held):
        binding.fail(1 << held.index(False))
    return results


def interpreted(function, *args, **kwargs):
    with running_on(_interpret):
        return function(*args, **kwargs)


def assert_equals_interpreter(function, *args, **kwargs):
    assert_same_results(function(*args, **kwargs), interpreted(function, *args, **kwargs))


def problem_of(function, *args):
    """What a public function would compile."""
    problems = []

    def note(request, operands, out=None):
        problems.append(bound(request, operands)[0].problem)
        return _interpret(request, operands)

    with running_on(note):
        function(*args)
    return problems[0]


def through_a_mask(dy, x, params):
    """Both passes of fake-quantize as PyTorch's tensors take them: (y, the mask, dx)."""
    request = Request(FAKE_QUANTIZE, "pytorch", (params._form,), Training())
    passes = FAKE_QUANTIZE.gradient(request, False)
    y, mask = dispatch.execute(passes.masking, (x, *params._values))
    return y, mask, *dispatch.execute(passes.pass_back, (dy, mask))
