"""A model's results, as a report that can be saved."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samebits.analysis.models.running import results, stacked
from samebits.analysis.report import Report, Table, number, plain
from samebits.files.atomic import replacing
from samebits.formula.types import Array
from samebits.models import feeds
from samebits.models.model import Model

_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Run(Report):
    model: Model
    dialect: str
    tensors: dict[str, Array]
    generated: bool

    @staticmethod
    def of(model: Model, inputs: feeds.Inputs | None, dialect: str, all_tensors: bool) -> "Run":
        runs = feeds.batches(model.graph, inputs)
        tensors = stacked(results(model, feed, dialect, all_tensors) for feed in runs)
        return Run(model, dialect, tensors, inputs is None)

    def parts(self) -> list[str | Table]:
        source = ", on random inputs with a fixed seed" * self.generated
        rows = [
            (
                name,
                own.dtype,
                own.shape,
                " ".join(map(number, own.flat[:_SHOWN])) + " ..." * (own.size > _SHOWN),
            )
            for name, own in self.tensors.items()
        ]
        return [
            f"{self.model.path.name} in {self.dialect}{source}.",
            Table(("tensor", "type", "shape", "values"), rows),
            *filter(None, [self.model.caveat(self.dialect)]),
        ]

    def to_dict(self) -> dict[str, Any]:
        """It has the values of the outputs, and the shapes of all."""
        facts = {
            "dialect": self.dialect,
            "outputs": {name: self.tensors[name] for name in self.model.outputs},
            "tensors": {
                n: {"dtype": t.dtype.name, "shape": t.shape} for n, t in self.tensors.items()
            },
        }
        return dict(plain(facts | {"notes": self.model.notes, "generated": self.generated}))

    def save(self, path: Path, *, overwrite: bool) -> None:
        """`np.savez` would take a tensor that is named "file" for its own argument."""
        with replacing(path, overwrite=overwrite) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in self.tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
