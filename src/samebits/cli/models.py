"""The commands that take a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import samebits as sb
from samebits.analysis.models.compare import compare_model
from samebits.analysis.models.identify import identify_model
from samebits.analysis.models.plot import plot_model
from samebits.analysis.models.run import Run
from samebits.analysis.report import Report
from samebits.cli import options
from samebits.cli.output import show
from samebits.files.atomic import check_apart, check_file
from samebits.files.reading import RAW, is_text, open_file, read_array, read_raw, split_selector
from samebits.formula.types import INTEGERS, Array
from samebits.models.graph import Tensor
from samebits.models.model import FORMATS, Model, load_model, read_model

ModelPath = Annotated[Path, typer.Argument(help="A quantized .onnx or .tflite model.")]
Input = Annotated[
    str | None,
    typer.Option(
        "--input",
        help="The model's input, or arrays named as its inputs, in a .npy, .npz, .safetensors, "
        ".csv or raw .bin file. It may hold several samples. The default is generated.",
    ),
]


def is_model(argument: str | None) -> bool:
    return argument is not None and Path(argument).suffix.lower() in FORMATS


def _arrays(argument: str, ends: Mapping[str, Tensor]) -> Array | dict[str, Array]:
    """One array, or a file's arrays by name."""
    path, name = split_selector(argument)
    types = [own.dtype for own in ends.values()]
    if name is None and path.suffix.lower() in RAW:
        if len(types) != 1:
            raise ValueError(f"{path} has no names, but the model has {list(ends)}. Use a .npz.")
        return read_raw(path, types[0])
    if name is None and not is_text(path):
        return {name: own.read() for name, own in open_file(path).tensors.items()}
    return read_array(argument, sb.Int.of(types[0]) if types and types[0] in INTEGERS else None)


def _given(inputs: str | None, model: Model) -> Array | dict[str, Array] | None:
    return None if inputs is None else _arrays(inputs, model.inputs)


def _check_apart(output: Path, model: Model, inputs: str | None) -> None:
    check_apart(output, model.path, *[split_selector(inputs or "")[0]] * bool(inputs))


def run(
    model: ModelPath,
    dialect: options.Dialect,
    inputs: Input = None,
    output: Annotated[Path | None, typer.Option(help="A .npz file for the results.")] = None,
    all_tensors: Annotated[
        bool, typer.Option("--all-tensors", help="Give every tensor, not only the outputs.")
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Run a model with a runtime's exact arithmetic."""
    own = load_model(model)
    if output:
        _check_apart(output, own, inputs)
        if output.suffix.lower() != ".npz":
            raise ValueError(f"{output}: the output's name must end in .npz.")
        check_file(output, overwrite)
    result = Run.of(own, _given(inputs, own), dialect, all_tensors)
    if output:
        result.save(output, overwrite=overwrite)
    show(result, as_json)


def compare(
    model: Path,
    dialects: list[str] | None,
    inputs: str | None,
    plot_path: Path | None,
    *,
    overwrite: bool,
) -> Report:
    own = load_model(model)
    if plot_path:
        _check_apart(plot_path, own, inputs)
    comparison = compare_model(own, dialects or None, _given(inputs, own))
    if plot_path:
        plot_model(comparison, plot_path, overwrite=overwrite)
    return comparison


def identify(model: Path, files: list[str]) -> Report:
    if len(files) != 2:
        raise ValueError(
            f"--model takes an input file and an observed one, not {len(files)} files."
        )
    own = load_model(model)
    return identify_model(own, _arrays(files[0], own.inputs), _arrays(files[1], own.outputs))


def audit(
    model: ModelPath,
    against: Annotated[
        str | None, typer.Option(help="A dialect under which to see what would change.")
    ] = None,
    inputs: Input = None,
    runtime: Annotated[
        str | None,
        typer.Option(help="For .tflite: litert, litert-optimized, or by default litert-xnnpack."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a model in its real runtime, optimised and not, and check samebits against it."""
    own = read_model(model)
    show(sb.audit(own, against, _given(inputs, own), runtime), as_json)
