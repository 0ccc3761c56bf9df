"""The public conversions. Each checks its arguments and chooses a writer."""

import re
from collections.abc import Callable, Iterable
from numbers import Real
from os import PathLike
from pathlib import Path

from samebits.checkpoint.compressed_reader import from_compressed_tensors, settings_of
from samebits.checkpoint.compressed_writer import COMPRESSED_SCHEMES, to_compressed_tensors
from samebits.checkpoint.gguf_mix import GGUF_ALIASES, GGUF_SCHEMES
from samebits.checkpoint.own_format import VERSION_KEY
from samebits.checkpoint.own_reader import Dequantizer, own_version
from samebits.checkpoint.own_writer import Quantizer
from samebits.checkpoint.plans import Conversion, Order, result_of
from samebits.checkpoint.selection import Selection
from samebits.checkpoint.summary import Summary
from samebits.checkpoint.writing import Progress, write_checkpoint
from samebits.dialects.registry import find
from samebits.files.folder import Folder, open_folder
from samebits.files.reading import open_all, open_file
from samebits.files.stored import Stored
from samebits.formats import Block
from samebits.params import Dynamic


def _to_gguf(order: Order) -> Conversion:
    from samebits.checkpoint.gguf_writer import to_gguf  # The gguf package is slow to import.

    return to_gguf(order)


SCHEMES: dict[str, Callable[[Order], Conversion]] = {
    **dict.fromkeys(COMPRESSED_SCHEMES, to_compressed_tensors),
    **dict.fromkeys(GGUF_SCHEMES, _to_gguf),
}
# A safetensors file under such a name would be taken for something else.
_OTHER_FORMATS = (".npz", ".csv", ".tsv", ".txt", ".gguf", ".onnx", ".tflite", ".pt", ".pth")
# What `from_pretrained` looks for beside a configuration.
_LOADED_NAME = re.compile(r"(adapter_|diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors")


def quantize_checkpoint(
    source: str | Path,
    target: str | Path,
    params: Dynamic | None = None,
    dialect: str | None = None,
    progress: Progress | None = None,
    *,
    scheme: str | None = None,
    block_size: int | None = None,
    ignore: str | Iterable[str] = (),
    imatrix: str | Path | None = None,
    linear: str | Iterable[str] = (),
    max_error: float | None = None,
    overwrite: bool = False,
) -> Summary:
    """Write a checkpoint that a runtime loads, given a `scheme`, or else one in our own format.

    A scheme implies its dialect and chooses the tensors. `block_size` changes its groups, and
    `linear` has patterns for linear layers whose names it does not know. With `params` and
    `dialect`, every float tensor of two or more dimensions is coded.

    Tensors that match a pattern of `ignore` are copied. One whose relative RMS error is above
    `max_error`, or that is not finite, raises a ValueError, and nothing is written. The default
    limit is `MAX_ERROR`, but none for a tensor that llama.cpp's `imatrix` gives an importance.
    """
    if max_error is not None and not (isinstance(max_error, Real) and float(max_error) >= 0):
        raise ValueError(f"--max-error must be a number from 0 up, not {max_error!r}.")
    source, target = Path(source), Path(target)
    if imatrix is not None and (scheme is None or _scheme_name(scheme) not in GGUF_SCHEMES):
        raise ValueError(f"--imatrix goes with a --scheme of GGUF: {', '.join(GGUF_SCHEMES)}.")
    if not isinstance(imatrix, str | PathLike | None):
        raise TypeError(f"imatrix must be the path of a file, not {type(imatrix).__name__}.")
    patterns, declared = ([own] if isinstance(own, str) else list(own) for own in (ignore, linear))
    if declared and (scheme is None or _scheme_name(scheme) not in COMPRESSED_SCHEMES):
        raise ValueError(f"--linear goes with a --scheme of {', '.join(COMPRESSED_SCHEMES)}.")
    if scheme is None:
        if block_size is not None:
            raise ValueError("block_size goes with a scheme. Otherwise give it in the Dynamic.")
        conversion = _in_own_format(source, target, params, dialect, patterns)
    elif params is not None or dialect is not None:
        raise ValueError("a scheme implies its grid and its dialect, so give neither.")
    else:
        name = _scheme_name(scheme)
        order = Order(name, source, target, patterns, block_size, imatrix, declared)
        conversion = SCHEMES[name](order)
    summary = write_checkpoint(
        conversion, target, overwrite=overwrite, max_error=max_error, progress=progress
    )._replace(**conversion.notes)
    if not (chosen := conversion.selection):
        return summary
    return summary._replace(
        ignored=chosen.ignored, kept_grids=chosen.kept_grids, unmatched=chosen.unmatched
    )


