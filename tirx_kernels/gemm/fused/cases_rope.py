"""What the runner tests and times for `proj_rope_mxfp8`."""

from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.drawing import any_size
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, compiled
from tirx_kernels.gemm.fused import judging, peers, proj_rope_mxfp8, reference, samples
from tirx_kernels.gemm.fused.tilings import HEAD, ROTARY


def case(
    tokens: int, heads: int, k: int, kind: str = "bf16", layout: str = "row", tables: str = "bf16",
    **more: Any,
) -> Case:  # fmt: skip
    """All 64 angles of a token differ, so a mix-up of the tables' halves shows."""
    n = heads * HEAD

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        matrices, scales = samples.operands(draw, (tokens, k), (n, k), kind, layout)
        angles, dtype = 3 * draw((tokens, ROTARY), torch.float32), samples.DTYPES[tables]
        return *matrices, angles.cos().to(dtype), angles.sin().to(dtype), *scales

    moved = samples.stored_bytes(kind, (tokens, k), (n, k))
    return Case(
        f"T{tokens} H{heads} K{k} {kind} {layout}, {tables} tables", inputs, 2 * tokens * n * k,
        moved + 2 * samples.stored_bytes("mxfp8", (tokens, n)),
        keywords=() if kind in samples.DTYPES else ("x_scales", "w_scales"),
        dtypes=[torch.bool] * 4, **more,
    )  # fmt: skip


def _mistakes(
    results: list[Tensor], x: Tensor, w: Tensor, cos: Tensor, sin: Tensor,
    x_scales: Tensor | None = None, w_scales: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """In place of codes and scales, where they cannot be right."""
    product = reference.values(x, x_scales).double() @ reference.values(w, w_scales).double().T
    y = reference.turn(product, cos, sin)
    row_codes, row_scales, column_codes, column_scales = (each.flatten(1) for each in results)
    by_columns = judging.mistakes(column_codes.T, column_scales.T, y.T)
    return [*judging.mistakes(row_codes, row_scales, y), *by_columns]


def drawn(rng: Random) -> Case:
    operands, tables = samples.drawn_operands(rng, ("mxfp8",)), rng.choice(("bf16", "fp32"))
    return case(any_size(rng, 260), rng.randint(1, 2), *operands, tables)


TESTS = (
    # Hopper's kernel: a ragged block of tokens, and several tiles for a block.
    case(137, 2, 72, sms=3),
    case(70, 1, 32, "mxfp8", tables="fp32"),
    # What the portable kernel gets on every card.
    case(33, 1, 43, "fp16", "stepped"),
    case(5, 1, 8, layout="col", thorough=True),
    # Nothing to do, or nothing to add.
    case(0, 1, 8),
    case(3, 1, 0),
    # Every SM busy.
    case(2051, 17, 1544, gpu_only=True, thorough=True),
    case(2051, 17, 1544, "fp16", "col", "fp32", gpu_only=True),
    case(2051, 17, 1543, gpu_only=True),
)

OPERATORS = (
    Operator(
        name="proj_rope_mxfp8",
        family="gemm",
        function=proj_rope_mxfp8,
        reference=reference.proj_rope_mxfp8,
        canonical=_mistakes,
        peers=compiled(peers.proj_rope_mxfp8),
        tests=TESTS,
        drawn=drawn,
        benchmarks=[
            Benchmark(
                "DeepSeek-V3", [case(4096, 128, 1536, kind) for kind in ("bf16", "mxfp8")], 1.0
            )
        ],
    ),
)
