"""What the runner tests and times for `mqa_logits`, `mqa_logits_paged` and `csa_compress`."""

import itertools
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING
from tirx_kernels.bench_suite.drawing import any_size, any_sizes, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, Staged, compiled
from tirx_kernels.mla import csa_compress, mqa_logits, mqa_logits_paged, peers, reference, samples
from tirx_kernels.mla.caches import E4M3, INDEXER_SCALE_BYTES
from tirx_kernels.mla.caches import INDEXER_WIDTH as WIDTH

FP8_ROUNDING = 2.0**-13  # of the 14 bits in which Hopper's tensor cores sum FP8 products


def _operand(draw: Draw, shape: Sequence[int], mx: bool) -> tuple[Tensor, Tensor]:
    """Codes and scales, of values near 1."""
    if not mx:
        return draw((*shape, WIDTH), E4M3), samples.positive(draw, shape)
    codes = samples.integers(draw, (*shape, WIDTH // 2), 256)
    powers = 124 + samples.integers(draw, (*shape, INDEXER_SCALE_BYTES), 3)
    return codes.to(torch.uint8), powers.to(torch.uint8)


def plain(
    name: str, spans: Sequence[tuple[int, int]], keys: int, heads: int = 64, *, mx: bool = False,
    **more: Any,
) -> Case:  # fmt: skip
    tokens = len(spans)

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        (q, q_scales), k = _operand(draw, (tokens, heads), mx), _operand(draw, (keys,), mx)
        start, end = torch.tensor(spans, dtype=torch.int32, device=q.device).view(-1, 2).T
        return q, *k, draw((tokens, heads), torch.float32), start, end, *[q_scales] * mx

    return Case(
        f"logits {name}", inputs, keywords=["q_scales"] * mx, dtypes=(torch.float32,),
        flops=2 * heads * WIDTH * sum(end - start for start, end in spans),
        bytes=(tokens * heads + keys) * (WIDTH + 4) + 4 * tokens * keys, **more,
    )  # fmt: skip


def paged(
    name: str, lengths: Sequence[int], tokens: int, max_len: int, heads: int = 64, *,
    page_size: int = 64, mx: bool = False, timed: bool = False, **more: Any,
) -> Case:  # fmt: skip
    """Each new token sees one key fewer than the next."""
    batch = len(lengths)

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        q, q_scales = _operand(draw, (batch, tokens, heads), mx)
        table = samples.page_table(draw, lengths, page_size, timed)
        parts = _operand(draw, (1 + table.numel(), page_size), mx)
        cache = torch.cat([samples.octets(x).flatten(1) for x in parts], 1)
        cache[0] = samples.NAN_BYTE
        later = torch.arange(tokens, dtype=torch.int32, device=q.device).flip(0)
        lens = (table.new_tensor(lengths)[:, None] - later).clamp(min=0)
        weights = draw((batch * tokens, heads), torch.float32)
        return q, cache.view(len(cache), page_size, 1, -1), weights, lens, table, *[q_scales] * mx

    return Case(
        f"paged logits {name}", inputs, keywords=["q_scales"] * mx, dtypes=(torch.float32,),
        options={"max_len": max_len}, flops=2 * heads * WIDTH * tokens * sum(lengths),
        bytes=(batch * tokens * heads + sum(lengths)) * (WIDTH + 4) + 4 * batch * tokens * max_len,
        **more,
    )  # fmt: skip


def noise(q: Tensor, *_: Tensor, **__: object) -> float:
    """A score is H sums of 128 terms, each near 1."""
    fp8 = q.is_cuda and q.dtype == E4M3
    rounding = FP8_ROUNDING if fp8 else 0.5 * FP32_ROUNDING * WIDTH**0.5  # as in `dot_noise`
    return float(rounding * (q.shape[-2] * WIDTH) ** 0.5)


def compress(
    lengths: Sequence[int], width: int, overlap: bool, ratio: int = 4, *, dtype: str = "bf16",
    views: bool = False, **more: Any,
) -> Case:  # fmt: skip
    tokens, wide = sum(lengths), width * (1 + overlap)

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        kv, score = (
            samples.tensor(draw, (tokens, wide), samples.DTYPES[dtype], views) for _ in range(2)
        )
        bounds = [0, *itertools.accumulate(lengths)]
        ape = samples.tensor(draw, (ratio, wide), torch.float32, views)
        return kv, score, ape, torch.tensor(bounds, dtype=torch.int32, device=kv.device)

    return Case(
        f"compress T{tokens} in {len(lengths)} d{width} r{ratio}{' overlapping' * overlap}", inputs,
        flops=5 * tokens * wide, bytes=4 * tokens * wide + 2 * (tokens // ratio) * width,
        options={"overlap": overlap}, **more,
    )  # fmt: skip


def drawn_plain(rng: Random) -> Case:
    keys, heads = any_size(rng, 600), rng.choice((5, 32, 64))
    spans = [(any_size(rng, keys) // 2, any_size(rng, keys + 9)) for _ in range(any_size(rng, 9))]
    how = flags(rng, "mx")
    how["options"] = some(rng, max_keys=[any_size(rng, 300, 1)])
    return plain(f"T{len(spans)} S{keys} H{heads}", spans, keys, heads, **how)


def drawn_paged(rng: Random) -> Case:
    lengths, shape = (
        any_sizes(rng, 300),
        (rng.randint(1, 3), any_size(rng, 530), rng.choice((5, 32, 64))),
    )
    how = flags(rng, "mx") | some(rng, page_size=(7, 128))
    return paged(f"{lengths} {shape}", lengths, *shape, **how)


def drawn_compress(rng: Random) -> Case:
    ratio, how = rng.choice((1, 3, 4, 128)), flags(rng, "views") | some(rng, dtype=["fp16"])
    lengths, width = any_sizes(rng, 2 * ratio + 9), rng.choice((24, 128, 300))
    return compress(lengths, width, rng.random() < 0.5, ratio, **how)


SPANS = [(0, 600), (7, 7), (130, 131), (400, 9), (-5, 40), (500, 2**31 - 1)]
MANY_SPANS = [(3 * i % 700, 4500 - i) for i in range(1100)]
PACKED = [1300, 547, 2048, 963, 271, 3063]

OPERATORS = (
    Operator(
        name="mqa_logits",
        family="mla",
        function=mqa_logits,
        reference=reference.mqa_logits,
        noise=noise,
        peers={"torch.compile": Staged(peers.stage_logits)},
        tests=(
            plain("odd spans", SPANS, 600),
            plain("mxfp4, shifted", SPANS, 540, 5, mx=True, options={"max_keys": 70}),
            plain("no keys", [(0, 3)], 0, options={"max_keys": 2}),
            plain("no tokens", [], 9),
            plain("large", MANY_SPANS, 4501, 32, gpu_only=True, thorough=True),
            plain("mxfp4, large", MANY_SPANS, 4501, mx=True, gpu_only=True),
        ),
        drawn=drawn_plain,
        benchmarks=(
            Benchmark(
                "indexer",
                [plain("T4096 S8192", [(0, 4097 + i) for i in range(4096)], 8192)],
                target=1.0,
            ),
        ),
    ),
    Operator(
        name="mqa_logits_paged",
        family="mla",
        function=mqa_logits_paged,
        reference=reference.mqa_logits_paged,
        noise=noise,
        peers={"torch.compile": Staged(peers.stage_paged_logits)},
        tests=(
            paged("ragged", [200, 0, 1], 2, 530),
            paged("mxfp4, odd pages", [50, 9], 1, 40, 32, page_size=7, mx=True),
            paged("large", [9001, 0, 64, 3000] * 8, 3, 9100, gpu_only=True, thorough=True),
            paged("mxfp4, large", [9001, 0, 64, 3000], 2, 9001, mx=True, gpu_only=True),
        ),
        drawn=drawn_paged,
        benchmarks=(
            Benchmark(
                "paged indexer", [paged("B64 L8k", [8192] * 64, 2, 8192, timed=True)], target=1.0
            ),
        ),
    ),
    Operator(
        name="csa_compress",
        family="mla",
        function=csa_compress,
        reference=reference.csa_compress,
        peers=compiled(peers.csa_compress),
        tests=(
            compress([11, 0, 3, 9], 128, True),
            compress([1] * 33 + [7], 300, False, 3, dtype="fp16", views=True),
            compress([260], 24, True, 128),
            compress([3], 128, True),
            compress(PACKED * 7, 512, True, gpu_only=True, thorough=True),
        ),
        drawn=drawn_compress,
        benchmarks=(
            Benchmark(
                "compressor", [compress(PACKED, width, True) for width in (128, 512)], target=1.0
            ),
        ),
    ),
)
