"""The inputs and sizes on which lab 5's kernels are tried."""

import dataclasses
import math
from functools import partial

import torch
from torch import Tensor

from grader.declarations import Problem, Size
from grader.exercises import lab5_maths as maths
from grader.exercises import lab5_mistakes as mistakes
from grader.exercises.problems import BF16, FP32, MATMUL_BF16
from tirx_kernels.bench_suite.accuracy import dot_noise
from tirx_kernels.bench_suite.spec import Draw

TIMED = {"B": 4, "Lq": 4096, "Lk": 4096, "H": 16, "D": 128}
PADDED_WIDTH = 64


def sizes(names: str, *rows: tuple[int, ...]) -> list[Size]:
    return [dict(zip(names.split(), row, strict=False)) for row in rows]


def _parts(draw: Draw, S: int, T: int, D: int, lse: int = 0) -> tuple[Tensor, Tensor]:
    o, logs = draw((S, T, D), FP32), 2 * draw((S, T), FP32) + lse
    empty = (logs < lse - 2) & (logs < logs.amax(0))
    return o.masked_fill(empty[..., None], 0), logs.masked_fill(empty, -math.inf)


def _qkv(
    draw: Draw, B: int, Lq: int, Lk: int, H: int, D: int, Hkv: int = 0, score: int = 0
) -> tuple[Tensor, ...]:
    """The scores lie around `score`."""
    q, k, v = (draw((B, *rows, D), BF16) for rows in [(Lq, H), (Lk, Hkv or H), (Lk, Hkv or H)])
    offset = math.sqrt(abs(score) / math.sqrt(D))
    return q.add_(offset), k.add_(math.copysign(offset, score)), v


