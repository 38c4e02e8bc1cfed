"""Block-scaled products in Triton, for every architecture, any size and any strides.

Blackwell's tensor cores take codes and scales as they are, through `tl.dot_scaled`. For older
ones each tile is decoded to bf16, which holds a code times its scale exactly.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled.operands import Problem
from tirx_kernels.gemm.blockscaled.scales import load_scales
from tirx_kernels.gemm.blockscaled.tilings import Plan, has_block_scaled_mma, in_vectors
from tirx_kernels.gemm.tile_order import locate
from tirx_kernels.quant.formats import decode_e4m3, decode_ue8m0, has_e4m3, unpack_e2m1


@triton.jit
@no_type_check
def _load_codes(
    codes, rows, start, n_rows, K, row_stride, col_stride,
    PER_BYTE: tl.constexpr, BLOCK_K: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    """The bytes of `rows` that hold elements `start` to `start + BLOCK_K`."""
    columns = start // BLOCK_K * (BLOCK_K // PER_BYTE) + tl.arange(0, BLOCK_K // PER_BYTE)
    n_columns = K // PER_BYTE
    if VECTORS:  # changes nothing, but proves to the compiler that it may move 16 bytes at a time
        n_columns, row_stride = n_columns // 16 * 16, row_stride // 16 * 16
    offsets = rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * col_stride
    inside = (rows < n_rows)[:, None] & (columns < n_columns)[None, :]
    return tl.load(codes + offsets, inside, other=0)


@triton.jit
@no_type_check
def _decode(codes, scales, PER_BYTE: tl.constexpr, BLOCK: tl.constexpr, E4M3: tl.constexpr):
    values = unpack_e2m1(codes) if PER_BYTE == 2 else decode_e4m3(codes, E4M3)
    blocks = tl.reshape(values, (scales.shape[0], scales.shape[1], BLOCK))
    steps = decode_e4m3(scales, E4M3) if BLOCK == 16 else decode_ue8m0(scales)
    return tl.reshape((blocks * steps[:, :, None]).to(tl.bfloat16), values.shape)


@triton.jit(do_not_specialize=["M", "N", "K", "k_steps"], do_not_specialize_on_alignment=["alpha"])
@no_type_check
def blockscaled_portable(
    a, b, a_scales, b_scales, alpha, d, factor, M, N, K, k_steps,
    a_row_stride, a_col_stride, b_row_stride, b_col_stride, d_row_stride, d_col_stride,
    a_128, a_32, a_1, a_4, a_column, b_128, b_32, b_1, b_4, b_column,
    A_PER_BYTE: tl.constexpr, B_PER_BYTE: tl.constexpr, BLOCK: tl.constexpr,
    VECTORS: tl.constexpr, E4M3: tl.constexpr, SCALED_MMA: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """Program (tile, split) sums `k_steps` steps of K. Splits lie side by side in `d`."""
    tile, split = tl.program_id(0), tl.program_id(1)
    tile_cols = (N - 1) // BLOCK_N + 1
    tile_row, tile_col = locate(tile, (M - 1) // BLOCK_M + 1, tile_cols, BAND)
    rows = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tile_col * BLOCK_N + tl.arange(0, BLOCK_N)
    a_strides, b_strides = (a_128, a_32, a_1, a_4, a_column), (b_128, b_32, b_1, b_4, b_column)
    n_blocks = (K + BLOCK - 1) // BLOCK

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(k_steps):
        start = (split * k_steps + k).to(K.dtype) * BLOCK_K
        blocks = start // BLOCK + tl.arange(0, BLOCK_K // BLOCK)
        a_codes = _load_codes(
            a, rows, start, M, K, a_row_stride, a_col_stride, A_PER_BYTE, BLOCK_K, VECTORS
        )
        b_codes = _load_codes(
            b, cols, start, N, K, b_row_stride, b_col_stride, B_PER_BYTE, BLOCK_K, VECTORS
        )
        a_steps = load_scales(a_scales, rows, blocks, M, n_blocks, a_strides)
        b_steps = load_scales(b_scales, cols, blocks, N, n_blocks, b_strides)
        if SCALED_MMA:
            if BLOCK == 16:  # the scales' type is what tells nvfp4 from mxfp4
                a_steps = a_steps.to(tl.float8e4nv, bitcast=True)
                b_steps = b_steps.to(tl.float8e4nv, bitcast=True)
            acc = tl.dot_scaled(
                a_codes, a_steps, "e2m1" if A_PER_BYTE == 2 else "e4m3",
                b_codes.T, b_steps, "e2m1" if B_PER_BYTE == 2 else "e4m3", acc,
            )  # fmt: skip
        else:
            a_tile = _decode(a_codes, a_steps, A_PER_BYTE, BLOCK, E4M3)
            acc = tl.dot(a_tile, _decode(b_codes, b_steps, B_PER_BYTE, BLOCK, E4M3).T, acc)

    acc *= factor if alpha is None else factor * tl.load(alpha)
    d += split * tile_cols * BLOCK_N
    offsets = rows.to(tl.int64)[:, None] * d_row_stride + cols.to(tl.int64)[None, :] * d_col_stride
    tl.store(d + offsets, acc.to(d.dtype.element_ty), (rows < M)[:, None] & (cols < N)[None, :])


def prepare(a: Tensor, b: Tensor, d: Tensor, problem: Problem, plan: Plan) -> launch.Launcher:
    tile, arch = plan.tiling, launch.target(a)
    return launch.triton_launcher(
        blockscaled_portable, (tile.tiles(problem.m, problem.n), plan.splits),
        problem.alpha, problem.m, problem.n, problem.k, plan.k_steps,
        *a.stride(), *b.stride(), *d.stride(), *problem.a_scales, *problem.b_scales,
        problem.a.per_byte, problem.b.per_byte, problem.a.block,
        in_vectors(a) and in_vectors(b), has_e4m3(arch), has_block_scaled_mma(arch),
        tile.m, tile.n, tile.k, tile.band, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
