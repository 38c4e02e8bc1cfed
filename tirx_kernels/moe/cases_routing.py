"""What the runner tests and times for routing and permutation."""

import functools
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING
from tirx_kernels.bench_suite.drawing import any_row, any_size, flags, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Draw, Operator, compiled
from tirx_kernels.moe import peers, reference
from tirx_kernels.moe.permutation import Plan, combine, make_plan, permute
from tirx_kernels.moe.routing import route

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@functools.cache
def choices(m: int, experts: int, k: int, load: str) -> Tensor:
    """Ids on the CPU. They do not depend on the draw, so a case knows how many experts they hit.

    `load` is "even"; "skewed", with odd experts idle and low ones popular; "hot", with every pair
    on one expert; or "stray", with a third of the ids naming no expert.
    """
    generator = torch.Generator().manual_seed(m)
    scores = torch.rand(m, experts, generator=generator)
    if load == "skewed":
        bins = torch.arange(experts)
        scores = torch.where(bins % 2 == 0, scores.log() * (bins + 8), -torch.inf)
    ids = scores.topk(k).indices.int()
    if load == "hot":
        ids.fill_(experts // 2)
    if load == "stray":
        for first, stray in enumerate((-1, experts, -(2**31))):
            ids.view(-1)[3 * first :: 9] = stray
    return ids


def tensor(draw: Draw, shape: tuple[int, ...], dtype: torch.dtype, views: bool) -> Tensor:
    """With `views`, misaligned and with its axes stored in reverse."""
    if not views:
        return draw(shape, dtype)
    return draw((*shape[:0:-1], shape[0] + 1), dtype)[..., 1:].permute(*range(len(shape))[::-1])


def _name(sizes: str, *notes: str | bool) -> str:
    return " ".join([sizes, *(str(note) for note in notes if note)])


def routed(
    m: int, experts: int, k: int, dtype: str = "fp32", renormalize: bool = False,
    views: bool = False, **more: Any,
) -> Case:  # fmt: skip
    name = _name(f"{m}x{experts} k {k}", dtype, renormalize and "renormalized", views and "views")
    moved = m * (experts * DTYPES[dtype].itemsize + 8 * k)
    return Case(
        name, lambda draw: (tensor(draw, (m, experts), DTYPES[dtype], views),), 4 * m * experts,
        moved, {"k": k, "renormalize": renormalize}, dtypes=(torch.float32, torch.int32),
        gradients=(0,), **more,
    )  # fmt: skip


def planned(m: int, experts: int, k: int, load: str = "even", **more: Any) -> Case:
    def inputs(draw: Draw) -> tuple[Tensor]:
        return (choices(m, experts, k, load).to(draw((1,), torch.float32).device, copy=True),)

    name = f"{m}x{k} of {experts} {load}"
    return Case(name, inputs, 0, 12 * m * k, {"experts": experts}, **more)


def moved(
    back: bool, m: int, width: int, experts: int, k: int, load: str = "even", dtype: str = "bf16",
    views: bool = False, **more: Any,
) -> Case:  # fmt: skip
    """A case of `permute`, or with `back` of `combine`."""

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        plan = reference.make_plan(choices(m, experts, k, load), experts)
        x = tensor(draw, (len(plan.tokens) if back else m, width), DTYPES[dtype], views)
        weights = [tensor(draw, (m, k), x.dtype if views else torch.float32, views)] if back else []
        return x, *(part.to(x.device) for part in plan), *weights

    name = _name(f"{m}x{width} k {k} of {experts}", load, dtype, views and "views")
    size = m * (k + 1) * width * DTYPES[dtype].itemsize
    flops, gradients = (2 * m * k * width, (0, 4)) if back else (0, (0,))
    return Case(name, inputs, flops, size, gradients=gradients, **more)


def drawn_routing(rng: Random, experts: Sequence[int] = (1, 3, 7, 128)) -> tuple[int, int, str]:
    """The number of experts, k and a load."""
    count = rng.choice(experts)
    return (
        count,
        min(count, rng.choice((1, 2, 3, 8))),
        rng.choice(("even", "skewed", "hot", "stray")),
    )


def drawn_route(rng: Random) -> Case:
    experts, k, _ = drawn_routing(rng)
    how = flags(rng, "renormalize", "views") | some(rng, dtype=("bf16", "fp16"))
    return routed(any_size(rng, 70), experts, k, **how)


def drawn_move(back: bool, rng: Random) -> Case:
    how = flags(rng, "views") | some(rng, dtype=("fp16", "fp32"))
    return moved(back, any_size(rng, 9), any_row(rng, 2100), *drawn_routing(rng, (1, 2, 3)), **how)


def _flat(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A case's inputs are tensors, so a plan comes in parts."""

    def call(x: Tensor, rows: Tensor, tokens: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        return function(x, Plan(rows, tokens, ends), *weights)

    call.__doc__ = function.__doc__
    return call


def _target(*cases: Case) -> list[Benchmark]:
    return [Benchmark("Qwen3-MoE", cases, 1.0)]


ROUTE = Operator(
    "route", "moe", route, reference.route, compiled(peers.route),
    noise=lambda *_, **__: FP32_ROUNDING / 2,  # exp and division are approximate, and weights ≤ 1
    tests=(
        routed(9, 128, 8),
        routed(35, 7, 3, "bf16", renormalize=True, views=True),
        routed(0, 128, 8),
        routed(4099, 512, 10, "bf16", renormalize=True, thorough=True, gpu_only=True),
    ),
    drawn=drawn_route,
    benchmarks=_target(routed(4096, 128, 8)),
)  # fmt: skip
MAKE_PLAN = Operator(
    "make_plan", "moe", make_plan, reference.make_plan, compiled(peers.make_plan),
    tests=(
        planned(21, 5, 3, "stray"),
        planned(200, 5, 3, "skewed"),
        planned(0, 5, 3),
        planned(9001, 128, 8, "stray", thorough=True, gpu_only=True),
        planned(9001, 128, 8, "hot", gpu_only=True),
        planned(3000, 2048, 8, "skewed", gpu_only=True),
    ),
    drawn=lambda rng: planned(any_size(rng, 300), *drawn_routing(rng)),
    benchmarks=_target(planned(4096, 128, 8)),
)  # fmt: skip
PERMUTE, COMBINE = (
    Operator(
        name, "moe", _flat(function), _flat(getattr(reference, name)),
        compiled(getattr(peers, name)),
        tests=(
            moved(back, 5, 37, 1, 1, "stray", "fp16", views=True),
            moved(back, 0, 2048, 128, 8),
            moved(back, 301, 2064, 16, 8, "stray", thorough=True, gpu_only=True),
        ),
        drawn=functools.partial(drawn_move, back),
        benchmarks=_target(moved(back, 4096, 2048, 128, 8)),
    )
    for name, function, back in (("permute", permute, False), ("combine", combine, True))
)  # fmt: skip

OPERATORS = (ROUTE, MAKE_PLAN, PERMUTE, COMBINE)
