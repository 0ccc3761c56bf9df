"""The commands that report."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import samebits as sb
from samebits.analysis.assembly import assembly
from samebits.analysis.catalogue import Catalogue
from samebits.analysis.compare import Comparison
from samebits.analysis.file_comparison import ON_FLOATS, compare_file, compare_sample
from samebits.analysis.grids import Grid
from samebits.analysis.plot import check_plot_path, plot
from samebits.analysis.report import printable
from samebits.analysis.scales import Peaks
from samebits.cli import models, options
from samebits.cli.call import Call, literal, with_call
from samebits.cli.output import progress_bar, show
from samebits.files.atomic import check_apart
from samebits.files.reading import read_array
from samebits.formula.types import I64, INTEGERS, float_type
from samebits.operators.catalogue import public_operators
from samebits.operators.operator import Gives

_ARRAYS = "A .npy, .npz, .safetensors or .csv file. FILE:NAME picks an array or a column."
_OF_GRID = ("scale", "zero_point", "low", "high", "tensor_scale", "tensor_divisor", "scale_dtype")
_A_MODEL = "a model, which has its own grids"


@with_call
def compare(
    context: typer.Context,
    *,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            help="A .tflite or .onnx model, a file of tensors, or a file for each input of --op. "
            f"{_ARRAYS} The default is a sample."
        ),
    ] = None,
    dialects: options.Dialects = None,
    call: Call,
    block_size: options.BlockSize = None,
    symmetric: options.Symmetric = False,
    inputs: models.Input = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Draw where they differ, as .png, .svg or .pdf.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Show which runtimes disagree, and on what: in a model, in a layer or in quantizing."""
    files, common = files or [], ("files", "dialects", "plot_path", "overwrite", "as_json")
    if plot_path:
        check_plot_path(plot_path, overwrite=overwrite)
    if any(map(models.is_model, files)):
        if files[1:]:
            raise ValueError("compare takes one model. Give its input file with --input.")
        _refuse_others(context, _A_MODEL, *common, "inputs")
        model = Path(files[0])
        show(models.compare(model, dialects, inputs, plot_path, overwrite=overwrite), as_json)
        return
    if inputs:
        raise ValueError("--input goes with a .tflite or .onnx model.")
    if call.operator in ON_FLOATS:
        usual = (*common, "op", "dtype", "axis", "block_size", "symmetric")
        if not files:
            _refuse_others(context, "floats from the sample, so give a file", *usual)
        if call.has_grid:
            _refuse_others(context, "floats", *usual, "input_dtypes", *_OF_GRID)
            grid = call.grid(None, block_size, symmetric)
        else:
            _refuse_others(context, "floats whose grid is measured", *usual, "input_dtypes")
            grid = sb.Dynamic(call.dtype, call.axis, block_size, symmetric)
        comparison = _compare_floats(files, grid, dialects, call)
    else:
        _refuse_others(context, "codes, whose grids are given", *common, *vars(Call()))
        grid = call.grid()
        operands = call.operands(files, grid) if files else call.every_code(grid)
        comparison = sb.compare(operands, grid, dialects or None, call.op, **call.options)
    if plot_path:
        plot(comparison, plot_path, overwrite=overwrite)
    show(comparison, as_json)
    plugins = (f"--plugin={path}" for path in context.find_root().params.get("plugin") or ())
    command = ["samebits", *plugins, "explain"]
    others = [name for name, *_ in comparison.groups if comparison.differences[name].examples]
    for index, name in enumerate([] if as_json else others):
        example, names = comparison.differences[name].examples[0], (comparison.baseline, name)
        if call.operator in ON_FLOATS:
            arguments = options.explain_arguments(comparison.op, example)
        elif not files:
            arguments = [*map(str, example.inputs), *_repeated(context)]
        else:
            arguments = [
                *files,
                *_repeated(context),
                f"--at={','.join(map(str, example.at)) or ()}",
            ]
        arguments += (word for own in names for word in ("-d", own))
        # Not part of the report, whose lines are wrapped.
        typer.echo("\nTo see why:\n" * (not index) + printable(shlex.join(command + arguments)))


def _compare_floats(
    files: list[str], grid: Grid | sb.Dynamic, dialects: list[str] | None, call: Call
) -> Comparison:
    if files[1:]:
        raise ValueError(
            f"compare sets dialects against each other on one file, but {len(files)} were given."
        )
    if not files:
        assert isinstance(grid, sb.Dynamic)
        return compare_sample(grid, dialects, call.op)
    real = float_type(call.input_dtypes[0]) if call.input_dtypes else None
    with progress_bar("Comparing") as progress:
        return compare_file(files[0], grid, dialects, call.op, progress, real)


