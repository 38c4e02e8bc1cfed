"""Tensors of any rank and strides as rows, for the quantisers' kernels and the norms'.

A kernel gets one `shape`, and each operand as a tuple `(pointer, *strides)` or as None. It names
elements by row number and column, and `load` and `store` do the rest. A weight is an operand whose
rows all lie at the same address.

Triton compiles anew for each integer in a tuple that is 1 or a multiple of 16, and moves 16 bytes
at a time only where it knows of such multiples. So the integers travel in a code, which `// 2`
undoes. Widths and row strides are doubled: multiples of 8 elements, one vector of bf16, then show.
Counts of rows are doubled and made odd: nothing shows, and a new count costs no compile.
"""

import math
from collections.abc import Sequence
from typing import Any, no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant.tilings import Tiling


@triton.jit
@no_type_check
def sizes(shape):
    """The number of rows, and their width."""
    return shape[0] // 2, shape[len(shape) - 1] // 2


@triton.jit
@no_type_check
def ending_at(shape, n_rows):
    """`shape` without the rows from `n_rows` on, which loads and stores then leave alone."""
    return (2 * n_rows,) + shape[1:]  # noqa: RUF005  Triton cannot unpack into a tuple


@triton.jit
@no_type_check
def tile(index, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The rows [ROWS, 1] of tile `index`, and the first columns [1, BLOCK]."""
    rows = tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.arange(0, BLOCK)[None, :]


@triton.jit
@no_type_check
def inside(shape, rows, cols):
    n_rows, width = sizes(shape)
    return (rows < n_rows) & (cols < width)


@triton.jit
@no_type_check
def addresses(operand, shape, rows, cols):
    start = 0
    for axis in tl.static_range(len(shape) - 2, 0, -1):  # no trip where rows are evenly spaced
        size = shape[axis] // 2
        start += rows % size * (operand[1 + axis] // 2)
        rows //= size
    start += rows * (operand[1] // 2)
    return operand[0] + start + cols.to(tl.int64) * operand[len(shape)]


@triton.jit
@no_type_check
def load(operand, shape, rows, cols, OTHER: tl.constexpr = 0.0, skip=0, EVICT: tl.constexpr = None):
    """A tile in fp32, with OTHER beyond the edges. Rows begin after `skip` columns."""
    pointers = addresses(operand, shape, rows, skip + cols)
    wanted = inside(shape, rows, cols)
    return tl.load(pointers, wanted, other=OTHER, eviction_policy=EVICT).to(tl.float32)


@triton.jit
@no_type_check
def store(operand, shape, rows, cols, values, EVICT: tl.constexpr = None, skip=0):
    pointers = addresses(operand, shape, rows, skip + cols)
    values = values.to(pointers.dtype.element_ty)
    tl.store(pointers, values, inside(shape, rows, cols), eviction_policy=EVICT)


def count_rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As `expand`, which however gives a new axis of size 1 a stride other than 0."""
    strides = (0,) * (len(shape) - x.dim()) + x.expand(shape[-x.dim() :]).stride()
    return x.as_strided(shape, strides)


def _leading_axes(tensors: Sequence[Tensor]) -> list[tuple[int, list[int]]]:
    """(size, each tensor's stride), with neighbouring axes merged where every tensor allows."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(tensors[0].shape[:-1]):
        if size != 1:
            strides = [x.stride(axis) for x in tensors]
            if axes and axes[-1][1] == [stride * size for stride in strides]:
                size *= axes.pop()[0]
            axes.append((size, strides))
    # A lone row takes the stride that it had as one of many, and so runs the same binary.
    return axes or [(1, [x.stride(-2) if x.dim() > 1 else 0 for x in tensors])]


def launcher(
    kernel: Any,
    grid: tuple[int, ...],
    operands: Sequence[Tensor | None],
    *scalars: object,
    tiling: Tiling,
    width: int | None = None,
) -> launch.Launcher:
    """Launch `kernel(*operands, *buffers, shape, *scalars, ROWS, BLOCK)`.

    The operands broadcast to the shape of the first. Further tensors, such as scratch buffers,
    may follow them in a call, and reach the kernel as plain pointers. `width` takes the place of
    the operands' own in `shape`, for those that pack several values in an element.
    """
    first, *_ = given = [x for x in operands if x is not None]
    if not first.numel():
        return lambda *tensors: None
    views = [_broadcast(x, first.shape) for x in given]
    axes, width = _leading_axes(views), width or first.shape[-1]
    counts = count_rows(first), *(size for size, _ in axes[1:])
    shape = (*(2 * count + 1 for count in counts), 2 * width)
    coded = (
        (*(2 * strides[index] for _, strides in axes), x.stride(-1))
        for index, x in enumerate(views)
    )
    layouts = [None if x is None else next(coded) for x in operands]
    limit = {"maxnreg": tiling.registers} if tiling.registers else {}
    run = launch.triton_launcher(
        kernel, grid, shape, *scalars, tiling.rows, tiling.block, num_warps=tiling.warps, **limit
    )

    def with_strides(*tensors: Tensor | None) -> None:
        described = [
            None if steps is None else (x, *steps)
            for x, steps in zip(tensors, layouts, strict=False)
        ]
        run(*described, *tensors[len(layouts) :])

    return with_strides
