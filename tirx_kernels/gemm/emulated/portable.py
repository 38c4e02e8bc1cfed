"""C = Σ Aᵢ Bⱼᵀ over the parts of two split operands, in Triton, for every architecture.

Tensor cores truncate as they accumulate, an error that always points one way and so grows with K.
Each step therefore starts from zero, takes the smallest products first, and is added to the total
by an ordinary fp32 addition, which rounds.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.emulated.methods import PADDING
from tirx_kernels.gemm.tile_order import locate
from tirx_kernels.gemm.tilings import Tiling

# With few tiles, an fp32 GEMM splits K, which also shortens its sums and their error. To be as
# accurate, a small tile starts each step from what the last addition rounded away (Kahan's sum).
COMPENSATED_TILE = 64


@triton.jit(do_not_specialize=["M"])
@no_type_check
def gemm_emulated_portable(
    a, b, c, M, N, K, c_row_stride, c_col_stride, PARTS: tl.constexpr, PADDING: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
    COMPENSATE: tl.constexpr,
):  # fmt: skip
    """`a` is [PARTS, M, K] and `b` [PARTS, N, K], both padded, so no load needs a mask."""
    row, col = locate(tl.program_id(0), (M - 1) // BLOCK_M + 1, (N - 1) // BLOCK_N + 1, BAND)
    rows = row.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = col.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    a += rows[:, None] * K + tl.arange(0, BLOCK_K)[None, :]
    b += cols[None, :] * K + tl.arange(0, BLOCK_K)[:, None]
    a_part = tl.cdiv(tl.cast(M, tl.int64), PADDING) * PADDING * K
    b_part = tl.cdiv(tl.cast(N, tl.int64), PADDING) * PADDING * K

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    carry = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(K // BLOCK_K):
        a0, a1, b0, b1 = tl.load(a), tl.load(a + a_part), tl.load(b), tl.load(b + b_part)
        partial = carry
        if PARTS == 3:
            a2, b2 = tl.load(a + 2 * a_part), tl.load(b + 2 * b_part)
            partial = tl.dot(a0, b2, partial)
            partial = tl.dot(a1, b1, partial)
            partial = tl.dot(a2, b0, partial)
        partial = tl.dot(a0, b1, partial, input_precision="tf32")
        partial = tl.dot(a1, b0, partial, input_precision="tf32")
        partial = tl.dot(a0, b0, partial, input_precision="tf32")
        total = acc + partial
        if COMPENSATE:
            carry = partial - (total - acc)
        acc = total
        a += BLOCK_K
        b += BLOCK_K

    c += rows[:, None] * c_row_stride + cols[None, :] * c_col_stride
    tl.store(c, acc, (rows < M)[:, None] & (cols < N)[None, :])


def prepare(c: Tensor, depth: int, parts: int, tile: Tiling) -> launch.Launcher:
    return launch.triton_launcher(
        gemm_emulated_portable, (tile.tiles(*c.shape),), *c.shape, depth, *c.stride(), parts,
        PADDING, tile.m, tile.n, tile.k, tile.band, tile.m <= COMPENSATED_TILE,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
