"""`T.ptx_mma`: a warp multiplies matrices whose elements lie spread over its lanes' registers."""

from collections.abc import Callable

import numpy as np

from tirx_kernels.sim.errors import DivergentBarrier, Uninitialised
from tirx_kernels.sim.evaluator.expressions import expression
from tirx_kernels.sim.evaluator.state import WARP, Lanes, Node, Scope, Statement, unknown
from tirx_kernels.sim.numerics import Array

# PTX's layouts for m16n8k16: the row and column of each [register, lane].
_GROUP, _MEMBER = np.divmod(np.arange(WARP), 4)
_I = np.arange(8)[:, None]
A_PLACES = _GROUP + _I // 2 % 2 * 8, 2 * _MEMBER + _I % 2 + _I // 4 * 8
B_PLACES = 2 * _MEMBER + _I[:4] % 2 + _I[:4] // 2 * 8, _GROUP + 0 * _I[:4]
C_PLACES = A_PLACES[0][:4], A_PLACES[1][:4]


def _matrices(registers: Array, places: tuple[Array, Array]) -> Array:
    """[register, thread] to [warp, row, column]."""
    by_warp = registers.reshape(len(registers), -1, WARP).swapaxes(0, 1)
    matrices = np.empty((len(by_warp), *(axis.max() + 1 for axis in places)), registers.dtype)
    matrices[:, places[0], places[1]] = by_warp
    return matrices


def mma(call: Node, scope: Scope) -> Statement:
    args = list(call.args)
    form = [str(arg.value) for arg in args[:6]]
    if form[:3] != ["m16n8k16", "row", "col"] or not {*form[3:5]} <= {"bf16", "fp16"}:
        raise unknown(f"mma of the form {'.'.join(form)}")
    operands = [(args[i], scope.slot(args[i]), expression(args[i + 1], scope)) for i in (6, 8, 10)]
    layouts = A_PLACES, B_PLACES, C_PLACES

    def run(lanes: Lanes) -> None:
        warps = lanes.mask.reshape(-1, WARP)
        if (warps.any(1) != warps.all(1)).any():
            raise DivergentBarrier(f"only part of a warp reaches an mma ({lanes.block.where})")
        threads, matrices = np.flatnonzero(lanes.mask), []
        for (name, slot, offset), places in zip(operands, layouts, strict=True):
            allocation, first = lanes.env[slot], int(lanes.uniform(offset(lanes), "a register"))
            held = slice(first, first + len(places[0])), threads
            if allocation.unset is not None and allocation.unset[held].any():
                raise Uninitialised(
                    f"an mma reads {name}, which nothing has written ({lanes.block.where})"
                )
            matrices.append(_matrices(allocation.flat[held], places))
        a, b, acc = matrices
        total = lanes.block.record.multiply(a, b, acc, tf32=False)[:, C_PLACES[0], C_PLACES[1]]
        allocation.flat[held] = total.swapaxes(0, 1).reshape(-1, len(threads))  # the last was C

    return run


OPERATIONS: dict[str, Callable[[Node, Scope], Statement]] = {"ptx_mma": mma}
