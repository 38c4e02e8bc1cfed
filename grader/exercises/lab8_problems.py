"""The inputs and sizes on which lab 8's kernels are tried."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from grader.declarations import Problem
from grader.exercises import lab8_maths as maths
from grader.exercises import lab8_mistakes as mistakes
from grader.exercises.lab5_maths import rounding_error
from grader.exercises.lab5_problems import sizes
from grader.exercises.lab8_maths import BLOCK
from grader.exercises.problems import BF16, FP32, MATMUL_BF16
from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING
from tirx_kernels.bench_suite.spec import Draw

RUBBISH = 2**20  # in the slots of a list that do not count
ANY_PRODUCT = ("bfloat16", "float16", "tf32", "float32")


def _picks(
    draw: Draw, B: int, H: int, D: int, S: int, topk: int, skipped: int = 0
) -> tuple[Tensor, ...]:
    """With `skipped`, a third of the indices name no row, as do all of the last sequence's."""
    indices = 1 + draw((B, topk), FP32).view(torch.int32) % (S - 1)  # nobody picks row 0
    if skipped:
        outside = indices.new_tensor([-1, S, -7, 2**31 - 1])[indices % 4]
        indices = indices.where(draw((B, topk), FP32) > -0.43, outside)
        indices[0, :BLOCK], indices[-1] = -1, -1
    picked = torch.isin(torch.arange(S), indices)
    return draw((B, H, D), BF16), draw((S, D), BF16).where(picked[:, None], math.nan), indices


def _counts(H: int, L: int, topk: int, ragged: int) -> Tensor:
    counts = torch.arange(H * L // BLOCK, dtype=torch.int32).view(H, -1) % (topk + 1)
    return topk - counts * ragged


def _blocks(draw: Draw, H: int, L: int, D: int, topk: int, ragged: int = 0) -> tuple[Tensor, ...]:
    lists = draw((H, L // BLOCK, L // BLOCK), FP32).argsort()[..., :topk].int()
    counts = _counts(H, L, topk, ragged)
    lists = lists.where(torch.arange(topk) < counts[..., None], RUBBISH).contiguous()
    return *(draw((H, L, D), BF16) for _ in "qkv"), lists, counts


def _gates(draw: Draw, shape: tuple[int, ...], g: int) -> Tensor:
    """`g` throughout, or else decays that let a token last for some tens of others."""
    return torch.full(shape, float(g)) if g else -(draw(shape, FP32) - 4.5).exp()


def _tokens(
    draw: Draw, H: int, T: int, D: int, g: int = 0, alike: int = 0, channels: bool = False
) -> tuple[Tensor, ...]:
    """The keys share a direction, `alike` times as long as their own parts."""
    common = alike * draw((H, 1, D), FP32)
    q, k = (normalize(draw((H, T, D), FP32) + common, dim=2).to(BF16) for _ in "qk")
    gates = _gates(draw, (H, T, D) if channels else (H, T), g)
    return q, k, draw((H, T, D), BF16), gates, (1 + draw((H, T), FP32)).sigmoid()


def _keys(draw: Draw, **size: int) -> tuple[Tensor, ...]:
    _, k, _, g, beta = _tokens(draw, channels=False, **size)
    return k, g, beta


GATHERED = Problem(
    inputs=_picks,
    reference=maths.gathered,
    dtype=BF16,
    sizes=sizes(
        "B H D S topk skipped", (2, 64, 128, 4096, 256), (3, 21, 64, 300, 203, 1), (1, 1, 64, 2, 1),
        (2, 16, 128, 50, 70, 1),
    ),
    flops=lambda B, H, D, S, topk, skipped=0: 0 if skipped else 4 * B * H * topk * D,
    operands=MATMUL_BF16.operands,
    explain=mistakes.gathered,
    operand_error=partial(maths.gathered, product=rounding_error),
)  # fmt: skip

BLOCK_SPARSE = Problem(
    inputs=_blocks,
    reference=maths.block_sparse,
    dtype=BF16,
    sizes=sizes("H L D topk ragged", (2, 384, 128, 2), (3, 256, 64, 3, 1), (1, 64, 64, 1)),
    flops=lambda H, L, D, topk, ragged=0: 4 * int(_counts(H, L, topk, ragged).sum()) * BLOCK**2 * D,
    operands=MATMUL_BF16.operands,
    explain=mistakes.block_sparse,
    operand_error=partial(maths.block_sparse, product=rounding_error),
)

RECURRENT = Problem(
    inputs=partial(_tokens, channels=True),
    reference=maths.delta_rule,
    dtype=BF16,
    sizes=sizes("H T D g alike", (1, 16, 128), (2, 37, 64, 0, 1), (1, 1, 64), (1, 20, 64, -5)),
    flops=lambda H, T, D, **_: 4 * H * T * D * D,
    explain=mistakes.delta_rule,
)

DECAYS = Problem(
    inputs=lambda draw, N, g=0: (_gates(draw, (N, BLOCK), g),),
    reference=maths.decays,
    dtype=FP32,
    sizes=sizes("N g", (2,), (1, -5), (3, -1), (1, -30)),
    noise=lambda g: 4 * FP32_ROUNDING * (1 - float(g.sum(1).min())),  # of the running sums
    operands=ANY_PRODUCT,
    explain=mistakes.decays,
)

CHUNKS = sizes(
    "H T D g alike", (1, 256, 128), (2, 192, 64, 0, 1), (1, 64, 64, 0, 10), (1, 128, 64, -5)
)

INVERSES = Problem(
    inputs=_keys,
    reference=maths.inverses,
    dtype=BF16,
    sizes=CHUNKS,
    flops=lambda H, T, D, **_: H * T * BLOCK * D,
    noise=lambda *_: 2.0**-11,  # entries of about 1 go through tensor cores
    operands=ANY_PRODUCT,
    explain=mistakes.inverses,
)

CHUNKED = Problem(
    inputs=_tokens,
    reference=maths.delta_rule,
    dtype=BF16,
    sizes=CHUNKS,
    flops=lambda H, T, D, **_: 6 * H * (T - BLOCK) * D * D,
    operands=ANY_PRODUCT,
    explain=mistakes.delta_rule,
    operand_error=maths.chunked_error,
)
