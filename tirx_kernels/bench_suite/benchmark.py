"""Time an operator beside its peers, and check what was timed."""

import functools
import statistics
from typing import Any

import torch
from torch import Tensor

from tirx_kernels.bench_suite import battery, stopwatch
from tirx_kernels.bench_suite.spec import Benchmark, Case, Copy, Operator, Staged, random_draw

OURS, CONTROL = "ours", "control"
HOST_BATCH_MICROSECONDS = 10_000  # of device time that one batch of host-timed calls may queue
COPY_BYTES = 1 << 30  # read and written together


def stage_peers(
    operator: Operator, case: Case, inputs: tuple[Tensor, ...]
) -> dict[str, tuple[stopwatch.Work, float]]:
    """For each peer: what to time, and what to multiply that time by."""
    torch.compiler.reset()  # past eight cases, a compiled peer would fail or quietly run eagerly
    return {name: _stage(x, case, inputs) for name, x in (case.peers or operator.peers).items()}


def _stage(peer: Any, case: Case, inputs: tuple[Tensor, ...]) -> tuple[stopwatch.Work, float]:
    if isinstance(peer, Copy):
        source, target = torch.randn(2, COPY_BYTES // 8, device="cuda")
        return functools.partial(target.copy_, source), case.bytes / COPY_BYTES
    if isinstance(peer, Staged):
        return case.bind(peer.stage)(*inputs), 1
    return functools.partial(case.bind(peer), *inputs), 1


def measure(operator: Operator, case: Case) -> dict[str, Any]:
    """`speed` is the fastest peer's time over ours. `noise` is that peer's against itself."""
    inputs, function = case.inputs(random_draw("cuda", seed=0)), case.bind(operator.function)
    timed: list[Any] = []

    def ours() -> None:
        timed[:] = [function(*inputs)]

    staged = stage_peers(operator, case, inputs)
    peers = {name: work for name, (work, _) in staged.items()}

    def scaled(times: dict[str, stopwatch.Timing]) -> dict[str, float]:
        return {name: times[name].median * factor for name, (_, factor) in staged.items()}

    fastest = next(iter(peers))
    if len(peers) > 1:
        trial = scaled(stopwatch.race(peers, rounds=6))
        fastest = min(trial, key=lambda name: trial[name])
    times = stopwatch.race({OURS: ours, **peers, CONTROL: peers[fastest]})
    if case.writes:  # the race has changed the inputs many times over
        inputs = case.inputs(random_draw("cuda", seed=0))
        timed[:] = [battery.call_on_copies(function, case, inputs)]
    expected = battery.expect(operator, case, inputs)
    battery.require_close(case.name, battery.tensors_of(timed[0]), expected)
    microseconds = times[OURS].median
    calls = max(5, min(100, round(HOST_BATCH_MICROSECONDS / microseconds)))
    return {
        "case": case.name,
        "microseconds": round(microseconds, 2),
        "peers": {name: round(time, 2) for name, time in scaled(times).items()},
        "peer": fastest,
        "speed": round(scaled(times)[fastest] / microseconds, 4),
        "noise": round(abs(times[fastest].median / times[CONTROL].median - 1), 4),
        "tflops": round(case.flops / microseconds / 1e6, 2),
        "gb_per_s": round(case.bytes / microseconds / 1e3, 1),
        "host_microseconds": round(stopwatch.host_microseconds(ours, calls), 1),
        "peer_host_microseconds": round(stopwatch.host_microseconds(peers[fastest], calls), 1),
    }


def summarise(operator: Operator, row: Benchmark, cases: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "operator": operator.name,
        "name": row.name,
        "speed": round(statistics.geometric_mean(case["speed"] for case in cases), 4),
        "target": row.target,
        "cases": cases,
    }
