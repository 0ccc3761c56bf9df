"""Inputs of a whole layer on which its implementations are likely to differ.

For a layer with weights, each sample of x is solved for, so that one accumulator lands beside a
change in the result, or one pair of products passes 16 bits. Other layers get random codes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits.analysis.arrays import differs
from samebits.analysis.grids import Grid
from samebits.analysis.probes import spread
from samebits.analysis.steps import Route
from samebits.analysis.subject import Subject
from samebits.compiler.contract import interpreter as contraction
from samebits.compiler.contract.problem import Contraction
from samebits.compiler.reference import evaluate
from samebits.formats import Int
from samebits.formula import Value, f64, trunc
from samebits.formula.graph import Graph
from samebits.formula.sums import Pairing
from samebits.formula.types import Array, Shape

_MOST_CODES = 1 << 22  # in x
_MOST_EDGES = 1 << 15  # that are searched for, over all channels
_EACH = 32  # samples of each special kind
_NEAR_TIE = 2.0**-10  # of a step
_NEVER_SATURATES = 128  # two products of such a code and an int8 fit in 16 bits


def drawn(grid: Grid, shape: Shape, seed: int = 0) -> Array:
    codes = Int.of(grid.dtype)
    rng = np.random.default_rng(seed)
    return rng.integers(codes.min, codes.max, shape, codes.storage, endpoint=True)


def aimed(subject: Subject, dialect: str, rivals: Sequence[str]) -> tuple[Subject, Array]:
    """The subject with other inputs but the same weights, and the kind of each of its results."""
    problem = subject.problem(dialect)
    if isinstance(problem, Contraction):
        subject = _Aimer(subject, problem, dialect, rivals).subject()
    else:
        pairs = enumerate(zip(subject.grids, subject.tensors, strict=False))
        subject = replace(subject, tensors=tuple(drawn(g, t.shape, i) for i, (g, t) in pairs))
    return subject, _kinds(subject, dialect, rivals)


def _from_tie(subject: Subject, dialect: str) -> Value | None:
    """How far a result is from a tie before it is rounded, as a step of the dialect's graph."""
    route = Route.of(subject, dialect)
    if route.rounding is None or len(subject.problem(dialect).graph.outputs) > 1:
        return None
    position = f64(route.rounding.position)
    return route.focus.restored([abs(abs(position - trunc(position)) - 0.5)]).outputs[0]


def _kinds(subject: Subject, dialect: str, rivals: Sequence[str]) -> Array:
    problem, results, codes = subject.problem(dialect), subject.run(dialect), subject.grid.dtype
    kinds = np.full(results.shape, "codes", "U10")
    for _, other in subject.outcomes(rivals, {}):
        kinds[differs(other, results)] = "separating"
    if isinstance(problem, Contraction):
        output, known = problem.graph.outputs[0], contraction.parameters(problem, subject.operands)
        sums = contraction.accumulators(problem, subject.operands)
        below, above = (
            evaluate([output], known | {problem.sums: sums + by})[output] for by in (-1, 1)
        )
        by_channel = kinds.transpose(problem.channels_last)
        is_rounded = output is not problem.sums
        by_channel[(below != above) & (by_channel == "codes") & is_rounded] = "threshold"
    if (distance := _from_tie(subject, dialect)) is not None:
        kinds[subject.interpret(dialect, Graph((distance,))) <= _NEAR_TIE] = "tie"
    if isinstance(problem, Contraction) and _may_saturate(subject):
        exact, paired = (
            contraction.accumulators(replace(problem, pairing=pairing), subject.operands)
            for pairing in (None, problem.pairing or Pairing.ALONG_WINDOW)
        )
        by_channel[exact != paired] = "pair"
    kinds[np.isin(results, subject.numbers or (codes.min, codes.max))] = "saturation"
    return kinds


def _may_saturate(subject: Subject) -> bool:
    return [tensor.dtype.name for tensor in subject.tensors[:2]] == ["uint8", "int8"]


