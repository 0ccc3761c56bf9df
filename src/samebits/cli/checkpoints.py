"""The commands that convert checkpoints."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from samebits.analysis.report import printable
from samebits.checkpoint import Summary, dequantize_checkpoint, quantize_checkpoint
from samebits.cli import options
from samebits.cli.output import progress_bar
from samebits.dialects.registry import find
from samebits.params import Dynamic

In = Annotated[
    Path,
    typer.Argument(
        metavar="IN", help="A .safetensors, .npy, .npz or .csv file, or a folder of shards."
    ),
]
Out = Annotated[
    Path, typer.Argument(metavar="OUT", help="A .safetensors file, or a new folder if IN is one.")
]


def quantize(
    source: In,
    target: Out,
    dialect: options.Dialect,
    dtype: options.Dtype = "int8",
    axis: options.Axis = None,
    block_size: options.BlockSize = None,
    symmetric: options.Symmetric = False,
) -> None:
    """Code every float tensor of two or more dimensions, and copy the rest."""
    params = Dynamic(dtype, axis, block_size, symmetric)
    with progress_bar("Quantizing") as progress:
        summary = quantize_checkpoint(source, target, params, find(dialect).name, progress)
    _report("Quantized", summary, target)


def dequantize(source: In, target: Out) -> None:
    """Turn a quantized checkpoint back into floats, of the original shapes and types."""
    with progress_bar("Dequantizing") as progress:
        summary = dequantize_checkpoint(source, target, progress)
    _report("Dequantized", summary, target)


def _report(verb: str, summary: Summary, target: Path) -> None:
    sizes = f"{decimal(summary.bytes_read)} to {decimal(summary.bytes_written)}"
    tensors = f"{summary.converted} tensor{'s' * (summary.converted != 1)}"
    typer.echo(printable(f"{verb} {tensors} and copied {summary.copied} into {target}: {sizes}."))
    if summary.left_out:
        typer.echo(printable(f"Left out: {', '.join(summary.left_out)}."))