def _scheme_name(scheme: str) -> str:
    names = {name.lower(): GGUF_ALIASES.get(name, name) for name in (*SCHEMES, *GGUF_ALIASES)}
    if not isinstance(scheme, str) or scheme.lower() not in names:
        raise ValueError(f"--scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}.")
    return names[scheme.lower()]


def _in_own_format(
    source: Path, target: Path, params: Dynamic | None, dialect: str | None, patterns: list[str]
) -> Conversion:
    if params is None or dialect is None:
        raise TypeError("give either a scheme, or params and a dialect.")
    if not isinstance(params, Dynamic):
        raise TypeError(f"params must be a Dynamic, not {type(params).__name__}.")
    if isinstance(params.dtype, Block) or _is_gguf(source):
        raise ValueError(f"GGUF's files and formats need a --scheme: {', '.join(GGUF_SCHEMES)}.")
    dialect = find(dialect, params.dtype).name
    opened = open_folder(source) if source.is_dir() else open_file(source)
    if isinstance(opened, Folder):
        shards, root = opened.shards, source
    else:
        _check_quantized_name(target)
        shards, root = [opened], source.parent
    selection = Selection(shards, root, patterns)
    return Conversion(opened, Quantizer(params, dialect, selection), selection)


def dequantize_checkpoint(
    source: str | Path,
    target: str | Path,
    progress: Progress | None = None,
    *,
    overwrite: bool = False,
) -> Summary:
    """Restore each tensor's shape and type. A checkpoint of one tensor may go to a .npy file.

    A .gguf file's quantized tensors become float32, in a .safetensors file or another .gguf file.
    """
    source, target = Path(source), Path(target)
    return write_checkpoint(
        _to_floats(source, target), target, overwrite=overwrite, max_error=None, progress=progress
    )


def restored_tensors(path: Path) -> list[tuple[str, Stored]]:
    """As `dequantize` would write them, if they are quantized. Each is restored when it is read."""
    shards = open_all(path)
    stored = [pair for shard in shards for pair in shard.tensors.items()]
    is_own = all(VERSION_KEY in shard.metadata for shard in shards)
    has_scales = any(name.endswith(".weight_scale") for name, _ in stored)
    if not (stored and (is_own or (has_scales and settings_of(path)))):
        return stored
    source, writer, *_ = _to_floats(path, Path())
    plans = writer.plan(source.shards if isinstance(source, Folder) else [source])
    return [(job.name, result_of(job)) for plan in plans for job in plan.jobs]


def _to_floats(source: Path, target: Path) -> Conversion:
    if source.is_dir():
        if not (version := own_version(source)) and settings_of(source):
            return from_compressed_tensors(source)
        old = version == "1"
        return Conversion(open_folder(source, shallow=old), Dequantizer(prefixed=not old))
    if _is_gguf(source):
        from samebits.checkpoint.gguf_reader import from_gguf

        return from_gguf(source, target)
    if target.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"{target}: the output must be a .safetensors or .npy file.")
    file = open_file(source)
    if VERSION_KEY not in file.metadata and settings_of(source.parent):
        raise ValueError(f"{source}: it is read with its config.json, so name its folder.")
    return Conversion(file, Dequantizer(to_npy=target.suffix.lower() == ".npy"))


def _is_gguf(path: Path) -> bool:
    """Ollama's store and Hugging Face's cache name a file by its hash alone."""
    if (is_named := path.suffix.lower() == ".gguf") or not path.is_file():
        return is_named
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _check_quantized_name(target: Path) -> None:
    if target.suffix.lower() in (".npy", *_OTHER_FORMATS):
        raise ValueError(f"{target}: a quantized checkpoint is a .safetensors file.")
    if _LOADED_NAME.fullmatch(target.name) and any(target.parent.glob("*config.json")):
        raise ValueError(
            f"{target}: under this name, from_pretrained would load the codes as weights. Name "
            "another output, or quantize the model's whole folder."
        )