class _Aimer:
    """Targets are sums of products, with no bias. Tables have a column for each channel."""

    def __init__(
        self, subject: Subject, problem: Contraction, dialect: str, rivals: Sequence[str]
    ) -> None:
        x, w, *others = subject.tensors
        # The smallest sample that has one window clear of the padding.
        sides = [axis.extent + axis.stride - 1 for axis in (problem.rows, problem.columns)]
        lengths = (1, *sides[: w.ndim - 2], problem.images(x).shape[3])
        order = np.argsort(problem.channels_last) if w.ndim > 2 else (0, 1)
        sample = np.zeros([lengths[axis] for axis in order], x.dtype)
        self.one, self.dialect = replace(subject, tensors=(sample, w, *others)), dialect
        self.problem = problem = self.problem_in(dialect)
        self.rivals = [names[0] for names, _ in self.one.outcomes(rivals, {})]
        numbered = problem.images(np.arange(sample.size).reshape(sample.shape))
        places = contraction.windows(problem, numbered, -1)
        self.places = places[:, (places[0] >= 0).all(axis=1).argmax()]
        zeros = self.evaluated(problem, [problem.x_zero, problem.w_zero])
        self.weights = problem.filters(w).reshape(len(w), -1).astype(int)
        self.zero, self.centred = int(zeros[0]), self.weights - zeros[1].reshape(-1, 1)
        codes = Int.of(subject.grids[0].dtype)
        self.ends = (
            codes.min,
            min(codes.max, _NEVER_SATURATES) if _may_saturate(subject) else codes.max,
        )

    def problem_in(self, dialect: str) -> Contraction:
        problem = self.one.problem(dialect)
        assert isinstance(problem, Contraction)
        return problem

    def evaluated(
        self, problem: Contraction, steps: Sequence[Value], targets: Array | int = 0
    ) -> list[Array]:
        known = evaluate([problem.start], contraction.parameters(problem, self.one.operands))
        known[problem.sums] = np.asarray(targets + known[problem.start]).astype(problem.sums.type)
        return list(map(evaluate(steps, known).__getitem__, steps))

    def results(self, targets: Array, problem: Contraction) -> Array:
        return self.evaluated(problem, problem.graph.outputs, targets)[0].astype(int)

    def edges(self) -> Array:
        """By bisection: the targets on both sides of changes that are spread over the results."""
        reach = np.multiply.outer(np.subtract(self.ends, self.zero), self.centred)
        low, high = reach.min(axis=0).sum(axis=1), reach.max(axis=0).sum(axis=1)
        first, last = (self.results(end, self.problem) for end in (low, high))
        count = np.clip(min(abs(last - first).max(), _MOST_EDGES // len(low)), 1, 255)
        levels = first + (last - first) * (np.arange(count)[:, None] + 0.5) / count
        while (high - low > 1).any():
            middle = (low + high) // 2
            is_past = (self.results(middle, self.problem) > levels) == (last > first)
            low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
        return np.stack(np.broadcast_arrays(low, high, levels)[:2], axis=1).reshape(2 * count, -1)

    def chosen(self, edges: Array) -> Array:
        """Indices of edges: where rivals part, the nearest to ties, then some of every level."""
        own, picks = self.results(edges, self.problem), []
        for rival in self.rivals:
            picks.append(spread(self.results(edges, self.problem_in(rival)) != own, _EACH))
        if (distance := _from_tie(self.one, self.dialect)) is not None:
            (distances,) = self.evaluated(self.problem, [distance], edges)
            picks.append(np.argsort(distances, axis=None, kind="stable")[:_EACH])
        rows, channels = edges.shape
        turns = np.arange(max(rows, min(2 * channels, 512)))
        picks.append(turns % rows * channels + turns // 2 % channels)
        # A channel with a small scale never gives the outer codes.
        missed = np.flatnonzero(~np.isin(own, own.flat[picks[-1]]))
        picks.append(missed[np.unique(own.flat[missed], return_index=True)[1][:256]])
        return np.array(list(dict.fromkeys(np.concatenate(picks).tolist())))

    def subject(self) -> Subject:
        sample, *others = self.one.tensors
        edges, most = self.edges(), max(_MOST_CODES // sample.size, 4 * _EACH)
        picks = self.chosen(edges)[: most - 2 * _EACH]
        # After those come samples with a pair that saturates, and then random ones.
        paired = np.arange(_EACH * (_may_saturate(self.one) and self.weights.shape[1] > 1))
        picks = np.r_[picks, edges.size // 2 - 1 - paired // 6 % edges.shape[1]]
        channels, rows = picks % edges.shape[1], np.arange(len(picks))[:, None]
        x = drawn(self.one.grids[0], (len(picks) + _EACH, sample.size))
        x[: len(picks)] = np.mean(self.ends) + (x[: len(picks)] - np.mean(self.ends)) // 4
        places = self.places[channels * self.problem.groups // self.problem.channels]
        windows, is_free = x[rows, places].astype(int), np.ones(places.shape, bool)
        for turn, row in enumerate(range(len(picks) - len(paired), len(picks))):
            self.saturate(self.weights[channels[row]], windows[row], is_free[row], turn)
        x[rows, places] = self.solved(edges.flat[picks], self.centred[channels], windows, is_free)
        return replace(self.one, tensors=(x.reshape(-1, *sample.shape[1:]), *others))

    def saturate(self, weights: Array, window: Array, is_free: Array, turn: int) -> None:
        """Puts the largest pair of either sign far past 16 bits, just past them, or just within."""
        sums = weights[: len(weights) & -2].reshape(-1, 2).sum(axis=1)
        pair, limit = (sums.argmin(), 2**15) if turn % 2 else (sums.argmax(), 2**15 - 1)
        total = 2 * limit // max(abs(sums[pair]), 1) + (510, 1, 0)[turn % 3]
        place = slice(2 * pair, 2 * pair + 2)
        highest = Int.of(self.one.grids[0].dtype).max
        window[place], is_free[place] = np.minimum([total // 2, -(-total // 2)], highest), False

    def solved(self, targets: Array, weights: Array, windows: Array, is_free: Array) -> Array:
        """Each weight in turn, from the largest, takes up what it can of the distance left."""
        rows, left = np.arange(len(targets)), targets - ((windows - self.zero) * weights).sum(1)
        for places in np.argsort(-abs(weights), axis=1).T:
            weight, old = weights[rows, places], windows[rows, places]
            wanted = old + np.rint(left / np.where(weight, weight, np.inf)).astype(int)
            windows[rows, places] = np.where(is_free[rows, places], wanted.clip(*self.ends), old)
            left -= (windows[rows, places] - old) * weight
        return windows
