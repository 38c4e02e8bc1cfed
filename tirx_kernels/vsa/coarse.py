"""Dense attention among the cubes' means, which also keeps its scores for the selection.

The means of many cubes lie closer together than bf16 can tell, so the scores need nearly all of
fp32's digits. Three tf32 products give them, in a third of the time that fp32 instructions take.
"""

from typing import no_type_check

import torch
import triton
import triton.language as tl

from tirx_kernels import launch
from tirx_kernels.attention import online_softmax
from tirx_kernels.attention.online_softmax import INF
from tirx_kernels.attention.tilings import padded_width
from tirx_kernels.launch import ceil_div

ROWS, KEYS = 64, 64  # one wgmma's rows
DEPTH = tl.constexpr(32)  # features at a time: the operands are split in registers
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit(do_not_specialize=["N", "H"])
@no_type_check
def vsa_coarse(
    means, all_scores, o, N, H, scale, D: tl.constexpr, WIDTH: tl.constexpr, TYPE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """From `means` [3, N, H, D], writes `all_scores` [H, N, N] and `o` [N, H, D], all fp32."""
    head, cols = (tl.program_id(0) % H).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(0) // H * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    step = H.to(tl.int64) * D
    q = means + head * D
    k, v = q + N * step, q + 2 * N * step
    all_scores += (head * N + rows) * N

    acc, peak, total = online_softmax.start(BLOCK_M, WIDTH)
    for first in range(0, N, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        live = keys < N
        products = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for feature in range(0, D, DEPTH):
            part = feature + tl.arange(0, DEPTH)[None, :]
            q_tile = tl.load(q + rows * step + part, (rows < N) & (part < D), other=0.0)
            k_tile = tl.load(k + keys[:, None] * step + part, live[:, None] & (part < D), other=0.0)
            products = tl.dot(q_tile, k_tile.T, products, input_precision="tf32x3")
        scores = tl.where(live[None, :], online_softmax.logits(products, scale, None), -INF)
        tl.store(all_scores + keys[None, :], scores, (rows < N) & live[None, :])
        v_tile = tl.load(v + keys[:, None] * step + cols, live[:, None] & (cols < D), other=0.0)
        acc, peak, total = online_softmax.update(acc, peak, total, scores, v_tile.to(TYPE))

    o_tile, _lse = online_softmax.finish(acc, peak, total, None)
    tl.store(o + head * D + rows * step + cols, o_tile, (rows < N) & (cols < D))


def prepare(
    cubes: int, heads: int, width: int, dtype: torch.dtype, scale: float
) -> launch.Launcher:
    """The launcher takes (means, all_scores, o)."""
    return launch.triton_launcher(
        vsa_coarse, (ceil_div(cubes, ROWS) * heads,), cubes, heads, scale,
        width, padded_width(width), TYPES[dtype], ROWS, KEYS, enable_fp_fusion=False,
    )  # fmt: skip
