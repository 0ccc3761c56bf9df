"""Quantizes a float network with TensorFlow's converter or ONNX Runtime's quantizer."""

from types import SimpleNamespace


def to_tflite(network, samples, *, shapes=None, ends="float32", activations="int8", **settings):
    """`samples` has an array for each input, with the calibration data along its first axis.

    `ends` is the type of the inputs and outputs, and `settings` are the converter's attributes.
    """
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    shapes = shapes or [(None, *sample.shape[1:]) for sample in samples]
    specs = [tf.TensorSpec(shape, name=f"x{index}") for index, shape in enumerate(shapes)]
    traced = tf.function(lambda *x: network(*x), autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(traced)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (
        [row[None] for row in rows] for rows in zip(*samples, strict=True)
    )
    if activations == "int16":
        wide = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [wide]
    converter.inference_input_type = converter.inference_output_type = tf.as_dtype(ends)
    for name, value in settings.items():
        setattr(converter, name, value)
    return converter.convert()


def quantize_onnx(
    source, path, batches, *, activations="int8", weights="int8", form="QDQ", **options
):
    """The defaults are the quantizer's own. `batches` lists mappings of inputs."""
    from onnxruntime import quantization

    types = {name.lower()[1:]: type for name, type in quantization.QuantType.__members__.items()}
    rest = iter(batches)
    quantization.quantize_static(
        source,
        path,
        SimpleNamespace(get_next=lambda: next(rest, None)),
        quantization.QuantFormat[form],
        activation_type=types[activations],
        weight_type=types[weights],
        **options,
    )
    return path
