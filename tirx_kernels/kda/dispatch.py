"""From the tensors of a chunked call to its launches, and the workspace between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.dispatch import aligned
from tirx_kernels.kda.settings import CHUNK, Inputs, Settings
from tirx_kernels.kda.tilings import HOPPER_WIDTH, Plan, hopper_scan, plan

FIELDS = len(Inputs._fields)


def _plan(x: Inputs, settings: Settings) -> Plan:
    from tirx_kernels.kda.solve import is_mild

    arch = launch.supported_target("the delta rule", "q", x.q)
    grouped = x.g.dim() == 3 and x.v.shape[2] > x.q.shape[2]
    return plan(x.q.shape[3], x.v.shape[3], is_mild(x, settings), grouped, arch)


def _prepare_scanning(x: Inputs, bounds: Tensor | None, settings: Settings) -> launch.Launcher:
    arch, states = launch.target(x.q), x.v.shape[0] * x.v.shape[2]
    by_tma = [y for y in (x.v, x.w) if y is not None]
    if (
        arch.capability == 90
        and bounds is None  # TMA would run on into the next sequence
        and x.q.shape[3] == x.v.shape[3] == HOPPER_WIDTH
        and states < 2**16  # a grid's later axes
        and all(y.dtype == x.q.dtype and aligned(y) and 0 not in y.stride() for y in by_tma)
    ):
        from tirx_kernels.kda import scan_hopper

        return scan_hopper.prepare(x, settings, hopper_scan(states, arch))
    from tirx_kernels.kda import scan

    return scan.prepare(x, bounds, settings, _plan(x, settings).scan)


def _prepare_solving(
    x: Inputs, bounds: Tensor | None, settings: Settings
) -> Callable[[Inputs, Tensor | None], tuple[Tensor, Tensor, Tensor]]:
    """A function that returns `decayed`, `pairs` and `factors`."""
    from tirx_kernels.kda import chunks, solve, solve_scalar

    count, (sources, width) = chunks.count_chunks(x.q, bounds)[1], x.q.shape[2:]
    entries = count * x.v.shape[2]
    kernel, tiles = (solve, 3 * entries) if x.g.dim() == 4 else (solve_scalar, 2 * count * sources)
    launcher = kernel.prepare(x, bounds, settings, _plan(x, settings).solve)

    def run(x: Inputs, bounds: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        decayed = x.q.new_empty(tiles, CHUNK, width)
        pairs = x.q.new_empty(entries, 3, CHUNK, CHUNK)
        factors = x.q.new_empty(entries, chunks.WHOLE.value * CHUNK + width, dtype=torch.float32)
        launcher(x.q, x.k, x.g, x.beta, x.A_log, x.dt_bias, bounds, decayed, pairs, factors)
        return decayed, pairs, factors

    return run


@launch.prepared
def forward(*tensors: Any, settings: Settings) -> launch.Launcher:
    """Takes the inputs, `bounds`, and the contiguous `o` and `final`. None of them is empty."""
    from tirx_kernels.kda import chunks

    x, (bounds, o, _) = Inputs(*tensors[:FIELDS]), tensors[FIELDS:]
    solve = _prepare_solving(x, bounds, settings)
    carry = _prepare_scanning(x, bounds, settings)
    clear = None if bounds is None else chunks.prepare_clearing(o, bounds)

    def run(*tensors: Any) -> None:
        x, (bounds, o, final) = Inputs(*tensors[:FIELDS]), tensors[FIELDS:]
        if clear:
            clear(o, bounds)
        carry(x.v, x.w, x.initial_state, bounds, *solve(x, bounds), o, final, None, None)

    return run


@launch.prepared
def backward(*tensors: Any, settings: Settings) -> launch.Launcher:
    """Takes the inputs, `bounds`, `do`, `dfinal`, and a contiguous gradient for each input."""
    from tirx_kernels.kda import chunks, gates_bwd, keys_bwd, scans, values_bwd

    x, (bounds, do, dfinal) = Inputs(*tensors[:FIELDS]), tensors[FIELDS:-FIELDS]
    tiles, count = _plan(x, settings), chunks.count_chunks(x.q, bounds)[1]
    (heads, value_width), key_width = x.v.shape[2:], x.q.shape[3]
    entries, gate_width = count * heads, key_width if x.g.dim() == 4 else 1
    solve = _prepare_solving(x, bounds, settings)
    carry = scans.prepare(do, dfinal, x, bounds, settings, tiles.scan)
    to_values = values_bwd.prepare(do, x, bounds, settings, tiles.values)
    to_keys = keys_bwd.prepare(do, x, bounds, settings, tiles.keys)
    to_gates = gates_bwd.prepare(x, bounds, settings) if x.w is None else None
    by_token = [d for d in tensors[-FIELDS:][:6] if d is not None and bounds is not None]
    clearings = [chunks.prepare_clearing(d, bounds) for d in by_token]

    def run(*tensors: Any) -> None:
        x, (bounds, do, dfinal) = Inputs(*tensors[:FIELDS]), tensors[FIELDS:-FIELDS]
        d, (_, pairs, factors) = Inputs(*tensors[-FIELDS:]), (solved := solve(x, bounds))
        for clear, gradient in zip(clearings, d, strict=False):
            clear(gradient, bounds)
        states, dstates = do.new_empty(2, entries, value_width, key_width)
        updates, dwritten = do.new_empty(2, entries, CHUNK, value_width)
        dpairs = do.new_empty(entries, 2, CHUNK, CHUNK)
        shares = factors.new_empty(entries, chunks.SHARES.value, CHUNK)
        parts = None if x.A_log is None else factors.new_zeros(count, heads, 2, gate_width)
        carry(
            x.v, x.w, x.initial_state, do, dfinal, bounds, *solved,
            states, updates, d.initial_state, dstates, dwritten,
        )  # fmt: skip
        to_values(
            do, x.v, x.g, x.w, x.A_log, x.dt_bias, bounds, pairs, factors, updates, dwritten,
            d.v, d.w, dpairs, shares,
        )  # fmt: skip
        to_keys(
            do, x.q, x.k, x.g, x.beta, x.A_log, x.dt_bias, bounds, factors,
            states, dstates, updates, dwritten, dpairs, shares, d.q, d.k, d.g, d.beta, parts,
        )  # fmt: skip
        if to_gates:
            to_gates(x.g, x.A_log, x.dt_bias, bounds, factors, shares, d.g, d.beta, parts)
        if parts is not None and d.A_log is not None:
            sums = parts.view(count, len(d.A_log), -1, 2, gate_width).sum((0, 2))
            d.A_log.copy_(sums[:, 0].sum(1))
            if d.dt_bias is not None:
                d.dt_bias.view(-1, gate_width).copy_(sums[:, 1])

    return run
