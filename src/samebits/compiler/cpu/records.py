"""The tables of 64-bit words through which Python describes work to generated code."""

from samebits.compiler.ir import Reg
from samebits.compiler.map.position import GEOMETRY

STAGE_HEAD = ("kernel", "tiles", "least_tiles", "backwards")  # in every nest
# Followed by a buffer's number and a walk record's address, for each input and output; then by
# the bit that stands for each check.
STAGE = (*STAGE_HEAD, *GEOMETRY)

# Followed by each stage record's address, then each scratch buffer's offset.
PROGRAM = ("stages", "arrays", "numbers", "scratch_buffers", "scratch_bytes", "is_long")

MAX_BUFFERS = 256
OUT_OF_MEMORY = -1


def stage_field(record: Reg, name: str, type: str = "i64") -> Reg:
    return record.word(STAGE.index(name), type)


def program_field(record: Reg, name: str) -> Reg:
    return record.word(PROGRAM.index(name))
