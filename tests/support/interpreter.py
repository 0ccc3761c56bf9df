"""Runs the public functions on the NumPy interpreter instead of compiled code."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from samebits import fixed_point, ops, packing
from samebits.arrays.numpy import spec_of
from samebits.operations.binding import bind
from samebits.targets import reference
from tests.support.bits import assert_same_results


@contextmanager
def running_on(execute):
    with ExitStack() as stack:
        for module in (ops, packing, fixed_point):
            stack.enter_context(mock.patch.object(module, "execute", execute))
        yield


def _interpret(operation, tensors, parameters, out=None):
    operands = [*map(np.asarray, tensors), *parameters]
    binding = bind(operation, [spec_of(operand) for operand in operands])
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

    def note(operation, tensors, parameters, out=None):
        specs = [spec_of(operand) for operand in (*tensors, *parameters)]
        problems.append(bind(operation, specs).problem)
        return _interpret(operation, tensors, parameters)

    with running_on(note):
        function(*args)
    return problems[0]
