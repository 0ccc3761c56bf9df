"""Weights and importances for the block formats. They are the same on every machine and release."""

import hashlib
import json
from pathlib import Path

import numpy as np

import samebits as sb
from samebits.formats import BLOCKS

TYPES = [format.name for format in BLOCKS]
WIDTH = 512
RECORDING = Path(__file__).parents[1] / "recordings/llama.cpp-b9222.json"


class Draws:
    """From the raw bits of a generator, by exact steps, as NumPy's distributions may change."""

    def __init__(self, seed):
        self.generator = np.random.PCG64(seed)

    def whole(self, low, high, *shape):
        bits = self.generator.random_raw(int(np.prod(shape))).reshape(shape) >> np.uint64(1)
        return bits.astype(np.int64) % (high - low + 1) + low

    def bell(self, *shape):
        return np.float32(self.whole(-(2**22), 2**22, 4, *shape).sum(0) / 2**22)

    def powers(self, low, high, *shape):
        return np.ldexp(1.0, self.whole(low, high, *shape))


def weights(seed=0, rows=24):
    """Matrices of finite float32, by what is special about them."""
    draws, shape = Draws(seed), (rows, WIDTH)

    def in_runs(draw, *limits, length=16):
        return draw(*limits, rows, WIDTH // length).repeat(length, 1)

    def bell():
        return draws.bell(*shape)

    def sparse(values):
        return np.where(draws.whole(0, 15, *shape) == 0, values, np.copysign(0, bell()))

    size, bits = draws.powers(-20, 8, rows, 1), np.uint32(draws.whole(0, 2**32 - 1, *shape))
    ties = draws.whole(-64, 62, *shape) / 2
    ties[:, ::16], ties[:, 1::16] = -32, 31
    ties[::2] = draws.whole(-254, 254, *ties[::2].shape) / 2
    ties[::2, ::32] = 127
    nearly = 1 + draws.whole(0, 3, *shape) * in_runs(draws.powers, -23, -10, length=32)
    kinds = {
        "usual": bell() / 64,
        "heavy tails": bell() * bell() * bell() / 64,
        "bfloat16": ((bell() / 64).view(np.uint32) >> 16 << 16).view(np.float32),
        "every size": bell() * draws.powers(-150, 125, rows, 1),
        "float16's limits": bell() * draws.powers(-26, 28, rows, 1),
        "uneven groups": bell() * in_runs(draws.powers, -30, 0),
        "one sign": (abs(bell()) + draws.whole(0, 9, rows, 1)) * draws.bell(rows, 1),
        "ties": ties * size / draws.powers(0, 3, *shape),
        "beside ties": np.float32(ties * size) * (1 + draws.whole(-2, 2, *shape) / 2**23),
        "few values": draws.whole(-1, 1, *shape) * draws.bell(rows, 1) * size,
        "constant": in_runs(draws.whole, -3, 3, length=32) * draws.bell(rows, 1) * size,
        "nearly constant": nearly * in_runs(draws.bell, length=32) * size,
        "sparse": sparse(bell()) * size,
        "zeros": np.copysign(0, bell() + draws.whole(-4, 4, rows, 1)),
        "any bits": np.where(bits >> 23 & 255 == 255, 0, bits).view(np.float32),
    }
    return {name: np.float32(values) for name, values in kinds.items()}


def importances(seed=0):
    draws = Draws(seed + 1000)
    usual = draws.bell(WIDTH) ** 2
    kinds = {
        "usual": usual,
        "some zeros": usual * draws.whole(0, 1, WIDTH),
        "mostly zeros": usual * (draws.whole(0, 15, WIDTH) == 0),
        "zeros": 0 * usual,
        "uneven": usual * draws.powers(-40, 20, WIDTH),
        "some negative": draws.bell(WIDTH) + 1,
    }
    return {"none": None} | {name: np.float32(values) for name, values in kinds.items()}


def all_weights(seed=0, rows=24):
    return np.concatenate(list(weights(seed, rows).values()))


def any_bytes(name, rows=64):
    """Blocks that no quantizer would write, with every kind of float16 for a scale."""
    (format,) = (format for format in BLOCKS if format.name == name)
    return np.uint8(Draws(2).whole(0, 255, rows, WIDTH // format.block_size * format.nbytes))


def digest(data):
    """Of bytes, or of an array whose NaNs all count as one."""
    if isinstance(data, np.ndarray):
        data = np.where(data != data, np.float32("nan"), data) if data.dtype.kind == "f" else data
    return hashlib.sha256(bytes(data)).hexdigest()[:16]


def recorded(key):
    return json.loads(RECORDING.read_text())[key]


def some_calls(names=TYPES):
    """(function, *arguments) for each kernel of these formats."""
    x, importance = all_weights(rows=2), importances()["some zeros"]
    for name in names:
        yield sb.quantize, x, sb.Dynamic(name), "llama.cpp"
        yield sb.quantize, x, sb.Dynamic(name, importance=importance), "llama.cpp"
        yield sb.dequantize, sb.Quantized(any_bytes(name, 5), sb.Dynamic(name)), "llama.cpp"
