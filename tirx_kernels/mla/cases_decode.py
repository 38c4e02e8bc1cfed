"""What the runner tests and times for `sparse_mla_decode`, `dense_mla_decode` and `mla_dsv4`."""

from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.drawing import any_size, any_sizes, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, compiled
from tirx_kernels.mla import (
    caches,
    dense_mla_decode,
    mla_dsv4,
    peers,
    reference,
    samples,
    sparse_mla_decode,
)
from tirx_kernels.mla.caches import LATENT, WINDOW
from tirx_kernels.mla.cases_prefill import noise

FLASHMLA_TFLOPS = 410  # its authors' figure, for a card with the H100's compute

Shape = tuple[int, int, int, int]  # of q: sequences, new tokens, heads, features
Selection = tuple[int, int, int]  # pages, page size, topk


def _queries(form: str) -> torch.dtype:
    return samples.DTYPES.get(form, torch.bfloat16)


def _sinks(draw: Draw, heads: int, wanted: bool) -> list[Tensor]:
    return [draw((heads,), torch.float32) + 4] * wanted


def _cost(shape: Shape, form: str, keys: int, rows_read: int) -> dict[str, Any]:
    """`keys` counts those of all the tokens."""
    batch, tokens, heads, width = shape
    row = caches.PACKED_BYTES[width] if form == "fp8" else width * _queries(form).itemsize
    ends = batch * tokens * heads * (width * _queries(form).itemsize + 2 * LATENT)
    return {"flops": 2 * keys * heads * (width + LATENT), "bytes": rows_read * row + ends}


def sparse(
    name: str, shape: Shape, form: str, *selections: Selection, lengths: Sequence[int] = (),
    sinks: bool = False, timed: bool = False, **more: Any,
) -> Case:  # fmt: skip
    """A second selection is from the extra cache, and takes `lengths` in reverse."""

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        tensors = [draw(shape, _queries(form))]
        for order, (pages, page_size, topk) in zip((1, -1), selections, strict=False):
            cache = samples.cache(draw, form, pages, page_size, shape[3])
            indices = samples.indices(draw, (*shape[:2], topk), pages * page_size, timed)
            tensors += [cache if timed else samples.spoil_first_row(cache), indices]
            tensors += [indices.new_tensor(lengths[::order])] * bool(lengths)
        return *tensors, *_sinks(draw, shape[2], sinks)

    each = ["cache", "indices", *["topk_length"] * bool(lengths)]
    names = [prefix + name for prefix in ("", "extra_")[: len(selections)] for name in each]
    keys = shape[0] * shape[1] * sum(topk for *_, topk in selections)
    cost = _cost(shape, form, keys, keys)
    return Case(
        f"sparse decode {name}", inputs, **cost, keywords=names[2:] + ["sinks"] * sinks,
        dtypes=(_queries(form), torch.float32), peers=peers.dense_product(cost["flops"]), **more,
    )  # fmt: skip


