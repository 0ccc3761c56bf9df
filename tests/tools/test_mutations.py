"""The conformance tests can fail: changing one step of a formula makes one of them do so."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

from samebits.analysis.changes import single_changes
from samebits.arrays.numpy import host_operand, spec_of
from samebits.operations.binding import bind
from samebits.targets import reference
from tests.conformance import (
    test_executorch,
    test_from_source,
    test_litert,
    test_onnxruntime,
    test_pytorch,
    test_recordings,
    test_tensorflow,
)
from tests.support import calls
from tests.support.interpreter import running_on

f32 = np.float32
pytestmark = pytest.mark.filterwarnings("ignore")


def each_case(test, name, field):
    return lambda: [test(case) for case in test_recordings.having(field, name)]


# (dialect, operator, the conformance test that guards it)
GUARDS = [
    (
        "pytorch",
        "quantize",
        each_case(partial(test_recordings.test_torch_quantize, "pytorch"), "torch-2.14.1", "x"),
    ),
    (
        "pytorch",
        "fake_quantize",
        lambda: test_pytorch.test_fake_quantize_per_tensor_and_its_gradient(-128, 127, f32),
    ),
    ("pytorch", "add", lambda: test_pytorch.test_add("uint8")),
    ("pytorch-fused", "fake_quantize", lambda: test_pytorch.test_fused_observer(-128, 127, True)),
    (
        "pytorch-2.13",
        "quantize",
        lambda: test_pytorch.test_quantize_and_dequantize_per_tensor("int8"),
    ),
    (
        "pytorch-decomposed",
        "quantize",
        lambda: test_pytorch.test_decomposed_per_tensor("int8", f32),
    ),
    *(
        (name, op, lambda name=name: test_from_source.test_cuda_forward_and_mask(name))
        for name in test_from_source.ORDERS
        for op in ("quantize", "fake_quantize")
    ),
    ("executorch", "quantize", lambda: test_executorch.test_quantize_and_dequantize("int8", f32)),
    ("executorch", "add", lambda: test_executorch.test_add("uint8")),
    *(
        (name, "fake_quantize", lambda: test_tensorflow.test_args_and_vars(8, False))
        for name in ("tensorflow", "tensorflow-vars")
    ),
    (
        "tensorflow-patch",
        "fake_quantize",
        each_case(test_recordings.test_tensorflow, "tensorflow-2.8.4", "x"),
    ),
    *(
        (
            name,
            "fake_quantize",
            lambda mode=mode: test_tensorflow.test_quantize_and_dequantize(f32, True, False, mode),
        )
        for name, mode in (
            ("tensorflow-qdq", "HALF_TO_EVEN"),
            ("tensorflow-qdq-half-up", "HALF_UP"),
        )
    ),
    (
        "mxnet",
        "quantize_asym",
        lambda: (
            test_from_source.test_mxnet_native(),
            test_from_source.test_mxnet_native_witnesses(),
        ),
    ),
    ("mxnet-onednn", "quantize_asym", each_case(test_recordings.test_mxnet, "mxnet-1.9.1", "x")),
    *(
        (name, "quantize", lambda name=name: test_onnxruntime.test_per_tensor("int8", name))
        for name in test_onnxruntime.OPSETS
    ),
    ("onnxruntime", "add", lambda: test_onnxruntime.test_add("uint8")),
    *(
        (name, "quantize", lambda name=name: test_litert.test_quantize_and_dequantize("int8", name))
        for name in test_litert.RESOLVERS
    ),
]

# No test can notice this one: negative ties saturate either way.
EQUIVALENT = {("mxnet", "quantize_asym"): {"round ties up"}}


def survives(dialect, op, test, index):
    """Runs the test with the n-th change made. Gives its description if the test passed."""
    made = []

    def execute(operation, tensors, parameters, out=None):
        operands = [host_operand(operation, *item) for item in enumerate((*tensors, *parameters))]
        problem = bind(operation, list(map(spec_of, operands))).problem
        if (operation.dialect, operation.name) == (dialect, op):
            for change in list(single_changes(problem.graph))[index : index + 1]:
                made.append(change.description)
                problem = replace(problem, graph=change.graph)
        return reference.run(problem, operands)[0]

    with (
        running_on(execute),
        mock.patch("samebits.compat.mxnet.execute", execute),
        mock.patch("samebits.compat.executorch.execute", execute),
    ):
        try:
            test()
        except AssertionError:
            assert made
            return False
    return made[0] if made else None


@pytest.mark.parametrize(
    ("dialect", "op", "test"), GUARDS, ids=[f"{d} {op}" for d, op, _ in GUARDS]
)
def test_every_single_change_is_caught(dialect, op, test):
    outcomes = []
    while (outcome := survives(dialect, op, test, len(outcomes))) is not None:
        outcomes.append(outcome)
    assert len(outcomes) >= 10
    assert set(filter(None, outcomes)) == EQUIVALENT.get((dialect, op), set())


def test_every_dialect_is_guarded():
    assert {dialect for dialect, *_ in GUARDS} == set(calls.DIALECTS)
