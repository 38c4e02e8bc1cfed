"""What the runner tests and times for `grouped_dglu`."""

from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import ROUNDING_RMS
from tirx_kernels.bench_suite.drawing import any_size, any_sizes, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, compiled
from tirx_kernels.gemm.fused import grouped_dglu, judging, peers, reference, samples
from tirx_kernels.gemm.grouped.problem import ALIGNMENT, depth_of
from tirx_kernels.gemm.grouped.reference import spans
from tirx_kernels.gemm.grouped.rows import in_a_group

GEGLU_SPREAD = 4  # of c, so that some values reach each clamp


def case(
    sizes: Sequence[int], n: int, k: int, kind: str = "bf16", layout: str = "row",
    weighed: bool = True, options: dict[str, Any] | None = None, **more: Any,
) -> Case:  # fmt: skip
    """`sizes` are the experts' rows. Padding holds NaN in `c`."""
    options, plain = options or {}, kind if kind in samples.DTYPES else "bf16"
    ends, m = [], 0
    for size in sizes:
        ends.append(m + size)
        m += size + -size % ALIGNMENT
    m, experts = ends[-1], len(sizes)
    names = ["a_scales", "b_scales"] * (kind != plain) + ["p", "alpha", "beta"] * weighed

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        matrices, scales = samples.operands(draw, (m, k), (experts, n, k), kind, layout)
        (c,) = samples.operand(draw, (m, 2 * n), plain, layout if layout == "stepped" else "row")
        bounds = torch.tensor(ends, dtype=torch.int32, device=c.device)
        if options.get("activation") == "geglu":
            c *= GEGLU_SPREAD
        if m != sum(sizes):
            c[~in_a_group("ends", bounds, m, experts)] = torch.nan
        weights = [samples.weights(draw, size) for size in (m, experts, experts)]
        return *matrices, c, bounds, *scales, *(weights if weighed else ())

    dtype = options.get("out_dtype", samples.DTYPES[plain])
    moved = samples.stored_bytes(kind, (m, k), (experts, n, k)) + 2 * m * n * (2 + dtype.itemsize)
    groups = f"{experts}x{sizes[0]}" if len(set(sizes)) == 1 else "+".join(map(str, sizes))
    totals = [dtype for name in ("dbias", "amax") if options.get(name)]
    said = [f"{key}={value}".replace("torch.", "") for key, value in options.items()]
    return Case(
        " ".join([f"{groups} by {n}x{k}", kind, *[layout] * (layout != "row"), *said]), inputs,
        2 * sum(sizes) * n * k, moved, options=options, keywords=names,
        dtypes=[dtype, torch.float32, *totals], **more,
    )  # fmt: skip


def _noise(a: Tensor, b: Tensor, c: Tensor, ends: Tensor, **options: Any) -> list[Tensor]:
    options = judging.in_float64({"a": a, "b": b, "ends": ends, **options})
    sums = reference.dglu_product(**options)
    each = judging.noise(lambda r: reference.dglu_ending(r, c, **options), sums, depth_of(a))
    if options.get("dbias"):  # it adds up d as stored, with those roundings
        d = reference.dglu_ending(sums, c, **options).d
        rounding = ROUNDING_RMS * torch.finfo(options.get("out_dtype", c.dtype)).eps / 2
        each[2] += rounding * torch.stack([d[rows].norm(dim=0) for rows in spans(ends)])
    return each


def _without_padding(
    results: list[Tensor], a: Tensor, b: Tensor, c: Tensor, ends: Tensor, **_: Any
) -> list[Tensor]:
    (d, dp, *totals), kept = results, in_a_group("ends", ends, len(a), len(b))
    return [torch.where(kept[:, None], d, 0), torch.where(kept, dp, 0), *totals]


def drawn(rng: Random) -> Case:
    options = flags(rng, "dbias", "amax") | some(
        rng, activation=["geglu"], out_dtype=[torch.float32]
    )
    n, weighed = any_size(rng, 288, step=32), rng.random() < 0.7
    return case(any_sizes(rng, 140), n, *samples.drawn_operands(rng), weighed, options)


DBIAS, TOTALS, GEGLU = {"dbias": True}, {"dbias": True, "amax": True}, {"activation": "geglu"}
TESTS = (
    # Hopper's kernel: padding, an empty group, ragged edges, several tiles for a block.
    case((70, 0, 9), 288, 72, options=TOTALS, sms=2, thorough=True),
    case((66,), 32, 64, "mxfp8", "128x4", options=GEGLU | {"out_dtype": torch.float32}),
    # What only the portable kernel can address.
    case((3, 5), 96, 43, "fp16", "stepped", options=GEGLU | DBIAS | {"offset": 0.5}),
    case((5,), 32, 8, layout="col", weighed=False, options=DBIAS, thorough=True),
    # Nothing to do, or nothing to add.
    case((0, 0), 32, 8, options=TOTALS),
    case((5,), 0, 8, options=DBIAS),
    case((5,), 32, 0),
    # Every SM busy.
    case((2048, 0, 300, 1500), 2080, 1032, options=TOTALS, gpu_only=True, thorough=True),
    case((2048, 0, 300, 1500), 2080, 1032, "fp16", "col", False, GEGLU, gpu_only=True),
    case((2048, 0, 300, 1500), 2080, 1030, options=GEGLU | DBIAS, gpu_only=True),
)

LARGE = (4096,) * 8, 4096, 7168
BENCHMARKS = (
    Benchmark("bf16", [case(*LARGE, options=DBIAS), case(*LARGE, options=GEGLU | DBIAS)], 1.0),
    Benchmark(
        "block-scaled", [case(*LARGE, kind, options=DBIAS) for kind in ("nvfp4", "mxfp8")], 1.0
    ),
)

OPERATORS = (
    Operator(
        name="grouped_dglu",
        family="gemm",
        function=grouped_dglu,
        reference=reference.grouped_dglu,
        noise=_noise,
        canonical=_without_padding,
        peers=compiled(peers.grouped_dglu),
        tests=TESTS,
        drawn=drawn,
        benchmarks=BENCHMARKS,
    ),
)
