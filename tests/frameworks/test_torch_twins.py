"""Random sequences of steps, on a swapped model and on its twin that was not swapped.

Whatever the twin can do, the swapped model must. With no dialect the results have the same bits.
In any other they are near, and whatever is made from the swapped model gives that model's bits.
"""

import contextlib
import copy
import io
import itertools
import pickle
import random
from functools import partial
from typing import Any, NamedTuple

import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from samebits.torch import swap
from tests.support import calls, training
from tests.support.training import IMAGES, LABELS, QCONFIGS

pytestmark = pytest.mark.filterwarnings("ignore")


class Flow(NamedTuple):
    prepare: Any
    convert: Any
    switches: Any  # the package that has `disable_observer` and the like


FLOWS = {
    "eager": Flow(training.prepared, lambda model: ao.convert(model.eval()), ao),
    "fx": Flow(training.prepared_fx, quantize_fx.convert_fx, ao),
    "pt2e": Flow(training.prepared_pt2e, convert_pt2e, pt2e),
}
MODES = (contextlib.nullcontext, torch.no_grad, torch.inference_mode)


class Twins:
    def __init__(self, flow, kind, dialect, seed):
        self.flow, self.kind, self.dialect = FLOWS[flow], kind, dialect
        self.random = random.Random(f"{flow} {kind} {dialect} {seed}")
        self.theirs, self.ours = self.flow.prepare(kind), self.fresh()

    def fresh(self):
        return swap(self.flow.prepare(self.kind), self.dialect)

    def batch(self):
        start = self.random.randrange(len(IMAGES) - 32)
        return IMAGES[start : start + 32] * self.random.uniform(1, 2), LABELS[start : start + 32]

    def assert_alike(self, ours, theirs):
        if self.dialect is None:
            assert torch.equal(ours, theirs)
        elif "qdq" in self.dialect:  # it has no zero point, so unsigned codes clip what is negative
            assert (ours.relu() - theirs.relu()).abs().mean() <= 0.2 * theirs.abs().mean()
        else:
            assert (ours - theirs).abs().mean() <= 0.1 * theirs.abs().mean()

    def on_both(self, action):
        self.assert_alike(action(self.ours), action(self.theirs))

    def frozen(self, model):
        return copy.deepcopy(model).apply(self.flow.switches.disable_observer)

    def switch(self, name=None):
        names = ["enable_observer", "disable_observer", "enable_fake_quant", "disable_fake_quant"]
        name = name or self.random.choice(names)
        for model in (self.ours, self.theirs):
            model.apply(getattr(self.flow.switches, name))

    def set_mode(self):
        mode = self.random.random() < 0.5
        for model in (self.ours, self.theirs):
            with contextlib.suppress(NotImplementedError):  # an exported graph has no modes
                model.train(mode)

    def calibrate(self, modes=MODES):
        x, _ = self.batch()
        with self.random.choice(modes)():
            self.on_both(lambda model: model(x))

    def train(self):
        x, labels = self.batch()

        def step(model):
            # The gradients of learned grids are sums, whose order PyTorch leaves open.
            weights = [
                p for name, p in model.named_parameters() if name.endswith(("weight", "bias"))
            ]
            model.zero_grad()
            nn.functional.cross_entropy(y := model(x), labels).backward()
            torch.optim.SGD(weights, 0.02).step()
            return y

        self.on_both(step)

    def load_own_state(self):
        for model in (self.ours, self.theirs):
            model.load_state_dict(copy.deepcopy(model.state_dict()))

    def exchange_states(self):
        mine, other = (copy.deepcopy(model.state_dict()) for model in (self.ours, self.theirs))
        self.ours.load_state_dict(other), self.theirs.load_state_dict(mine)

    def resume(self):
        theirs, ours = self.flow.prepare(self.kind), self.fresh()
        if can(theirs.load_state_dict, self.theirs.state_dict()):
            ours.load_state_dict(self.ours.state_dict())
            self.theirs, self.ours = theirs, ours

    def duplicate(self):
        self.ours, self.theirs = copy.deepcopy(self.ours), copy.deepcopy(self.theirs)

    def pickle(self):
        if self.flow is FLOWS["eager"] or can(lambda: pickle.loads(pickle.dumps(self.theirs))):
            self.assert_stands_for_ours(pickle.loads(pickle.dumps(self.ours)))

    def swap_again(self):
        swap(swap(self.ours, self.random.choice(calls.DIALECTS)), self.dialect)

    def convert(self):
        x, _ = self.batch()
        self.on_both(lambda model: self.flow.convert(copy.deepcopy(model))(x))

    def assert_stands_for_ours(self, made):
        model = copy.deepcopy(self.ours)
        for x, _ in (self.batch(), self.batch()):
            assert torch.equal(made(x), model(x))

    def record(self, recorder):
        """What is recorded goes on observing as the model does."""
        x, _ = self.batch()
        if can(recorder, copy.deepcopy(self.theirs), x):
            made = recorder(model := copy.deepcopy(self.ours), x)
            model.load_state_dict(self.ours.state_dict())  # tracing ran it
            self.assert_stands_for_ours(made)

    def trace(self):
        self.record(partial(torch.jit.trace, check_trace=False))

    def trace_with_fx(self):
        self.record(lambda model, x: torch.fx.symbolic_trace(model))

    def script(self):
        def saved_and_loaded(model, x):
            torch.jit.save(torch.jit.script(model), file := io.BytesIO())
            return torch.jit.load(io.BytesIO(file.getvalue()))

        # A failure on the eager flow's hooks would spoil TorchScript's cache of classes.
        if self.flow is not FLOWS["eager"] and self.kind != "learnable":
            self.record(saved_and_loaded)

    def export(self):
        model, (x, _) = self.frozen(self.ours), self.batch()
        assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))

    def export_to_onnx(self, dynamo=False):
        """The layers between the quantizers have ONNX Runtime's own rounding."""
        x, _ = self.batch()
        export = partial(training.to_onnx, x=x, dynamo=dynamo)
        if self.flow is FLOWS["pt2e"] and not dynamo and not can(export, self.frozen(self.theirs)):
            return
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(export(self.ours), options)
        (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        expected = self.frozen(self.ours)(x)
        assert torch.isclose(torch.from_numpy(y), expected, atol=1e-5).float().mean() > 0.9

    def export_to_onnx_with_dynamo(self):
        self.export_to_onnx(dynamo=True)

    def assert_same_state(self):
        ours, theirs = self.ours.state_dict(), self.theirs.state_dict()
        assert list(ours) == list(theirs)
        for name, expected in theirs.items():
            assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
            # Until the fused operator has quantized, its grid is memory that nothing wrote.
            unwritten = self.kind == "fused" and name.endswith(("scale", "zero_point"))
            assert self.dialect or unwritten or torch.equal(ours[name], expected), name


def can(action, *arguments):
    try:
        action(*arguments)
    except Exception:
        return False
    return True


QUICK = [
    *[Twins.switch] * 4,
    *[Twins.calibrate, Twins.train, Twins.convert] * 2,
    Twins.set_mode,
    Twins.load_own_state,
    Twins.exchange_states,
    Twins.resume,
    Twins.duplicate,
    Twins.pickle,
    Twins.swap_again,
]
SLOW = [
    Twins.trace,
    Twins.trace_with_fx,
    Twins.script,
    Twins.export,
    Twins.export_to_onnx,
    Twins.export_to_onnx_with_dynamo,
]


def run_sequence(flow, kind, dialect, seed, slow_steps, length=12):
    twins = Twins(flow, kind, dialect, seed)
    twins.switch(twins.random.choice(["enable_fake_quant", "disable_fake_quant"]))
    # torchao creates learnable parameters in the first pass, so that cannot be an inference.
    twins.calibrate(MODES[:2] if (flow, kind) == ("pt2e", "learnable") else MODES)
    steps = twins.random.choices(QUICK, k=length) + slow_steps
    twins.random.shuffle(steps)
    for step in (*steps, Twins.convert):
        print(step.__name__)  # a failure shows the way to it
        step(twins)
        twins.assert_same_state()


@pytest.mark.parametrize("kind", QCONFIGS)
@pytest.mark.parametrize("flow", FLOWS)
def test_with_no_dialect(flow, kind):
    run_sequence(flow, kind, None, 0, SLOW, length=30)


def rotating_cases():
    """Every dialect under every flow, while the kinds and the slow steps take turns."""
    kinds, slow = itertools.cycle(QCONFIGS), itertools.cycle([*SLOW, Twins.switch])
    for dialect, kind in zip(calls.QUANTIZING, kinds, strict=False):
        for flow in FLOWS:
            yield pytest.param(flow, kind, dialect, next(slow), id=f"{dialect}-{flow}-{kind}")


@pytest.mark.parametrize(("flow", "kind", "dialect", "slow_step"), list(rotating_cases()))
def test_in_every_dialect(flow, kind, dialect, slow_step):
    run_sequence(flow, kind, dialect, 0, [slow_step], length=8)
