"""The commands that report."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import samebits as sb
from samebits.analysis.assembly import assembly
from samebits.analysis.catalogue import Catalogue
from samebits.analysis.file_comparison import ON_FLOATS, compare_file, compare_sample
from samebits.analysis.plot import check_plot_path, plot
from samebits.analysis.report import listed, printable
from samebits.analysis.subject import Grid, operator_of
from samebits.cli import models, options
from samebits.cli.output import progress_bar, show
from samebits.files.atomic import check_apart
from samebits.files.reading import read_array, split_selector
from samebits.formula.types import Type
from samebits.operators.catalogue import public_operators
from samebits.operators.operator import Gives, Operator

_ARRAYS = "A .npy, .npz, .safetensors or .csv file. FILE:NAME picks an array or a column."


def compare(
    context: typer.Context,
    file: Annotated[
        str | None,
        typer.Argument(
            help=f"A .tflite or .onnx model, or tensors. {_ARRAYS} The default is a sample."
        ),
    ] = None,
    dtype: options.Dtype = "int8",
    axis: options.Axis = None,
    block_size: options.BlockSize = None,
    symmetric: options.Symmetric = False,
    dialects: options.Dialects = None,
    op: Annotated[str, typer.Option(help=options.choice_of(ON_FLOATS))] = "quantize",
    inputs: models.Input = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", help="Draw where they differ, as .png, .svg or .pdf.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Show which runtimes disagree, and on what: in a model, or in quantizing tensors."""
    dynamic = sb.Dynamic(dtype, axis, block_size, symmetric)
    if plot_path:
        check_plot_path(plot_path, overwrite=overwrite)
    if file and models.is_model(file):
        _refuse_others(context, "file", "dialects", "inputs", "plot_path", "overwrite", "as_json")
        show(models.compare(Path(file), dialects, inputs, plot_path, overwrite=overwrite), as_json)
        return
    if inputs:
        raise ValueError("--input goes with a .tflite or .onnx model.")
    if file is None:
        comparison = compare_sample(dynamic, dialects, op)
    else:
        with progress_bar("Comparing") as progress:
            comparison = compare_file(file, dynamic, dialects, op, progress)
    if plot_path:
        plot(comparison, plot_path, overwrite=overwrite)
    show(comparison, as_json)
    plugins = (f"--plugin={path}" for path in context.find_root().params.get("plugin") or ())
    command = ["samebits", *plugins, "explain"]
    for index, (name, *_) in enumerate([] if as_json else comparison.groups[1:]):
        example, names = comparison.differences[name].examples[0], (comparison.baseline, name)
        arguments = options.explain_arguments(comparison.op, example, names)
        # Not part of the report, whose lines are wrapped.
        typer.echo("\nTo see why:\n" * (not index) + printable(shlex.join(command + arguments)))


def explain(
    values: Annotated[list[str], typer.Argument(help="A number or a code for each input.")],
    dialects: options.Dialects = None,
    op: options.Op = "quantize",
    scale: options.Scale = None,
    zero_point: options.ZeroPoint = "0",
    low: options.Min = None,
    high: options.Max = None,
    dtype: options.Dtype = "int8",
    scale_dtype: options.ScaleDtype = "float64",
    per_channel: Annotated[
        bool, typer.Option("--per-channel", help="Use the per-channel formulas.")
    ] = False,
    block_size: Annotated[
        int | None, typer.Option(help="Use the formulas for blocks of this many elements.")
    ] = None,
    input_scales: options.InputScales = None,
    input_zero_points: options.InputZeroPoints = None,
    input_dtype: options.InputDtype = None,
    as_json: options.Json = False,
) -> None:
    """Follow one value through several dialects, and mark where they part."""
    own = operator_of("explain", op)
    axis = 0 if per_channel or block_size else None
    grid = options.grid(scale, zero_point, low, high, dtype, scale_dtype, axis, block_size)
    forms = options.input_forms(
        own, grid, input_scales, input_zero_points, input_dtype, scale_dtype
    )
    _check_count(own, values)
    numbers = [options.parse_number(value, "The value") for value in values]
    show(sb.explain(_operands(numbers, forms, converted=True), grid, dialects or None, op), as_json)


def identify(
    context: typer.Context,
    files: Annotated[list[str], typer.Argument(metavar="INPUT... OBSERVED", help=_ARRAYS)],
    model: Annotated[
        Path | None, typer.Option(help="A .tflite or .onnx model, instead of --op and a grid.")
    ] = None,
    op: options.Op = "quantize",
    scale: options.Scale = None,
    zero_point: options.ZeroPoint = "0",
    low: options.Min = None,
    high: options.Max = None,
    dtype: options.Dtype = "int8",
    scale_dtype: options.ScaleDtype = "float64",
    axis: options.Axis = None,
    input_scales: options.InputScales = None,
    input_zero_points: options.InputZeroPoints = None,
    input_dtype: options.InputDtype = None,
    as_json: options.Json = False,
) -> None:
    """Find the dialects that give the outputs that some device gave."""
    if model:
        _refuse_others(context, "files", "model", "as_json")
        show(models.identify(model, files), as_json)
        return
    own = operator_of("identify", op)
    grid = options.grid(scale, zero_point, low, high, dtype, scale_dtype, axis)
    forms = options.input_forms(
        own, grid, input_scales, input_zero_points, input_dtype, scale_dtype
    )
    *sources, observed = files
    _check_count(own, sources)
    inputs = [
        read_array(source, sb.Int.of(form.dtype) if isinstance(form, Grid) else None)
        for source, form in zip(sources, forms, strict=True)
    ]
    outputs = read_array(
        observed, sb.Int.of(grid.dtype.storage) if own.gives is Gives.CODES else None
    )
    show(sb.identify(_operands(inputs, forms, bool(input_dtype)), outputs, grid, op), as_json)


def _refuse_others(context: typer.Context, *allowed: str) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in allowed and source and source.name == "COMMANDLINE":
            raise ValueError(f"{option.opts[0]} does not go with a model, which has its own grids.")


def _check_count(op: Operator, inputs: list[str]) -> None:
    if len(inputs) != len(op.tensors):
        raise ValueError(
            f"{op.name} takes {listed(list(op.tensors))}, but {len(inputs)} were given."
        )


def _operands(inputs: list[Any], forms: list[Grid | Type], converted: bool) -> Any:
    """Floats keep their own type unless they are to be `converted`."""
    operands = list(inputs)
    for index, form in enumerate(forms):
        if isinstance(form, Grid):
            operands[index] = sb.Quantized(inputs[index], form)
        elif converted:
            operands[index] = options.as_floats(inputs[index], form)
    return operands if len(operands) > 1 else operands[0]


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
    scale_dtype: options.ScaleDtype = "float64",
    axis: options.Axis = None,
    input_scales: options.InputScales = None,
    input_zero_points: options.InputZeroPoints = None,
    input_dtype: options.InputDtype = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write test vectors for an implementation of a dialect."""
    own = operator_of("vectors", op)
    grid = options.grid(scale, zero_point, low, high, dtype, scale_dtype, axis)
    forms = options.input_forms(
        own, grid, input_scales, input_zero_points, input_dtype, scale_dtype
    )
    result = sb.vectors(grid, dialect, op, forms)
    if out:
        given = (scale, zero_point, low, high, *(input_scales or ()), *(input_zero_points or ()))
        check_apart(out, *(split_selector(text)[0] for text in given if text))
        result.save(out, overwrite)
    show(result, as_json)


def dialects(as_json: options.Json = False) -> None:
    """List the dialects, and how each was checked."""
    show(Catalogue(), as_json)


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
