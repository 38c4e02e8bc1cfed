"""What the runner tests and times for this family: one rank, through both transports.

Several ranks need several processes, which `tests/comm` and `bench_suite.multi_gpu` start.
"""

import functools
from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import comm
from tirx_kernels.bench_suite.accuracy import dot_noise
from tirx_kernels.bench_suite.drawing import any_row, any_size
from tirx_kernels.bench_suite.spec import Benchmark, Case, Copy, Draw, Operator, compiled
from tirx_kernels.comm import peers, reference
from tirx_kernels.comm.calls import TRANSPORTS
from tirx_kernels.gemm import gemm
from tirx_kernels.quant.reference import quant_mx

BF16 = torch.bfloat16


def alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference, for one rank."""

    def call(*tensors: Tensor, transport: str, **options: Any) -> Any:
        return function(*([x] for x in tensors), **options)[0]

    return call


def product(m: int, n: int, k: int, transport: str, prefix: str, **more: Any) -> Case:
    return Case(
        f"{prefix} {m}x{n}x{k}, {transport}", lambda draw: (draw((m, k), BF16), draw((n, k), BF16)),
        2 * m * n * k, 2 * (m * k + n * k + m * n), {"transport": transport}, **more,
    )  # fmt: skip


def overlapped(name: str, prefix: str, *timed: tuple[int, int, int]) -> Operator:
    def both(*sizes: int, **more: Any) -> list[Case]:
        m, n, k = sizes
        return [product(m, n, k, transport, prefix, **more) for transport in TRANSPORTS]

    return Operator(
        name, "comm", getattr(comm, name), alone(getattr(reference, name)),
        {"our gemm": lambda a, w, transport: gemm(a, w.T)},
        noise=lambda a, w, transport: dot_noise(a, w, a.shape[1]),
        tests=(
            *both(200, 136, 72, sms=2), *both(37, 41, 43), *both(0, 8, 8), *both(5, 8, 0),
            *both(4099, 4104, 1032, gpu_only=True),
        ),
        drawn=lambda rng: product(
            any_size(rng, 260), any_row(rng, 260), any_row(rng, 140), rng.choice(TRANSPORTS), prefix
        ),
        benchmarks=[
            Benchmark(f"one rank, {t}", [product(*sizes, t, prefix) for sizes in timed], 0.92)
            for t in TRANSPORTS
        ],
    )  # fmt: skip


def routing(draw: Draw, tokens: int, experts: int, k: int, strays: bool) -> Tensor:
    """Distinct ids. With `strays`, a third are -1, and the first token goes nowhere."""
    ids = draw((tokens, experts), torch.float32).topk(k).indices
    if strays:
        ids[draw((tokens, k), torch.float32) < -0.43] = -1
        ids[:1] = -1
    return ids


@functools.wraps(comm.ep_dispatch)
def _dispatch(x: Tensor, ids: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    came = comm.ep_dispatch(x, ids, **options)
    return came.x, came.ids


@functools.wraps(comm.ep_combine)
def _there_and_back(x: Tensor, ids: Tensor, **options: Any) -> Tensor:
    came = comm.ep_dispatch(x, ids, **options)
    return comm.ep_combine(came.x, came.handle)[0]


def _there_and_back_reference(x: list[Tensor], ids: list[Tensor], experts: int) -> list[Tensor]:
    came = reference.ep_dispatch(x, ids, experts)
    return reference.ep_combine([rows for rows, _ in came], ids, experts)


def tokens(
    trips: int, count: int, width: int, experts: int, k: int, transport: str, timed: bool = False
) -> Case:
    return Case(
        f"{('there', 'there and back')[trips - 1]} T{count} H{width} E{experts} k{k}, {transport}",
        lambda draw: (draw((count, width), BF16), routing(draw, count, experts, k, not timed)),
        0, trips * 4 * count * width, {"experts": experts, "transport": transport},
        dtypes=(BF16, torch.int64) if trips == 1 else (),
    )  # fmt: skip


def moving(
    name: str, trips: int, function: Callable[..., Any], truth: Callable[..., Any]
) -> Operator:
    sizes = (33, 200, 8, 3), (0, 16, 4, 2)
    return Operator(
        name, "comm", function, alone(truth), {"copy": Copy()}, reads_back=True,
        tests=[tokens(trips, *each, transport) for each in sizes for transport in TRANSPORTS],
        drawn=lambda rng: tokens(
            trips, any_size(rng, 40), any_row(rng, 300), rng.choice((4, 7)), rng.randint(1, 4),
            rng.choice(TRANSPORTS),
        ),
        benchmarks=[Benchmark("one rank", [tokens(trips, 4096, 7168, 256, 6, "peer", timed=True)])],
    )  # fmt: skip


def experts_of(draw: Draw, experts: int, hidden: int, inner: int) -> tuple[Tensor, ...]:
    """w1, w2 and their scales, of a size that keeps activations near 1."""
    first, second = (
        [quant_mx(draw((n, k), torch.float32) * k**-0.5, "mxfp4") for _ in range(experts)]
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    return tuple(
        torch.stack([pair[part] for pair in w]) for part in (0, 1) for w in (first, second)
    )


def layer(
    count: int, hidden: int, inner: int, experts: int, k: int, transport: str, clamp: float | None,
    timed: bool = False, **more: Any,
) -> Case:  # fmt: skip
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        ids = routing(draw, count, experts, k, not timed)
        weights = draw((count, k), torch.float32).softmax(1)
        return draw((count, hidden), BF16), ids, weights, *experts_of(draw, experts, hidden, inner)

    return Case(
        f"layer T{count} H{hidden} I{inner} E{experts} k{k}, {transport}", inputs,
        6 * count * k * hidden * inner,
        4 * count * hidden + 3 * experts * hidden * inner * 17 // 32,
        {"transport": transport, "clamp": clamp}, **more,
    )  # fmt: skip


def flipped_codes(*inputs: Tensor, **options: Any) -> float:
    """An activation within fp32's error of a midpoint may take either code. That is rare, and moves
    its token's row by a small part of what the quantiser itself does, which is 2⁻⁵."""
    y = alone(reference.mega_moe)(inputs[0].float(), *inputs[1:], **options)
    return 2.0**-9 * float(y.square().mean().sqrt()) if y.numel() else 0.0


