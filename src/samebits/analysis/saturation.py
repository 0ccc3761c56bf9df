"""What a layer's sum loses where pairs of products saturate."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samebits.analysis.focus import one_pixel
from samebits.analysis.subject import Subject
from samebits.compiler.contract.interpreter import accumulators, paired_codes
from samebits.compiler.contract.problem import Contraction
from samebits.formula.types import Shape


class Loss(NamedTuple):
    amount: int = 0  # the exact sum, less the dialect's
    sentence: str = ""


def loss(subject: Subject, dialect: str, at: Shape) -> Loss:
    problem = subject.problem(dialect)
    if not isinstance(problem, Contraction) or problem.pairing is None:
        return Loss()
    channel = at[problem.channels_last[-1]]
    problem, operands = one_pixel(problem, subject.operands, at)
    own, exact = (
        int(accumulators(each, operands).flat[channel])
        for each in (problem, replace(problem, pairing=None))
    )
    filters = problem.filters(np.asarray(operands[1]))
    pairs, group = problem.pairs(filters.shape[1:]), channel * problem.groups // problem.channels
    x = paired_codes(problem, operands)[group, 0][pairs].astype(int)
    w = filters[channel].ravel()[pairs].astype(int)
    sums = (x * w).sum(axis=1)
    kept = sums.clip(-(2**15), 2**15 - 1)
    if (sums == kept).all():
        return Loss()
    worst, count = abs(sums - kept).argmax(), np.count_nonzero(sums != kept)
    products = " + ".join(f"{a} * {b}" for a, b in zip(x[worst], w[worst], strict=True))
    return Loss(
        exact - own,
        f"{dialect} adds the products of the codes in pairs, which saturate at 16 bits: "
        f"{products} = {sums[worst]} becomes {kept[worst]}. With {count:,} of {len(pairs):,} "
        f"pairs saturated, its accumulator is {own}, not {exact}.",
    )
