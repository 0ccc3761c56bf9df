"""llama.cpp's blocks: against digests of `libggml-base`'s, and live against the `gguf` package."""

import gguf
import numpy as np
import pytest

import samebits as sb
from samebits.compat import gguf as ours
from tests.support import blocks
from tests.support.bits import assert_same_bits
from tests.support.interpreter import interpreted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X, IMPORTANCES = blocks.all_weights(), blocks.importances()
each_type = pytest.mark.parametrize("name", blocks.TYPES)


@each_type
def test_the_recorded_bytes(name):
    for kind, importance in IMPORTANCES.items():
        codes = ours.quantize(X, name, importance)
        assert blocks.digest(codes) == blocks.recorded(f"{name}, importance {kind}"), kind


@each_type
@pytest.mark.parametrize("kind", ["none", "uneven"])
def test_the_interpreter_gives_them_too(name, kind):
    codes = interpreted(ours.quantize, X, name, IMPORTANCES[kind])
    assert blocks.digest(codes) == blocks.recorded(f"{name}, importance {kind}")


@each_type
def test_dequantize(name):
    codes, type = blocks.any_bytes(name), gguf.GGMLQuantizationType[name]
    assert (sb.Dynamic(name).block_size, sb.Dynamic(name).dtype.nbytes) == gguf.GGML_QUANT_SIZES[
        type
    ]
    for y in (ours.dequantize(codes, type), interpreted(ours.dequantize, codes, type)):
        assert blocks.digest(y) == blocks.recorded(f"{name}, dequantized")
        assert_same_bits(y, gguf.dequantize(codes, type))


@pytest.mark.parametrize("name", blocks.TYPES[:5])
def test_the_plain_types_as_the_package_writes_them(name):
    """On blocks with zeros, or whose inverse scale overflows, it is not the C code's equal."""
    type, kinds = gguf.GGMLQuantizationType[name], blocks.weights(1)
    for kind in ("usual", "heavy tails", "float16's limits", "one sign", "ties", "beside ties"):
        assert_same_bits(ours.quantize(kinds[kind], type), gguf.quantize(kinds[kind], type))


@each_type
def test_fake_quantize_is_both_steps(name):
    grid = sb.Dynamic(name, importance=IMPORTANCES["usual"] if name[1] in "35" else None)
    both = sb.dequantize(sb.quantize(X, grid, "llama.cpp"), "llama.cpp")
    assert_same_bits(sb.fake_quantize(X, grid, "llama.cpp"), both)


def test_the_drop_in_takes_what_the_package_takes():
    x, types = blocks.weights()["usual"], gguf.GGMLQuantizationType
    for type in (types.F32, types.F16, types.BF16, types.MXFP4, types.Q8_0):
        for data in (x, x.astype(np.float64), np.int16(x * 999), x[0], x.reshape(2, 3, 4, -1)):
            assert_same_bits(
                codes := ours.quantize(data, type.name.lower()), gguf.quantize(data, type)
            )
            assert_same_bits(ours.dequantize(codes, int(type)), gguf.dequantize(codes, type))
    lazy = ours.dequantize(ours.quantize(gguf.LazyNumpyTensor.from_eager(x), "Q6_K"), "Q6_K")
    assert isinstance(lazy, gguf.LazyNumpyTensor)
    assert_same_bits(lazy.to_eager(lazy), ours.dequantize(ours.quantize(x, "Q6_K"), "Q6_K"))
    with pytest.raises(gguf.QuantError, match="multiple of 256"):
        ours.quantize(x[:, :32], "Q4_K")
    with pytest.raises(NotImplementedError, match="qtype is IQ4_XS"):
        ours.quantize(x, "IQ4_XS")
    for scheme in ("Q4_K_M", gguf.LlamaFileType.MOSTLY_Q8_0):
        for function in (ours.quantize, ours.dequantize):
            with pytest.raises(ValueError, match="qtype must be"):
                function(x, scheme)
    with pytest.raises(TypeError, match="data must be a NumPy array, not list"):
        ours.quantize(x.tolist(), "F16")
    assert ours.quant_shape_to_byte_shape(x.shape, types.Q4_K) == ours.quantize(x, "Q4_K").shape
