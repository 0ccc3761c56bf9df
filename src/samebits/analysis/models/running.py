"""Runs a model for the tools: on inputs as files hold them, and in several dialects."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TypeAlias

import numpy as np

from samebits.analysis.report import listed, skips
from samebits.analysis.subject import dialect_names
from samebits.formula.types import Array
from samebits.models.feeds import Feed
from samebits.models.graph import RefusalError
from samebits.models.model import Model, load_model

ModelOrPath: TypeAlias = Model | str | PathLike[str]
# A model's own opset decides how it divides, and its grids were measured long ago.
_NOT_FOR_MODELS = ("onnxruntime-opset23", "onnxruntime-quantizer", "onnxruntime-nbits")
_LACKS = "it has no "


def as_model(given: ModelOrPath) -> Model:
    return given if isinstance(given, Model) else load_model(given)


def results(model: Model, feed: Feed, dialect: str, all_tensors: bool = False) -> dict[str, Array]:
    """With no warning, as each report has the model's notes."""
    shapes = tuple(array.shape for array in feed.values())
    return model.runner(dialect, shapes, all_tensors)(feed)


def stacked(runs: Iterable[Mapping[str, Array]]) -> dict[str, Array]:
    first, *others = runs
    if not others:
        return dict(first)
    return {
        name: np.concatenate([np.atleast_1d(run[name]) for run in (first, *others)])
        for name in first
    }


def able(
    call: str, model: Model, given: Sequence[str] | None, feed: Feed, skipped: dict[str, str]
) -> list[str]:
    """The dialects that can run the model. By default all, with its own runtime's first.

    `skipped` gets why others cannot. One that was asked for must.
    """
    names = dialect_names(call, given)
    if given is None:
        names = [name for name in names if name not in _NOT_FOR_MODELS]
        names.sort(key=lambda name: not name.startswith(model.graph.runtime))
    errors = {}
    for name in names:
        try:
            model.runner(name, tuple(array.shape for array in feed.values()), True)
        except RefusalError as error:
            errors[name], skipped[name] = error, short_reason(error, name)
    if errors and (given is not None or len(errors) == len(names)):
        raise next(iter(errors.values()))
    return [name for name in names if name not in errors]


def skips_in_short(reasons: Mapping[str, str]) -> list[str]:
    """Most dialects have no layers at all, so those that lack an operator are only counted."""
    lacking = [name for name, reason in reasons.items() if reason.startswith(_LACKS)]
    counted = f"Skipped {len(lacking)} dialects that lack one of the model's operators."
    others = {name: reason for name, reason in reasons.items() if name not in lacking}
    return [*skips(others), *[counted] * bool(lacking)]


def short_reason(error: RefusalError, dialect: str) -> str:
    reasons = list(dict.fromkeys(error.reasons.values()))
    if all(reason.startswith(_LACKS) for reason in reasons):
        return _LACKS + listed([reason.removeprefix(_LACKS) for reason in reasons], "or")
    node, reason = next(iter(error.reasons.items()))
    return f"{node}: {reason}".replace(f"the dialect {dialect!r}", "that dialect")
