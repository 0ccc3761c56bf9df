"""The list of dialects, as a report."""

from dataclasses import asdict
from typing import Any

from samebits.analysis.report import Report, Table, plain
from samebits.dialects.registry import dialects


class Catalogue(Report):
    def parts(self) -> list[str | Table]:
        rows = [
            (
                name,
                info.description,
                [op for op in info.operators if op in ("add", "requantize")],
                list(info.verified),
            )
            for name, info in dialects().items()
        ]
        return [
            Table(("dialect", "arithmetic", "also has", "checked against"), rows),
            "Every dialect has quantize, dequantize, fake_quantize, gradients and calibrate.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {name: plain(asdict(info)) for name, info in dialects().items()}
