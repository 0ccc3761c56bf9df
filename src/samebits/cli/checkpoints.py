"""The commands that convert checkpoints."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from samebits.analysis.report import plain, printable
from samebits.checkpoint import MAX_ERROR, Summary, dequantize_checkpoint, quantize_checkpoint
from samebits.checkpoint.convert import SCHEMES
from samebits.cli import options
from samebits.cli.output import progress_bar, show_json
from samebits.params import Dynamic

In = Annotated[
    Path,
    typer.Argument(
        metavar="IN", help="A .safetensors, .gguf, .npy, .npz or .csv file, or a model's folder."
    ),
]
Out = Annotated[
    Path,
    typer.Argument(metavar="OUT", help="A .safetensors or .gguf file, or a folder if IN is one."),
]
Scheme = Annotated[str | None, typer.Option(help=f"One of {', '.join(SCHEMES)}.")]
Ignore = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="Copy the tensors that match, such as lm_head, 'layers.0.*.weight' or 're:.*norm'. "
        "Give it once for each pattern.",
    ),
]
Linear = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="With --scheme: tensors of unknown names that are nn.Linear's."
    ),
]
MaxError = Annotated[
    float | None,
    typer.Option(
        help="Stop at a tensor whose relative RMS error is above this. The default is "
        f"{MAX_ERROR}, but none for a tensor with an importance."
    ),
]
Imatrix = Annotated[
    str | None, typer.Option(metavar="FILE", help="For GGUF: llama.cpp's importance matrix.")
]

_SHOWN = 5  # of the errors, and of each list of tensors


def quantize(
    source: In,
    target: Out,
    scheme: Scheme = None,
    dialect: Annotated[
        str | None, typer.Option("--dialect", "-d", help="Instead of --scheme: our own format.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="With --dialect. The default is int8.")] = None,
    axis: options.Axis = None,
    block_size: options.BlockSize = None,
    symmetric: options.Symmetric = False,
    ignore: Ignore = None,
    imatrix: Imatrix = None,
    linear: Linear = None,
    max_error: MaxError = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint that a runtime loads, or one of any dialect in our own format."""
    if scheme is None and dialect is None:
        raise typer.BadParameter("give --scheme, or --dialect for our own format.")
    if scheme is not None and (symmetric or {dialect, dtype, axis} != {None}):
        raise typer.BadParameter("--scheme implies --dialect, --dtype, --axis and --symmetric.")
    if scheme is None and block_size is not None and axis is None:
        raise ValueError("--block-size needs the --axis that the blocks run along.")
    params = Dynamic(dtype or "int8", axis, block_size, symmetric) if scheme is None else None
    with progress_bar("Quantizing") as progress:
        summary = quantize_checkpoint(
            source,
            target,
            params,
            dialect,
            progress,
            scheme=scheme,
            block_size=None if params else block_size,
            ignore=ignore or (),
            imatrix=imatrix,
            linear=linear or (),
            max_error=max_error,
            overwrite=overwrite,
        )
    _report("Quantized", summary, target, as_json)


def dequantize(
    source: In, target: Out, overwrite: options.Overwrite = False, as_json: options.Json = False
) -> None:
    """Turn a quantized checkpoint back into floats, of the original shapes and types."""
    with progress_bar("Dequantizing") as progress:
        summary = dequantize_checkpoint(source, target, progress, overwrite=overwrite)
    _report("Dequantized", summary, target, as_json)


def _report(verb: str, summary: Summary, target: Path, as_json: bool) -> None:
    if as_json:
        show_json(plain(summary))
        return
    for line in _lines(verb, summary, target):
        typer.echo(printable(line))


def _lines(verb: str, summary: Summary, target: Path) -> Iterator[str]:
    sizes = f"{decimal(summary.bytes_read)} to {decimal(summary.bytes_written)}"
    tensors = f"{summary.converted} tensor{'s' * (summary.converted != 1)}"
    yield f"{verb} {tensors} and copied {summary.copied} into {target}: {sizes}."
    if summary.bits_per_weight is not None:
        yield f"The quantized tensors take {summary.bits_per_weight:.2f} bits a weight."
        yield "Largest relative RMS errors:"
        several_files = len({own.file for own in summary.errors}) > 1
        for file, tensor, error in summary.errors[:_SHOWN]:
            yield f"  {error:<#9.3g} {tensor}" + f" in {file}" * several_files
    subfolders = {own.file.rpartition("/")[0] for own in summary.errors} - {""}
    for title, names in (
        ("Subfolders quantized", sorted(subfolders)),
        ("Left alone", _first(summary.left_alone)),
        ("Ignored", _first(summary.ignored)),
        ("Ignored too, as vLLM joins them with those", _first(summary.ignored_siblings)),
        ("No tensor matches --ignore", summary.unmatched),
        ("Copied, as the grids of weights that are already quantized", _first(summary.kept_grids)),
        ("In another type, as their rows are not whole blocks", _first(summary.fell_back)),
        ("Not in --imatrix", _first(summary.without_importance)),
        ("Left out", summary.left_out),
        ("Removed, as parts of the older checkpoint", summary.removed),
    ):
        if names:
            yield f"{title}: {', '.join(names)}."
    yield from summary.caveats


def _first(names: Sequence[str]) -> Sequence[str]:
    return names if len(names) <= _SHOWN else [*names[:_SHOWN], f"and {len(names) - _SHOWN} more"]
