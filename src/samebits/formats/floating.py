"""Floats of eight bits or fewer, alone or in blocks that share a scale."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from samebits.formats.format import Format
from samebits.formula import (
    F16,
    F32,
    Value,
    bitcast,
    cast,
    equal,
    f32,
    is_nan,
    maximum,
    minimum,
    where,
)
from samebits.formula.types import I16, I32, U8, Type, named_type

FRACTION_BITS, BIAS = 23, 127  # of float32
_SIGN, _HALF_NAN = -(1 << 31), 0x7E00


class Specials(Enum):
    """Which codes are not numbers."""

    NONE = auto()
    TOP_CODE = auto()  # is NaN
    TOP_EXPONENT = auto()  # holds infinity and NaN
    MINUS_ZERO = auto()  # is NaN, and the bias is one more


@dataclass(frozen=True, repr=False)
class Float(Format):
    """A formula gives such a code as any float. It rounds to nearest, with ties to even."""

    element: str  # the name of its type in ml_dtypes
    exponent_bits: int
    mantissa_bits: int
    specials: Specials
    name: str | None = None  # of a format of blocks
    block_size: int | None = None
    scale_type: str | None = None  # of a block's scale
    has_tensor_scale: bool = False

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def spelling(self) -> str:
        return self.name or self.element

    @property
    def storage(self) -> Type:  # type: ignore[override]
        return named_type(self.element)

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - (self.specials is not Specials.MINUS_ZERO)

    @property
    def max_exponent(self) -> int:
        return (1 << self.exponent_bits) - 1 - self.bias - (self.specials is Specials.TOP_EXPONENT)

    @property
    def top_step(self) -> float:
        return 2.0 ** (self.max_exponent - self.mantissa_bits)

    @property
    def max(self) -> float:  # type: ignore[override]
        steps_short = 1 + (self.specials is Specials.TOP_CODE)
        return 2.0 ** (self.max_exponent + 1) - steps_short * self.top_step

    @property
    def min(self) -> float:  # type: ignore[override]
        return -self.max

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    def encode(self, code: Value) -> Value:
        return cast(code, self.storage)

    def as_decoded(self, code: Value) -> Value:
        return self.encode(code)

    def clamp(self, code: Value) -> Value:
        return f32(self.encode(code))

    def contains(self, code: Value) -> Value:
        """The tie above the greatest code rounds down only if that code is even."""
        size, tie = abs(f32(code)), self.max + self.top_step / 2
        return size <= tie if self.specials is Specials.TOP_CODE else size < tie

    def to_bits(self, x: Value) -> Value:
        """The cast from float32, in steps that every processor has."""
        x, size = self._saturated(x)
        if self.specials in (Specials.TOP_CODE, Specials.TOP_EXPONENT):
            # As an integer NaN is above all else, so it becomes the number that its code would be.
            nan = self.max + self.top_step if self.specials is Specials.TOP_CODE else 1.5 * 2**16
            size = bitcast(minimum(bitcast(size, I32), bitcast(f32(nan), I32)), F32)
        rounder = self._rounder(size)
        steps = bitcast(size + bitcast(rounder, F32), I32)
        to_binades = FRACTION_BITS - self.mantissa_bits
        code = cast(steps + (rounder >> to_binades), U8) - (self._least_rounder >> to_binades) % 256
        sign_bit = cast(1 << self.bits - 1, U8)
        signed = code | where(bitcast(x, I32) < 0, sign_bit, 0)
        if self.specials is Specials.MINUS_ZERO:
            signed = where(is_nan(x), sign_bit, where(equal(code, 0), code, signed))
        return bitcast(signed, self.storage)

    def nearest(self, x: Value) -> Value:
        """The cast from float32 and back."""
        x, size = self._saturated(x)
        rounder = bitcast(self._rounder(size), F32)
        signed = bitcast(bitcast(size + rounder - rounder, I32) | bitcast(x, I32) & _SIGN, F32)
        return signed + 0 if self.specials is Specials.MINUS_ZERO else signed

    def from_bits(self, code: Value) -> Value:
        """The cast to float32. Processors convert float16, which has room for every field."""
        top = cast(bitcast(code, U8), I16) << 16 - self.bits
        spare = 5 - self.exponent_bits
        half = (top >> spare) & (0x7FFF >> spare | -0x8000)
        factor = f32(2.0 ** (15 - self.bias))
        if self.specials is Specials.TOP_CODE:
            half = where(equal(top & 0x7F00, 0x7F00), _HALF_NAN, half)
        elif self.specials is Specials.MINUS_ZERO:
            if not spare:  # and so the top exponent, which holds numbers here, must be avoided
                is_top = equal(half & 0x7C00, 0x7C00)
                half, factor = where(is_top, half - 0x400, half), where(is_top, 2 * factor, factor)
            half = where(equal(top, -0x8000), _HALF_NAN, half)
        return f32(bitcast(half, F16)) * factor

    def _saturated(self, x: Value) -> tuple[Value, Value]:
        """`x`, as 0 if it is a NaN that has no code; and its size, within the codes or NaN."""
        x = where(is_nan(x), 0, x) if self.specials is Specials.NONE else x
        return x, minimum(self.max, abs(x))

    @property
    def _least_rounder(self) -> int:
        return BIAS + 1 - self.bias + FRACTION_BITS - self.mantissa_bits << FRACTION_BITS

    def _rounder(self, size: Value) -> Value:
        """The bits of the power of two whose last place is one step of the codes around `size`.

        Adding it rounds `size` to a code, and leaves the number of steps in the low bits.
        """
        power = bitcast(size, I32) & 0x7F800000
        raised = power + (FRACTION_BITS - self.mantissa_bits << FRACTION_BITS)
        return maximum(raised, self._least_rounder)

    def __repr__(self) -> str:
        return repr(self.spelling)

    def __str__(self) -> str:
        return self.spelling


E8M0 = "float8_e8m0fnu"  # 2 ** (byte - 127), and NaN at 255


def power_of_two(biased: Value) -> Value:
    """The E8M0 scale of an int32 exponent from 0 to 255."""
    return bitcast(cast(biased, U8), named_type(E8M0))


def biased_exponent(x: Value) -> Value:
    """Of a float32 that is not negative."""
    return bitcast(x, I32) >> FRACTION_BITS


def from_power_of_two(scale: Value) -> Value:
    """The cast from E8M0 to float32. Both of its ends need the first bit of the fraction."""
    byte = cast(bitcast(scale, U8), I32)
    ends = equal(byte, 0) | equal(byte, 255)
    return bitcast(where(ends, (byte << FRACTION_BITS) | 1 << 22, byte << FRACTION_BITS), F32)


E4M3 = Float("float8_e4m3fn", 4, 3, Specials.TOP_CODE)
E5M2 = Float("float8_e5m2", 5, 2, Specials.TOP_EXPONENT)
E2M3 = Float("float6_e2m3fn", 2, 3, Specials.NONE)
E3M2 = Float("float6_e3m2fn", 3, 2, Specials.NONE)
E2M1 = Float("float4_e2m1fn", 2, 1, Specials.NONE)
FLOAT8 = (
    E4M3,
    E5M2,
    Float("float8_e4m3fnuz", 4, 3, Specials.MINUS_ZERO),
    Float("float8_e5m2fnuz", 5, 2, Specials.MINUS_ZERO),
)
MXFP8, MXFP8_E5M2, MXFP6_E2M3, MXFP6_E3M2, MXFP4 = MX = tuple(
    replace(element, name=name, block_size=32, scale_type=E8M0)
    for name, element in (
        ("mxfp8", E4M3),
        ("mxfp8_e5m2", E5M2),
        ("mxfp6_e2m3", E2M3),
        ("mxfp6_e3m2", E3M2),
        ("mxfp4", E2M1),
    )
)
NVFP4 = replace(E2M1, name="nvfp4", block_size=16, scale_type=E4M3.element, has_tensor_scale=True)
ELEMENTS = {own.element: own for own in (*FLOAT8, E2M3, E3M2, E2M1)}


def spelled_out(value: Value) -> Value:
    """A cast to or from one of these types, in steps that every processor has."""
    (source,) = value.args
    if value.type != F32:
        return ELEMENTS[value.type.name].to_bits(source)
    if source.type.name == E8M0:
        return from_power_of_two(source)
    codes = ELEMENTS[source.type.name]
    return codes.nearest(*source.args) if source.op is value.op else codes.from_bits(source)
