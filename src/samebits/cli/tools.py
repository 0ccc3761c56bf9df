"""The commands that report."""

from pathlib import Path
from typing import Annotated, Any

import typer

import samebits as sb
from samebits.analysis.assembly import assembly
from samebits.analysis.catalogue import Catalogue
from samebits.analysis.file_comparison import compare_file, compare_sample
from samebits.analysis.plot import check_plot_path, plot
from samebits.analysis.subject import operator_name
from samebits.cli import options
from samebits.cli.output import progress_bar, show
from samebits.files.atomic import check_apart
from samebits.files.reading import open_file, read_array, split_selector

_ARRAYS = "A .npy, .npz, .safetensors or .csv file. FILE:NAME picks an array or a column."


def compare(
    file: Annotated[
        str | None, typer.Argument(help=f"{_ARRAYS} The default is a built-in sample.")
    ] = None,
    dtype: options.Dtype = "int8",
    axis: options.Axis = None,
    block_size: options.BlockSize = None,
    symmetric: options.Symmetric = False,
    dialects: options.Dialects = None,
    op: Annotated[str, typer.Option(help="quantize or fake-quantize.")] = "quantize",
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Draw where they differ, as .png, .svg or .pdf.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show which runtimes disagree, and on what. All work on one grid."""
    dynamic = sb.Dynamic(dtype, axis, block_size, symmetric)
    if plot_path:
        check_plot_path(plot_path)
    if file is None:
        comparison = compare_sample(dynamic, dialects, op)
    else:
        with progress_bar("Comparing") as progress:
            comparison = compare_file(file, dynamic, dialects, op, progress)
    if plot_path:
        plot(comparison, plot_path)
    show(comparison, as_json)


def explain(
    values: Annotated[list[str], typer.Argument(help="A number, a code, or for add two codes.")],
    dialects: options.Dialects = None,
    op: options.Op = "quantize",
    scale: options.Scale = None,
    zero_point: options.ZeroPoint = "0",
    low: options.Min = None,
    high: options.Max = None,
    dtype: options.Dtype = "int8",
    per_channel: Annotated[
        bool, typer.Option("--per-channel", help="Use the per-channel formulas.")
    ] = False,
    input_scales: options.InputScales = None,
    input_zero_points: options.InputZeroPoints = None,
    input_dtype: options.InputDtype = None,
    as_json: options.Json = False,
) -> None:
    """Follow one value through several dialects, and mark where they part."""
    op = operator_name("explain", op)
    numbers = [options.parse_number(value, "The value") for value in values]
    grid = options.grid(scale, zero_point, low, high, dtype, 0 if per_channel else None)
    grids = options.operand_grids(op, grid, input_scales, input_zero_points, input_dtype or dtype)
    names = dialects or [name for name, info in sb.dialects().items() if op in info.operators]
    show(sb.explain(_operands(op, numbers, grids), grid, names, op), as_json)


def identify(
    files: Annotated[list[str], typer.Argument(metavar="INPUT... OBSERVED", help=_ARRAYS)],
    op: options.Op = "quantize",
    scale: options.Scale = None,
    zero_point: options.ZeroPoint = "0",
    low: options.Min = None,
    high: options.Max = None,
    dtype: options.Dtype = "int8",
    axis: options.Axis = None,
    input_scales: options.InputScales = None,
    input_zero_points: options.InputZeroPoints = None,
    input_dtype: options.InputDtype = None,
    as_json: options.Json = False,
) -> None:
    """Find the dialects that give the outputs that some device gave."""
    op, grid = (
        operator_name("identify", op),
        options.grid(scale, zero_point, low, high, dtype, axis),
    )
    grids = options.operand_grids(op, grid, input_scales, input_zero_points, input_dtype or dtype)
    *sources, observed = files
    inputs = [read_array(source, grids[0].dtype if grids else None) for source in sources]
    outputs = read_array(observed, None if op in ("fake_quantize", "dequantize") else grid.dtype)
    show(sb.identify(_operands(op, inputs, grids), outputs, grid, op), as_json)


def _operands(op: str, inputs: list[Any], grids: list[Any]) -> Any:
    if len(inputs) != max(len(grids), 1):
        raise ValueError(
            f"{op} takes {'two inputs' if op == 'add' else 'one input'}, not {len(inputs)}."
        )
    operands = list(map(sb.Quantized, inputs, grids)) or inputs
    return operands if op == "add" else operands[0]


def vectors(
    dialect: options.Dialect,
    out: Annotated[
        Path | None, typer.Argument(help=".npz, .csv, .h for C, or .mem or .hex for $readmemh.")
    ] = None,
    op: options.Op = "quantize",
    scale: options.Scale = None,
    zero_point: options.ZeroPoint = "0",
    low: options.Min = None,
    high: options.Max = None,
    dtype: options.Dtype = "int8",
    axis: options.Axis = None,
    input_scales: options.InputScales = None,
    input_zero_points: options.InputZeroPoints = None,
    input_dtype: options.InputDtype = None,
    as_json: options.Json = False,
) -> None:
    """Write test vectors for an implementation of a dialect."""
    op, grid = operator_name("vectors", op), options.grid(scale, zero_point, low, high, dtype, axis)
    grids = options.operand_grids(op, grid, input_scales, input_zero_points, input_dtype or dtype)
    result = sb.vectors(grid, dialect, op, None if op == "dequantize" else grids)
    if out:
        check_apart(
            out, *(split_selector(text)[0] for text in (scale, zero_point, low, high) if text)
        )
        result.save(out)
    show(result, as_json)


def audit(
    model: Annotated[Path, typer.Argument(help="A quantized .onnx or .tflite model.")],
    against: options.Dialect,
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--input",
            help="A file of arrays named as the model's inputs. The default is generated.",
        ),
    ] = None,
    runtime: Annotated[
        str | None,
        typer.Option(help="For .tflite: litert, litert-optimized, or by default litert-xnnpack."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a model in its runtime, and see what would change under another dialect."""
    arrays = (
        {name: own.read() for name, own in open_file(inputs).tensors.items()} if inputs else None
    )
    show(sb.audit(model, against, arrays, runtime), as_json)


def dialects(as_json: options.Json = False) -> None:
    """List the dialects, and how each was checked."""
    show(Catalogue(), as_json)


def inspect(
    op: Annotated[
        str,
        typer.Argument(
            help="quantize, dequantize, fake-quantize, fake-quantize-grad, calibrate, add or "
            "requantize."
        ),
    ],
    dialect: options.Dialect,
    target: Annotated[str, typer.Option(help="cpu, or a GPU architecture such as sm_90.")] = "cpu",
    dtype: options.Dtype = "int8",
    float_type: Annotated[str, typer.Option(help="The type of the floats.")] = "float32",
    axis: options.Axis = None,
) -> None:
    """Print the assembly or PTX that is generated for an operator."""
    typer.echo(assembly(op, dialect, target, dtype, float_type, axis))