def drawn_layer(rng: Random) -> Case:
    hidden, inner, experts = rng.choice((32, 64, 160)), rng.choice((32, 96)), rng.randint(1, 3)
    how = rng.randint(1, experts), rng.choice(TRANSPORTS), rng.choice((None, 0.7))
    return layer(any_size(rng, 17), hidden, inner, experts, *how)


OPERATORS = (
    # A rank's share of Llama-3.1-70B's layer on four, and then the whole layer.
    overlapped("allgather_gemm", "gather", (8192, 14336, 8192), (8192, 57344, 8192)),
    overlapped("gemm_reduce_scatter", "scatter", (8192, 8192, 7168), (8192, 8192, 28672)),
    moving("ep_dispatch", 1, _dispatch, reference.ep_dispatch),
    moving("ep_combine", 2, _there_and_back, _there_and_back_reference),
    Operator(
        "mega_moe", "comm", comm.mega_moe, alone(reference.mega_moe),
        compiled(peers.mega_moe),
        noise=flipped_codes, rounds_operands=True, reads_back=True,
        tests=(
            layer(9, 64, 32, 3, 2, "peer", 0.7),
            layer(130, 96, 160, 2, 2, "peer", 0.7, sms=2),
            layer(1, 32, 32, 2, 1, "collectives", None),
            layer(0, 32, 32, 2, 1, "collectives", None),
            layer(3, 1024, 768, 32, 4, "peer", 1.5, gpu_only=True),
            layer(700, 1024, 768, 8, 4, "collectives", 1.5, gpu_only=True),
        ),
        drawn=drawn_layer,
        benchmarks=[  # the experts that one of eight ranks holds, and as many pairs as it gets
            Benchmark("one rank", [layer(8192, 7168, 3072, 48, 6, "peer", 10, timed=True)], 1.0)
        ],
    ),
)  # fmt: skip
