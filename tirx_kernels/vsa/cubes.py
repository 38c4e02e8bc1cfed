"""Between a video's tokens in (t, h, w) order and its cubes of 4 × 4 × 4, one to a block.

Neighbours in a video attend to much the same places, so a cube makes a better block than 64 tokens
of one line. A cube at an edge has its tokens first, then zeros. Both passes are bound by memory, so
each does on its way what else needs the same bytes: the means, and the final sum.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.addressing import load_rows, seek, store_rows, strides
from tirx_kernels.attention.tilings import padded_width
from tirx_kernels.vsa import tilings

SIDE, CUBE = tl.constexpr(tilings.SIDE), tl.constexpr(tilings.CUBE)
DYNAMIC = ("frames", "lines", "columns", "H")


@triton.jit
@no_type_check
def _find_cube(frames, lines, columns, H):
    """This program's cube and head, the token in each of the block's rows, and how many exist."""
    cube, head = tl.program_id(0) // H, tl.program_id(0) % H
    down, across = tl.cdiv(lines, SIDE), tl.cdiv(columns, SIDE)
    t, h, w = cube // across // down * SIDE, cube // across % down * SIDE, cube % across * SIDE
    high, wide = tl.minimum(lines - h, SIDE), tl.minimum(columns - w, SIDE)
    rows = tl.arange(0, CUBE)
    tokens = ((t + rows // wide // high) * lines + h + rows // wide % high) * columns + w
    return cube, head, tokens + rows % wide, tl.minimum(frames - t, SIDE) * high * wide


@triton.jit
@no_type_check
def _rows(x, strides, tokens, head, cols):
    return seek(x, strides, 0, tokens, head)[:, None] + cols.to(tl.int64)[None, :] * strides[3]


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def vsa_to_cubes(
    q, k, v, cubes, means, block_lens, q_strides, k_strides, v_strides, cube_strides,
    frames, lines, columns, H, D: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Writes `cubes` [3, N · 64, H, D], fp32 `means` [3, N, H, D] and `block_lens` [N]."""
    cube, head, tokens, count = _find_cube(frames, lines, columns, H)
    rows, cols = tl.arange(0, CUBE), tl.arange(0, WIDTH)
    inside = (rows < count)[:, None] & (cols < D)[None, :]
    tiles = (
        tl.load(_rows(q, q_strides, tokens, head, cols), inside, other=0.0),
        tl.load(_rows(k, k_strides, tokens, head, cols), inside, other=0.0),
        tl.load(_rows(v, v_strides, tokens, head, cols), inside, other=0.0),
    )
    for n in tl.static_range(3):
        block = seek(cubes, cube_strides, n, 0, head)
        store_rows(block, cube_strides, cube * CUBE, rows < CUBE, tiles[n], D)
        mean = tl.div_rn(tl.sum(tiles[n].to(tl.float32), 0), count.to(tl.float32))
        place = n * tl.num_programs(0).to(tl.int64) + tl.program_id(0)
        tl.store(means + place * D + cols, mean, cols < D)
    tl.store(block_lens + cube, count, head == 0)


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def vsa_from_cubes(
    fine, coarse, gate, o, fine_strides, gate_strides, o_strides,
    frames, lines, columns, H, D: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """o = fine + gate · coarse, for `fine` [1, N · 64, H, D] and fp32 `coarse` [N, H, D]."""
    cube, head, tokens, count = _find_cube(frames, lines, columns, H)
    real, cols = tl.arange(0, CUBE) < count, tl.arange(0, WIDTH)
    inside = real[:, None] & (cols < D)[None, :]
    fine = seek(fine, fine_strides, 0, 0, head)
    tile = load_rows(fine, fine_strides, cube * CUBE, real, CUBE, D, WIDTH).to(tl.float32)
    extra = tl.load(coarse + tl.program_id(0).to(tl.int64) * D + cols, cols < D)[None, :]
    if gate is not None:
        extra *= tl.load(_rows(gate, gate_strides, tokens, head, cols), inside).to(tl.float32)
    tl.store(_rows(o, o_strides, tokens, head, cols), (tile + extra).to(o.dtype.element_ty), inside)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, o: Tensor, cubes: Tensor,
    grid: tuple[int, ...],
) -> tuple[launch.Launcher, launch.Launcher]:  # fmt: skip
    """The two kernels' launchers, for tensors [1, L, H, D]. Each takes its kernel's tensors."""
    _, length, heads, width = cubes.shape
    programs, sizes = (length // tilings.CUBE * heads,), (*grid, heads, width, padded_width(width))
    outward = map(strides, (cubes, o if gate is None else gate, o))
    return (
        # The means are summed across warps through shared memory, which more warps would saturate.
        launch.triton_launcher(
            vsa_to_cubes, programs, *map(strides, (q, k, v, cubes)), *sizes, num_warps=4
        ),
        launch.triton_launcher(vsa_from_cubes, programs, *outward, *sizes, num_warps=8),
    )
