"""What the runner tests and times for this family."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite.spec import Benchmark, Case, Operator, Result
from tirx_kernels.kda import cases_decode, delta_bwd, gdn, gdn2, kda, peers, reference
from tirx_kernels.kda.problems import Problem, drawn

NARROW = (32, 32)  # keeps the simulator quick
UNEVEN = [1300, 547, 2048, 963, 271, 3063]

BOTH_WAYS = (
    Problem("kda", [33, 0, 5], (1, 2), NARROW, raw=True, state=True, margin=3),
    Problem("kda", 40, widths=NARROW, gate=-5.0),
    Problem("gdn", 35, (1, 2), (32, 64), batch=2, dtype="fp16", layout="heads-first", state=True),
    Problem("gdn2", 37, widths=(64, 32), layout="misaligned", raw=True, state=True),
    Problem("kda", 0, widths=NARROW, state=True),
)
FORWARD_ONLY = (
    Problem("kda", 34, gate="bounded", raw=True),
    Problem("gdn", [1, 34], (1, 2), NARROW, gate="softplus", raw=True),
    Problem("gdn", 33, widths=NARROW, gate=-math.inf, state=True),
    Problem("gdn", 135, (1, 2), batch=2, layout="heads-first", state=True),  # laps Hopper's ring
    Problem("kda", [], widths=NARROW, margin=2),
)
LARGE = (  # the first two share the benchmarks' kernels
    Problem("kda", 333, (48, 48), batch=2, gate="bounded", raw=True),
    Problem("gdn", 1001, (16, 32), gate="softplus", raw=True),
    Problem("kda", [700, 0, 1, 300], (16, 32), gate="softplus", raw=True, state=True, margin=5),
    Problem("gdn", [300, 31, 500], (16, 32), layout="fused", state=True),
    Problem("gdn2", 500, (16, 16), gate="bounded", raw=True),
    Problem("gdn2", 200, (24, 24), batch=3, layout="fused", state=True),
    Problem("gdn", 200, (8, 24), batch=3, dtype="fp16", state=True),
    Problem("gdn", 300, (8, 32), (64, 128), batch=3, dtype="fp16", gate="softplus", raw=True),
    Problem("kda", 300, (24, 24), (64, 64), batch=3, state=True),
    Problem("gdn", 300, (24, 24), (128, 64), batch=3),
    Problem("kda", 100, (4, 4), (128, 64)),
    Problem("gdn2", 100, (4, 4), (128, 32)),
)
THOROUGH = Problem("gdn", [3, 30], (1, 2), NARROW, state=True)

FORWARD_TESTS = (
    *(problem.forward() for problem in (*BOTH_WAYS, *FORWARD_ONLY)),
    Problem("gdn2", 33, dtype="fp16", raw=True).forward(sms=1),  # a whole state to a Hopper block
    *(problem.forward(gpu_only=True) for problem in LARGE),
    THOROUGH.forward(autograd=True, thorough=True, gpu_only=True),
)
BACKWARD_TESTS = (
    *(problem.backward() for problem in BOTH_WAYS),
    *(problem.backward(gpu_only=True) for problem in LARGE),
    THOROUGH.backward(thorough=True, gpu_only=True),
)

KIMI = [
    Problem("kda", length, (96, 96), gate="bounded", raw=True)
    for length in (8192, [1024] * 8, UNEVEN)
]
QWEN = [Problem("gdn", 8192, (16, heads), gate="softplus", raw=True) for heads in (32, 64)]
GDN2 = [Problem("gdn2", 8192, (96, 96), gate="bounded", raw=True)]


def as_operands(results: list[Tensor], first: Tensor, *_: Tensor, **__: object) -> list[Tensor]:
    """An fp32 result of products in 16 bits is judged in 16 bits. The float64 truth stays."""
    return [x.to(first.dtype) if x.dtype == torch.float32 else x for x in results]


def before_the_map(results: list[Tensor], *inputs: Tensor, **options: Any) -> list[Tensor]:
    """Divide the slope of g's map out of dg and ddt_bias.

    It ranges over dozens of powers of ten, so a few elements would hide all the others' errors.
    A scalar dg gets a row for each head, since one head may err twenty times as much as the next.
    """
    if "A_log" in options:
        (do, _, _, _, g), results = inputs[:5], list(results)
        raw = (g if g.dim() == 4 else g[..., None]).float().nan_to_num().requires_grad_()
        gate = {name: options.get(name) for name in ("A_log", "dt_bias", "lower_bound")}
        (slopes,) = torch.autograd.grad(reference.log_decay(raw, **gate).sum(), raw)
        slopes = slopes.abs() + torch.finfo(do.dtype).tiny ** 0.5
        summed = slopes.double().square().sum((0, 1)).unflatten(0, (len(options["A_log"]), -1))
        results[3] = results[3] / slopes.view(g.shape)
        results[len(inputs)] = results[len(inputs)] / summed.sum(1).sqrt().flatten().float()
    if inputs[4].dim() == 3:
        results = [*results[:3], results[3].mT, *results[4:]]
    return as_operands(results, *inputs)


def timed(name: str, cases: Sequence[Case], target: float) -> Benchmark:
    return Benchmark(name, cases, target if peers.INSTALLED else None)


def forward(function: Callable[..., Result], problems: Sequence[Problem]) -> Operator:
    name = function.__name__
    return Operator(
        name=name,
        family="kda",
        function=function,
        reference=reference.delta_rule,
        rounds_operands=True,
        long_tails=True,
        canonical=as_operands,
        peers=peers.FORWARD,
        tests=[case for case in FORWARD_TESTS if case.name.split()[0] == name],
        drawn=lambda rng: drawn(rng, name).forward(),
        benchmarks=[timed("forward", [problem.forward() for problem in problems], 1.2)],
    )


OPERATORS = (
    forward(kda, KIMI),
    forward(gdn, QWEN),
    forward(gdn2, GDN2),
    Operator(
        name="delta_bwd",
        family="kda",
        function=delta_bwd,
        reference=reference.delta_bwd,
        rounds_operands=True,
        long_tails=True,
        canonical=before_the_map,
        peers=peers.BACKWARD,
        tests=BACKWARD_TESTS,
        drawn=lambda rng: drawn(rng).backward(),
        benchmarks=(
            timed("kda backward", [problem.backward() for problem in KIMI], 0.9),
            timed("gdn backward", [problem.backward() for problem in QWEN], 0.9),
        ),
    ),
    *cases_decode.OPERATORS,
)