@with_call
def explain(
    values: Annotated[
        list[str],
        typer.Argument(help="For each input, a number, a file, or several as 255,255,3."),
    ],
    *,
    dialects: options.Dialects = None,
    call: Call,
    per_channel: Annotated[
        bool, typer.Option("--per-channel", help="Use the per-channel formulas.")
    ] = False,
    block_size: options.BlockSize = None,
    symmetric: options.Symmetric = False,
    peak: Annotated[
        str | None, typer.Option(help="In a float format, the greatest size in the value's group.")
    ] = None,
    tensor_peak: Annotated[
        str | None, typer.Option(help="In NVFP4, that in the tensor. The default is --peak.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            help="An element of the result, as 0,3. A layer's default is the first to differ."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Follow one value through several dialects, and mark where they part."""
    grid = call.grid(0 if per_channel or block_size else None, block_size, symmetric)
    operands, place = call.operands(values, grid, are_files=False), literal(at or "None")
    if peak or tensor_peak:
        if not _measures_floats(grid) or np.size(operands) != 1 or not peak or at:
            raise ValueError("--peak goes with one value and a float --dtype, and with no --scale.")
        sizes = (abs(options.parse_number(own, "A peak")) for own in (peak, tensor_peak or peak))
        peaks = Peaks(*(options.as_floats(size, operands.dtype) for size in sizes))
        (operands, grid), place = peaks.around(operands.flat[0], grid.dtype), (0, 0)
    show(sb.explain(operands, grid, dialects or None, call.op, at=place, **call.options), as_json)


@with_call
def identify(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(metavar="INPUT... OBSERVED", help=_ARRAYS)],
    *,
    model: Annotated[
        Path | None, typer.Option(help="A .tflite or .onnx model, instead of --op and a grid.")
    ] = None,
    call: Call,
    block_size: options.BlockSize = None,
    symmetric: options.Symmetric = False,
    observed_scales: Annotated[
        str | None, typer.Option(help="A file of the scales that came with a float format's codes.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find the dialects that give the outputs that some device gave."""
    if model:
        _refuse_others(context, _A_MODEL, "files", "model", "as_json")
        show(models.identify(model, files), as_json)
        return
    grid, (*sources, observed) = call.grid(None, block_size, symmetric), files
    operands, storage = call.operands(sources, grid), grid.dtype.storage if grid else I64
    are_whole = call.operator.gives is Gives.CODES and storage in INTEGERS
    outputs: object = read_array(observed, sb.Int.of(storage) if are_whole else None)
    if observed_scales:
        if not _measures_floats(grid):
            raise ValueError("--observed-scales goes with a float --dtype, and with no --scale.")
        outputs = outputs, read_array(observed_scales)
    show(sb.identify(operands, outputs, grid, call.op, **call.options), as_json)


@with_call
def vectors(
    dialect: options.Dialect,
    *,
    out: Annotated[
        Path | None, typer.Argument(help=".npz, .csv, .h for C, or .mem or .hex for $readmemh.")
    ] = None,
    call: Call,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write test vectors for an implementation of a dialect."""
    grid = call.grid()
    forms = call.forms(grid)
    if call.operator.weights and len(call.input_dtypes or ()) < len(forms):
        forms.pop()  # so that the bias has the dialect's own type
    result = sb.vectors(grid, dialect, call.op, forms, **call.options)
    if out:
        check_apart(out, *call.files)
        result.save(out, overwrite)
    show(result, as_json)


def _measures_floats(grid: object) -> bool:
    return isinstance(grid, sb.Dynamic) and not isinstance(grid.dtype, sb.Int)


def _given(context: typer.Context) -> dict[str, str]:
    """The spelling of each parameter that is on the command line, by its name."""
    sources = {own: context.get_parameter_source(own.name or "") for own in context.command.params}
    typed = (own for own, source in sources.items() if source and source.name == "COMMANDLINE")
    return {str(own.name): own.opts[0] for own in typed}


def _refuse_others(context: typer.Context, what: str, *allowed: str) -> None:
    for name, spelling in _given(context).items():
        if name not in allowed:
            raise ValueError(f"{spelling} does not go with {what}.")


def _repeated(context: typer.Context) -> Iterator[str]:
    """The options that described the call."""
    for name, spelling in _given(context).items():
        value = context.params[name] if name in vars(Call()) else ()
        yield from (
            f"{spelling}={v}" for v in (value if isinstance(value, list | tuple) else [value])
        )


def dialects(
    names: Annotated[
        list[str] | None, typer.Argument(help="Describe the dialects that start with these.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the dialects by runtime, and how each was checked."""
    show(Catalogue(names or ()), as_json)


def inspect(
    op: Annotated[str, typer.Argument(help=options.choice_of(public_operators().values()))],
    dialect: options.Dialect,
    target: Annotated[str, typer.Option(help="cpu, or a GPU architecture such as sm_90.")] = "cpu",
    dtype: options.Dtype = "int8",
    float_type: Annotated[str, typer.Option(help="The type of the floats.")] = "float32",
    axis: options.Axis = None,
    importance: Annotated[
        bool, typer.Option("--importance", help="For a GGUF format, the search that takes it.")
    ] = False,
) -> None:
    """Print the assembly or PTX that is generated for an operator."""
    typer.echo(assembly(op, dialect, target, dtype, float_type, axis, importance))
