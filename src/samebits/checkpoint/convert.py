"""Carries plans out, into a file or into a folder of shards."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits.arrays.buffers import release_memory
from samebits.checkpoint.plans import Plan, plan_dequantize, plan_quantize
from samebits.files.atomic import check_apart, new_folder, replacing
from samebits.files.reading import INDEXES, about, open_all, read_index
from samebits.files.safetensors_file import write_safetensors
from samebits.files.stored import TensorFile
from samebits.params import Dynamic

# Called with the bytes read so far, and the bytes to read in all.
Progress = Callable[[int, int], None]

# In a model's folder these hold the same weights again, in formats that are not converted.
_OTHER_WEIGHTS = (
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".tflite",
    ".gguf",
)


class Summary(NamedTuple):
    converted: int
    copied: int
    bytes_read: int
    bytes_written: int
    left_out: list[str]


def quantize_checkpoint(
    source: str | Path,
    target: str | Path,
    params: Dynamic,
    dialect: str,
    progress: Progress | None = None,
) -> Summary:
    """Code every float tensor of two or more dimensions, and copy the rest and the metadata."""
    if not isinstance(params, Dynamic):
        raise TypeError(f"params must be a Dynamic, not {type(params).__name__}.")
    source, target = Path(source), Path(target)
    if not source.is_dir() and target.suffix.lower() in (".npy", ".npz", ".csv"):
        raise ValueError(f"{target}: a quantized checkpoint is a .safetensors file.")
    shards = open_all(source)
    taken = {name for shard in shards for name in shard.tensors}
    return _convert(
        source, target, shards, lambda s: plan_quantize(s, params, dialect, taken), progress
    )


def dequantize_checkpoint(
    source: str | Path, target: str | Path, progress: Progress | None = None
) -> Summary:
    """Restore each tensor's shape and type. A checkpoint of one tensor may go to a .npy file."""
    source, target = Path(source), Path(target)
    if not source.is_dir() and target.suffix.lower() in (".npz", ".csv"):
        raise ValueError(f"{target}: the output must be a .safetensors or .npy file.")
    return _convert(source, target, open_all(source), plan_dequantize, progress)


def _convert(
    source: Path,
    target: Path,
    shards: list[TensorFile],
    planner: Callable[[TensorFile], Plan],
    progress: Progress | None,
) -> Summary:
    check_apart(target, source, *(shard.path for shard in shards))
    plans = []
    for shard in shards:
        with about(shard.path):
            plans.append(planner(shard))
    jobs = [job for plan in plans for job in plan.jobs]
    done, total = 0, sum(job.bytes_read for job in jobs)

    def contents(plan: Plan) -> Iterator[tuple[str, NDArray[Any]]]:
        nonlocal done
        for job in plan.jobs:
            with about(f"{plan.source.path}: tensor {job.name!r}"):
                yield from zip(job.entries, job.run(), strict=True)
            release_memory()
            done += job.bytes_read
            if progress:
                progress(done, total)

    left_out: list[str] = []
    if source.is_dir():
        with new_folder(target) as folder:
            for plan in plans:
                _write(folder / plan.source.path.name, plan, contents(plan))
            left_out = _copy_the_rest(source, folder, plans)
    else:
        _write(target, plans[0], contents(plans[0]))
    converted = sum(job.converts for job in jobs)
    written = sum(size for job in jobs for *_, size in job.entries.values())
    return Summary(converted, len(jobs) - converted, total, written, left_out)


def _write(path: Path, plan: Plan, contents: Iterator[tuple[str, NDArray[Any]]]) -> None:
    if path.suffix.lower() != ".npy":
        with replacing(path) as file:
            write_safetensors(file, plan.entries, plan.metadata, contents)
        return
    if (
        len(plan.jobs) != 1
        or not plan.jobs[0].converts
        or plan.entries[plan.jobs[0].name][0] == "BF16"
    ):
        raise ValueError(
            f"{path}: .npy holds one tensor, and no bfloat16. Name a .safetensors file."
        )
    with replacing(path) as file:
        ((_, array),) = contents
        np.save(file, array)


def _copy_the_rest(source: Path, folder: Path, plans: list[Plan]) -> list[str]:
    """Copies configuration and tokenizers, rewrites the index, and gives what is left out."""
    left_out: list[str] = []

    def unwanted(directory: str, names: list[str]) -> list[str]:
        converted = (
            {plan.source.path.name for plan in plans} if Path(directory) == source else set()
        )
        hidden = [
            name for name in names if name.startswith(".") and (Path(directory) / name).is_dir()
        ]
        weights = [
            name for name in names if name.removesuffix(".index.json").endswith(_OTHER_WEIGHTS)
        ]
        left_out.extend(
            str((Path(directory) / name).relative_to(source)) for name in weights + hidden
        )
        return [*converted, *hidden, *weights]

    shutil.copytree(
        source, folder, ignore=unwanted, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    for path in source.glob(INDEXES):
        index = read_index(path)
        shards = [plan for plan in plans if plan.source.path.name in index["weight_map"].values()]
        index["weight_map"] = {
            name: plan.source.path.name for plan in shards for name in plan.entries
        }
        if isinstance(index.get("metadata"), dict):
            index["metadata"]["total_size"] = sum(
                size for p in shards for *_, size in p.entries.values()
            )
        (folder / path.name).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return sorted(left_out)
