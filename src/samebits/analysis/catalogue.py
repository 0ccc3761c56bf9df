"""The list of dialects, as a report."""

from dataclasses import asdict
from typing import Any

from samebits.analysis.report import Report, Table, listed, plain
from samebits.operators.catalogue import dialects


class Catalogue(Report):
    def parts(self) -> list[str | Table]:
        known = dialects()
        own = [info.operators for info in known.values()]
        common = [op for op in own[0] if all(op in operators for operators in own)]
        rows = [
            (name, info.description, [op for op in ops if op not in common], list(info.verified))
            for (name, info), ops in zip(known.items(), own, strict=True)
        ]
        return [
            Table(("dialect", "arithmetic", "also has", "checked against"), rows),
            f"Every dialect has {listed(common)}.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {name: plain(asdict(info)) for name, info in dialects().items()}
