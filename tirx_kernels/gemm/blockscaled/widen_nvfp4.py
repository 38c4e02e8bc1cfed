"""Decode both nvfp4 operands into bf16 in one launch.

An operand takes only some ten microseconds, so the start and end of a second launch would count.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.gemm.blockscaled.operands import Problem
from tirx_kernels.quant import formats

WORDS = 512  # of one program. Each is eight codes, and becomes one 16-byte store.


@triton.jit
@no_type_check
def _widen_piece(
    codes, scales, values, row, piece, K, row_stride, strides,
    NATIVE: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """`strides` is a `ScaleStrides`."""
    # A lane loads the very words that it stores, so nothing passes through shared memory.
    words = tl.max_contiguous(piece * WORDS + tl.arange(0, WORDS), 1)
    inside, row, blocks = words < K // 8, row.to(tl.int64), words // 2
    scales += row // 128 * strides[0] + row % 128 // 32 * strides[1] + row % 32 * strides[2]
    stored = tl.load(scales + blocks // 4 * strides[3] + blocks % 4 * strides[4], inside)
    scale = formats.decode_e4m3(stored, NATIVE).to(tl.float32)
    codes = (codes + row * row_stride).to(tl.pointer_type(tl.uint32))
    packed = tl.load(codes + words, inside)
    i = tl.arange(0, 8)[None, :]
    nibbles = (packed[:, None] >> 4 * i).to(tl.uint8)
    wide = formats.decode_e2m1(nibbles).to(tl.float32) * scale[:, None]
    tl.store(values + row * K + words[:, None] * 8 + i, wide.to(tl.bfloat16), inside[:, None])


@triton.jit(do_not_specialize=["M"])
@no_type_check
def widen_both(
    a, b, a_scales, b_scales, x, y, M, K, lda, ldb, a_strides, b_strides,
    NATIVE: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """B's rows follow A's."""
    pieces = tl.cdiv(K, 8 * WORDS)
    row, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    if row < M:
        _widen_piece(a, a_scales, x, row, piece, K, lda, a_strides, NATIVE, WORDS)
    else:
        _widen_piece(b, b_scales, y, row - M, piece, K, ldb, b_strides, NATIVE, WORDS)


def prepare(a: Tensor, b: Tensor, problem: Problem) -> launch.Launcher:
    """The launcher takes the kernel's tensors, from `a` to `y`."""
    grid = ((problem.m + problem.n) * triton.cdiv(problem.k, 8 * WORDS),)
    return launch.triton_launcher(
        widen_both, grid, problem.m, problem.k,
        a.stride(0), b.stride(0), tuple(problem.a_scales), tuple(problem.b_scales),
        formats.has_e4m3(launch.target(a)), WORDS,
    )  # fmt: skip
