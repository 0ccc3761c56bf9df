"""Moves one row of an array with gaps to or from a dense buffer, so kernels see only dense rows."""

import numpy as np

from samebits.compiler.ir import Function, Reg, Variable
from samebits.compiler.lowering import llvm_type, shuffle
from samebits.compiler.map.tiling import LANES
from samebits.compiler.problem import Walk


def walk_record(walk: Walk) -> list[int]:
    """The number of axes, at least two, then each one's length and stride."""
    axes = (*walk, (1, 0)) if len(walk) == 1 else walk
    return [len(axes), *(number for axis in axes for number in axis)]


def mover(itemsize: int, gathers: bool) -> Function:
    """(walk record, array, first element, count, buffer) -> where the dense row is."""
    name = f"{'gather' if gathers else 'scatter'}{itemsize}"
    code = Function(name, "ptr", "ptr", "ptr", "i64", "i64", "ptr", prefix="internal")
    walk, array, first, count, buffer = code.args
    length, stride, lines, line_stride = (walk.word(index) for index in range(1, 5))
    item = f"i{8 * itemsize}"
    done = Variable(code.literal(0))

    # Coordinates cost divisions, so they are worked out once for each plane of two axes.
    with code.loop() as leave_if:
        leave_if(done.get() >= count)
        position = first + done.get()
        column, overall_line = Variable(position % length), position // length
        plane = _plane(walk, array, overall_line // lines)
        line = Variable(overall_line % lines)
        with code.loop() as next_plane_if:
            next_plane_if((line.get() >= lines) | (done.get() >= count))
            sparse = plane.at(line.get() * line_stride + column.get() * stride)
            dense = buffer.at(done.get(), item)
            taken = (length - column.get()).at_most(count - done.get())
            if gathers:
                with code.when(stride.equals(itemsize) & taken.equals(count)):
                    code.finish(sparse)
            for adjacent in code.branches(stride.equals(itemsize) & (taken >= 8)):
                if adjacent:
                    ends = (dense, sparse) if gathers else (sparse, dense)
                    code.call("void", "llvm.memcpy.p0.p0.i64", *ends, taken * itemsize, "i1 0")
                    continue
                start = _every_other(dense, sparse, taken, stride, itemsize) if gathers else 0
                with code.range(start, taken) as index:
                    near, far = dense.at(index, item), sparse.at(index * stride)
                    (near if gathers else far).store((far if gathers else near).load(item))
            done.set(done.get() + taken)
            line.set(line.get() + 1)
            column.set(code.literal(0))
    code.finish(buffer)
    return code


def _every_other(dense: Reg, sparse: Reg, count: Reg, stride: Reg, itemsize: int) -> Reg:
    """With a step of two, gathers whole vectors short of the last item. Gives how many items."""
    type = np.dtype(f"u{itemsize}")
    done = stride.equals(2 * itemsize).choose(count - 1 & -LANES, 0)
    with dense.code.range(0, done, LANES) as index:
        both = sparse.at(index * (2 * itemsize)).load(llvm_type(type, 2 * LANES))
        dense.at(index * itemsize).store(shuffle(both, type, range(0, 2 * LANES, 2)))
    return done


def _plane(walk: Reg, array: Reg, number: Reg) -> Reg:
    address, rest = Variable(array), Variable(number)
    with walk.code.range(2, walk.word(0)) as axis:
        length, stride = walk.word(axis * 2 + 1), walk.word(axis * 2 + 2)
        address.set(address.get().at(rest.get() % length * stride))
        rest.set(rest.get() // length)
    return address.get()