def dense(
    name: str, lengths: Sequence[int], shape: tuple[int, int, int], form: str, page_size: int, *,
    sinks: bool = False, timed: bool = False, **more: Any,
) -> Case:  # fmt: skip
    """`shape` is q's without the batch. Unless `timed`, 16-bit rows without a key hold NaN."""
    whole = len(lengths), *shape

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        table = samples.page_table(draw, lengths, page_size, timed)
        cache = samples.cache(draw, form, 1 + table.numel(), page_size, shape[2])
        if not timed and form != "fp8":
            for entry, length in enumerate(lengths):
                if length % page_size:
                    cache[table[entry, length // page_size], length % page_size :] = torch.nan
        return (
            draw(whole, _queries(form)), cache if timed else samples.spoil_first_row(cache), table,
            table.new_tensor(lengths), *_sinks(draw, shape[1], sinks),
        )  # fmt: skip

    return Case(
        f"dense decode {name}", inputs, **_cost(whole, form, shape[0] * sum(lengths), sum(lengths)),
        keywords=["sinks"] * sinks, dtypes=(_queries(form), torch.float32), **more,
    )  # fmt: skip


def dsv4(
    name: str, lens: Sequence[int], heads: int, k: int, form: str, *pools: tuple[int, ...],
    sinks: bool = True, timed: bool = False, **more: Any,
) -> Case:  # fmt: skip
    """A pool is (rows,) or (pages, page size)."""
    tokens, dtype = len(lens), samples.DTYPES[form]

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        drawn = [draw((*pool, LATENT), dtype) for pool in pools]
        drawn = drawn if timed else [samples.spoil_first_row(pool) for pool in drawn]
        columns = [
            samples.indices(draw, (tokens, count), pool.numel() // LATENT, timed)
            for pool, count in ((drawn[0], WINDOW), (drawn[-1], k))
        ]
        return (
            draw((tokens, heads, LATENT), dtype), drawn[0], torch.cat(columns, 1),
            columns[0].new_tensor(lens), *drawn[1:], *_sinks(draw, heads, sinks),
        )  # fmt: skip

    rows = min(sum(lens), sum(torch.Size(pool).numel() for pool in pools))
    return Case(
        f"dsv4 {name}", inputs, **_cost((tokens, 1, heads, LATENT), form, sum(lens), rows),
        keywords=["compressed_pool"] * (len(pools) > 1) + ["sinks"] * sinks,
        dtypes=(torch.bfloat16,), **more,
    )  # fmt: skip


def drawn_sparse(rng: Random) -> Case:
    batch, form = any_size(rng, 3), rng.choice(("fp8", "fp8", "bf16", "fp16"))
    shape = batch, rng.randint(1, 2), rng.choice((1, 5, 64, 70)), rng.choice((512, 576))
    selections = [
        (rng.randint(2, 5), rng.choice((2, 7, 64)), any_size(rng, 140))
        for _ in range(rng.randint(1, 2))
    ]
    how = flags(rng, "sinks") | some(rng, lengths=[any_sizes(rng, 140, 3)[:batch]])
    return sparse(f"{shape} {form} {selections}", shape, form, *selections, **how)


def drawn_dense(rng: Random) -> Case:
    lengths, form = any_sizes(rng, 200), rng.choice(("fp8", "bf16", "fp16"))
    shape = rng.randint(1, 3), rng.choice((1, 5, 33)), rng.choice((512, 576))
    how = flags(rng, "sinks")
    how["options"] = some(rng, causal=[False])
    return dense(f"{lengths} {shape} {form}", lengths, shape, form, rng.choice((1, 7, 64)), **how)


def drawn_dsv4(rng: Random) -> Case:
    k, heads, form = any_size(rng, 140), rng.choice((1, 8, 70)), rng.choice(("bf16", "e4m3"))
    lens, pools = any_sizes(rng, WINDOW + k), rng.sample(((40,), (25,), (5, 8)), rng.randint(1, 2))
    how = some(rng, sinks=[False])
    how["options"] = some(rng, bmm1=[0.03], bmm2=[1.7])
    return dsv4(f"{lens} H{heads} k{k} {form} {pools}", lens, heads, k, form, *pools, **how)


RAGGED = [700, 0, 64, 333, 1] * 14
SPARSE_TESTS = (
    sparse("V3.2", (2, 2, 3, 576), "fp8", (3, 64, 40), lengths=[40, 0], sinks=True),
    sparse("V4, two caches", (2, 1, 5, 512), "fp8", (2, 64, 20), (9, 2, 70), lengths=[70, 9]),
    sparse("in splits", (2, 1, 2, 576), "fp16", (9, 7, 260), lengths=[140, 0], sinks=True),
    sparse("V3.2, in turns", (3, 1, 70, 576), "fp8", (5, 7, 130), lengths=[130, 0, 65], sms=2),
    sparse("no sequences", (0, 1, 4, 576), "fp8", (1, 64, 8)),
    sparse(
        "V3.2, large", (70, 2, 128, 576), "fp8", (300, 64, 700), lengths=RAGGED, sinks=True,
        gpu_only=True, thorough=True,
    ),
    sparse(
        "V4, large", (70, 3, 64, 512), "fp8", (40, 64, 128), (999, 2, 700), lengths=RAGGED,
        gpu_only=True,
    ),
    sparse("V3.2, one token", (1, 1, 128, 576), "fp8", (300, 64, 2048), gpu_only=True),
)  # fmt: skip
DENSE_TESTS = (
    dense("causal", [70, 1], (2, 3, 576), "bf16", 64),
    dense("V4, odd pages", [23, 0], (2, 2, 512), "fp8", 7, sinks=True, options={"causal": False}),
    dense("large", RAGGED, (2, 128, 576), "bf16", 64, gpu_only=True, thorough=True),
    dense("in splits", [30001, 0, 70], (1, 16, 576), "bf16", 64, gpu_only=True),
)
DSV4_TESTS = (
    dsv4("e4m3", [150, 0, 60], 8, 30, "e4m3", (40,), (25,), options={"bmm1": 0.03, "bmm2": 1.7}),
    dsv4("one pool, in splits", [260], 3, 140, "bf16", (5, 8), sinks=False, options={"bmm2": 0.3}),
    dsv4("two pools", [200, 0, 60], 8, 80, "bf16", (40,), (25,), options={"bmm2": 1.7}, sms=1),
    dsv4("e4m3, large", RAGGED * 2, 128, 572, "e4m3", (4000,), (9000,), gpu_only=True),
    dsv4("bf16, large", RAGGED * 2, 24, 572, "bf16", (400,), (900,), gpu_only=True, thorough=True),
)

OPERATORS = (
    Operator(
        name="sparse_mla_decode",
        family="mla",
        function=sparse_mla_decode,
        reference=reference.sparse_mla_decode,
        noise=noise,
        rounds_operands=True,
        peers={},  # each case brings its own
        tests=SPARSE_TESTS,
        drawn=drawn_sparse,
        benchmarks=(
            Benchmark(
                "sparse decode",
                [
                    sparse(name, (128, 2, 128, width), "fp8", (16384, 64, 2048), timed=True)
                    for name, width in (("V3.2 B128 top 2048", 576), ("V4 B128 top 2048", 512))
                ],
                target=peers.share_of_cublas(0.6 * FLASHMLA_TFLOPS),
            ),
        ),
    ),
    Operator(
        name="dense_mla_decode",
        family="mla",
        function=dense_mla_decode,
        reference=reference.dense_mla_decode,
        noise=noise,
        rounds_operands=True,
        peers=compiled(peers.dense_mla_decode),
        tests=DENSE_TESTS,
        drawn=drawn_dense,
        benchmarks=(
            Benchmark(
                "dense decode",
                [dense("B128 L4k", [4096] * 128, (2, 128, 576), "bf16", 64, timed=True)],
                target=1.0,
            ),
        ),
    ),
    Operator(
        name="mla_dsv4",
        family="mla",
        function=mla_dsv4,
        reference=reference.mla_dsv4,
        rounds_operands=True,
        peers=compiled(peers.mla_dsv4),
        tests=DSV4_TESTS,
        drawn=drawn_dsv4,
        benchmarks=(
            Benchmark(
                "DeepSeek-V4",
                [
                    dsv4(
                        f"T{tokens} H{heads} k{k} {form}", [WINDOW + k] * tokens, heads, k, form,
                        (32768,), (262144,), timed=True,
                    )
                    for tokens, heads, k, form in ((1024, 128, 1024, "bf16"), (256, 8, 512, "e4m3"))
                ],
                target=1.0,
            ),
        ),
    ),
)  # fmt: skip