def _starts(L: int) -> list[int]:
    """No padding, a little, more than a tile, and nothing else."""
    return [0, min(5, L), 2 * L // 3, L]


def _padded(draw: Draw, L: int, score: int = 0) -> tuple[Tensor, ...]:
    starts = torch.tensor(_starts(L), dtype=torch.int32)
    one_head = _qkv(draw, len(starts), L, L, 1, PADDED_WIDTH, score=score)
    return *(x.squeeze(2) for x in one_head), starts


def _lengths(B: int, L: int) -> list[int]:
    return [max(1, L // 7**b) for b in range(B)]


def _paged(draw: Draw, B: int, L: int, H: int, Hkv: int, D: int, page: int) -> tuple[Tensor, ...]:
    """Pages lie in any order. Unused rows hold NaN, and unused entries of the table -1."""
    lengths = _lengths(B, L)
    counts = [-(-length // page) for length in lengths]
    dealt = (1 + draw((sum(counts),), FP32).argsort()).split(counts)  # page 0 is nobody's
    table = torch.full((B, counts[0] + 1), -1, dtype=torch.int32)
    caches = [torch.full((1 + sum(counts), page, Hkv, D), math.nan, dtype=BF16) for _ in "kv"]
    for b, (pages, length) in enumerate(zip(dealt, lengths, strict=True)):
        table[b, : len(pages)], keys = pages, torch.arange(length)
        for cache in caches:
            cache[pages[keys // page], keys % page] = draw((length, Hkv, D), BF16)
    return draw((B, H, D), BF16), *caches, table, torch.tensor(lengths, dtype=torch.int32)


def _after_forward(draw: Draw, **size: int) -> tuple[Tensor, ...]:
    q, k, v = _qkv(draw, **size)
    o = maths.attention(q.double(), k.double(), v.double()).to(BF16)
    lse = maths.scores(q.double().transpose(1, 2), k.double().transpose(1, 2)).logsumexp(-1)
    return draw(q.shape, BF16), q, k, v, o, lse.float().contiguous()


def _dq_noise(do: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> float:
    """Where one key has all the weight, dP − Δ is nothing but the error of those two sums."""
    return dot_noise(do, v, q.shape[-1]) * float(k.abs().max()) / math.sqrt(q.shape[-1])


MERGE = Problem(
    inputs=_parts,
    reference=maths.merge,
    dtype=BF16,
    sizes=sizes(
        "S T D lse", (2, 16, 128), (5, 13, 64), (1, 1, 64), (64, 3, 128), (3, 4, 64, 900),
        (3, 4, 64, -900),
    ),
    flops=lambda S, T, D, lse=0: (S - 1) * T * D,
    explain=mistakes.merge,
)  # fmt: skip

FORWARD = Problem(
    inputs=_qkv,
    reference=maths.attention,
    dtype=BF16,
    sizes=[
        *sizes(
            "B Lq Lk H D", (1, 256, 512, 2, 128), (2, 131, 257, 3, 64), (1, 1, 1, 1, 128),
            (1, 40, 7, 1, 64), (1, 17, 4099, 1, 64),
        ),
        *({"B": 1, "Lq": 33, "Lk": 150, "H": 1, "D": 64, "score": s} for s in (200, -200)),
    ],
    flops=lambda B, Lq, Lk, H, D, **_: 4 * B * H * Lq * Lk * D,
    operands=MATMUL_BF16.operands,
    explain=mistakes.attention,
    timed=TIMED,
    peer=maths.vendor_attention,
    operand_error=partial(maths.attention, product=maths.rounding_error),
)  # fmt: skip

CAUSAL = dataclasses.replace(
    FORWARD,
    reference=maths.causal,
    sizes=sizes(
        "B Lq Lk H Hkv D score", (1, 512, 512, 4, 2, 128), (2, 131, 300, 6, 2, 64),
        (1, 1, 1, 1, 1, 128), (1, 1, 257, 2, 1, 64), (1, 129, 255, 2, 2, 64),
        (1, 130, 131, 1, 1, 64), (1, 33, 150, 1, 1, 64, -200),
    ),
    flops=lambda B, Lq, Lk, H, D, **_: 2 * B * H * Lq * (2 * Lk - Lq + 1) * D,  # visible pairs only
    explain=partial(mistakes.attention, causal=True),
    timed=TIMED | {"Hkv": 4},
    peer=maths.vendor_causal,
    operand_error=partial(maths.causal, product=maths.rounding_error),
)  # fmt: skip

PADDED = Problem(
    inputs=_padded,
    reference=maths.padded,
    dtype=BF16,
    sizes=sizes("L score", (128,), (203,), (1,), (105, 200), (105, -200)),
    flops=lambda L, **_: sum(2 * (L - n) * (L - n + 1) * PADDED_WIDTH for n in _starts(L)),
    operands=MATMUL_BF16.operands,
    explain=mistakes.padded,
    operand_error=partial(maths.padded, product=maths.rounding_error),
)

DECODE = Problem(
    inputs=_paged,
    reference=maths.decode,
    dtype=BF16,
    sizes=sizes(
        "B L H Hkv D page", (1, 2048, 8, 2, 128, 16), (3, 531, 6, 2, 64, 16), (1, 1, 1, 1, 64, 16),
        (2, 300, 16, 1, 128, 256),
    ),
    flops=lambda B, L, H, D, **_: 3 * sum(_lengths(B, L)) * H * D,
    operands=MATMUL_BF16.operands,
    explain=mistakes.decode,
    operand_error=partial(maths.decode, product=maths.rounding_error),
)  # fmt: skip

DQ = Problem(
    inputs=_after_forward,
    reference=maths.dq,
    dtype=BF16,
    sizes=[
        *sizes("B Lq Lk H D", (1, 128, 512, 2, 128), (2, 67, 131, 3, 64), (1, 1, 1, 1, 64)),
        {"B": 1, "Lq": 33, "Lk": 150, "H": 1, "D": 64, "score": -200},
    ],
    flops=lambda B, Lq, Lk, H, D, **_: 6 * B * H * Lq * Lk * D,
    noise=_dq_noise,
    operands=MATMUL_BF16.operands,
    explain=mistakes.dq,
    operand_error=partial(maths.dq, product=maths.rounding_error),
)
