"""The list of dialects, as a report."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from samebits.analysis.report import Report, Table, by_runtime, listed, plain
from samebits.formats import Block, Float, format_of
from samebits.formats.integer import ANY_INTEGERS
from samebits.operators.catalogue import DialectInfo, dialects


class Catalogue(Report):
    """A row for each runtime; or, given names, all about the dialects that start with them."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        known, self.is_whole = dialects(), not names
        for name in names:
            if not any(own.startswith(name) for own in known):
                raise ValueError(f"no dialect starts with {name!r}. There are {listed([*known])}.")
        starts = tuple(names or [""])
        self.known = {name: info for name, info in known.items() if name.startswith(starts)}

    def parts(self) -> list[str | Table]:
        if not self.is_whole:
            return [_details(name, info) for name, info in self.known.items()]
        rows = []
        for runtime, names in by_runtime(self.known).items():
            infos = [self.known[name] for name in names]
            has = [_kind(own) for info in infos for own in info.formats]
            has += ("layers" for info in infos if "conv2d" in info.operators)
            checks = _joined(how for info in infos for _, how in info.verified)
            rows.append((runtime, _joined(names), [_joined(has), f"checked: {checks}"]))
        return [
            Table(("runtime", "dialects", "what they have"), rows),
            "For each one's arithmetic, operators, formats and versions, give the start of its "
            "name, as in: samebits dialects litert",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {name: plain(asdict(info)) for name, info in self.known.items()}


def _joined(items: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, items)))


def _kind(name: str) -> str:
    codes = None if name == ANY_INTEGERS else format_of(name)
    if isinstance(codes, Float):
        return (
            "NVFP4" if codes.has_tensor_scale else "MX" if codes.block_size else f"FP{codes.bits}"
        )
    return "GGUF" if isinstance(codes, Block) else name


def _details(name: str, info: DialectInfo) -> Table:
    facts = {"formats": info.formats, "operators": info.operators, "checked against": info.verified}
    return Table((name, info.description), [(title, _joined(own)) for title, own in facts.items()])
