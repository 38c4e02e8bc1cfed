"""O = Σ e^(L_s - L) O_s over a token's slots, where L = ln Σ e^(L_s): the second half of prefill.

Unlike attention's `merge_kernel.py` it takes parts in units of their own, as `partials.py` leaves
them, and spends no bandwidth on the slots that name no block.
"""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels import launch
from tirx_kernels.attention.online_softmax import INF
from tirx_kernels.launch import ceil_div
from tirx_kernels.msa.cache import WIDTH

ROWS = tl.constexpr(4)  # to a warp, which then needs no barrier to spread the weights over its tile


@triton.jit
@no_type_check
def _merge_logs(part_logs, merged, rows, n_rows, TOPK: tl.constexpr, SLOTS: tl.constexpr):
    """Write L. Return the largest L_s, or 0 for none, and Σ e^(L_s - that)."""
    slots = tl.arange(0, SLOTS).to(tl.int64)[None, :]
    logs = tl.load(part_logs + slots * n_rows + rows, (slots < TOPK) & (rows < n_rows), other=-INF)
    peak = tl.max(logs, 1, keep_dims=True)
    peak = tl.where(peak == -INF, 0.0, peak)
    total = tl.sum(tl.exp(logs - peak), 1, keep_dims=True)
    tl.store(merged + rows, peak + tl.log(total), rows < n_rows)
    return peak, total


@triton.jit(do_not_specialize=["n_rows"])
@no_type_check
def msa_merge(
    part_o, part_units, part_lse, part_cooled, o, lse, cooled, n_rows,
    TOPK: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols, real = tl.arange(0, WIDTH)[None, :], rows < n_rows
    peak, total = _merge_logs(part_lse, lse, rows, n_rows, TOPK, SLOTS)
    if cooled is not None:
        _merge_logs(part_cooled, cooled, rows, n_rows, TOPK, SLOTS)

    acc, places = tl.zeros((ROWS, WIDTH), tl.float32), rows
    share = tl.where(total == 0, 0.0, 1 / total)
    for _ in tl.static_range(TOPK):  # unrolled, so that several slots' loads are in flight
        logs = tl.load(part_lse + places, real, other=-INF)
        weight, used = tl.exp(logs - peak) * share, logs != -INF
        if part_units is not None:
            weight *= tl.load(part_units + places, used, other=0.0)
        acc += weight * tl.load(part_o + places * WIDTH + cols, used, other=0.0).to(tl.float32)
        places += n_rows
    tl.store(o + rows * WIDTH + cols, acc.to(o.dtype.element_ty), real)


def prepare(topk: int, rows: int) -> launch.Launcher:
    """The launcher takes the four tensors of parts and the three results, all contiguous."""
    grid, slots = (ceil_div(rows, ROWS.value),), triton.next_power_of_2(topk)
    return launch.triton_launcher(msa_merge, grid, rows, topk, slots, num_warps=1)
