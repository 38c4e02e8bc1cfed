"""From the tensors of an `msa_attention` call to its launches.

q is [1, T, Hq, D] here, k and v are [pages, rows, Hkv, features], and the others are contiguous.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.dispatch import HOPPER_MAX_SCALE, aligned
from tirx_kernels.msa import tilings
from tirx_kernels.msa.tilings import BLOCK
from tirx_kernels.toolchain import Architecture


def _by_token(
    q2k: Tensor, o: Tensor, problem: tuple[object, ...], tile: tilings.Tiling, arch: Architecture
) -> launch.Launcher:
    from tirx_kernels.attention import merge_kernel
    from tirx_kernels.msa import decode

    kv_heads, tokens, topk = q2k.shape
    splits = tilings.decode_splits(kv_heads * tokens, topk, arch)
    write_parts = decode.prepare(q2k, problem, o.shape[1] // kv_heads, splits, tile)
    like_o = torch.empty((splits, *o.shape), dtype=torch.float32, device="meta")
    like_lse = like_o.new_empty(like_o.shape[:3])
    merge = merge_kernel.prepare(like_o, like_lse, None, arch.sms)
    merge_logs = merge_kernel.prepare(like_o[..., :0], like_lse, None, arch.sms)

    def run(*tensors: Any) -> None:
        *inputs, o, lse, cooled = tensors
        part_o, part_lse = lse.new_empty(like_o.shape), lse.new_empty(like_lse.shape)
        part_cooled = None if cooled is None else torch.empty_like(part_lse)
        write_parts(*inputs, part_o, part_lse, part_cooled)
        merge(part_o, part_lse, None, o, lse)
        if cooled is not None:
            merge_logs(part_o, part_cooled, None, o, cooled)

    return run


def _suits_hopper(q: Tensor, k: Tensor, v: Tensor, scale: float, arch: Architecture) -> bool:
    """TMA gathers a token's heads as one box, which must fill whole groups of 8 swizzled rows."""
    return (
        arch.capability == 90
        and q.dtype == k.dtype == torch.bfloat16
        and q.shape[2] // k.shape[2] % 8 == 0
        and 0 < scale <= HOPPER_MAX_SCALE
        and aligned(q, k, v)
        and all(x.stride(axis) or x.shape[axis] == 1 for x in (q, k, v) for axis in range(3))
    )


def _by_block(
    q2k: Tensor, o: Tensor, schedule: launch.Launcher, write_parts: launch.Launcher, rows: int
) -> launch.Launcher:
    from tirx_kernels.msa import merge

    kv_heads, tokens, topk = q2k.shape
    merge_parts = merge.prepare(topk, tokens * o.shape[1])
    narrow, slots = o.dtype == torch.bfloat16, (topk, *o.shape[:2])

    def run(*tensors: Any) -> None:
        *inputs, o, lse, cooled = tensors
        q2k, cu_q, cu_k, _, seqused = inputs[3:8]
        row_ptr, entries = q2k.new_empty((kv_heads, rows + 1)), q2k.new_empty(q2k.shape)
        schedule(q2k, cu_q, cu_k, seqused, row_ptr, entries)
        parts = (
            o.new_empty((topk, *o.shape), dtype=torch.float16 if narrow else torch.float32),
            lse.new_empty(slots) if narrow else None,
            # No program writes a slot that names no block.
            *(x if x is None else x.new_full(slots, -math.inf) for x in (lse, cooled)),
        )
        write_parts(*inputs, *parts, row_ptr, entries)
        merge_parts(*parts, o, lse, cooled)

    return run


@launch.prepared
def attend(
    q: Tensor, k: Tensor, v: Tensor, q2k: Tensor, cu_q: Tensor, cu_k: Tensor | None,
    page_table: Tensor | None, *others: Any, right: int, scale: float, temperature: float | None,
) -> launch.Launcher:  # fmt: skip
    """`others` are seqused, the scales and factors, and the three results."""
    from tirx_kernels.attention.addressing import strides
    from tirx_kernels.msa import prefill, schedule_kernel
    from tirx_kernels.quant.formats import has_e4m3

    arch, o = launch.supported_target("msa_attention", "q", q), others[-3]
    (kv_heads, tokens, topk), sequences, paged = q2k.shape, len(cu_q) - 1, page_table is not None
    k_length = k.shape[1] if page_table is None else page_table.shape[1] * BLOCK
    coolness = None if temperature is None else 1 / temperature
    problem = (
        *map(strides, (q, k, v)), sequences, tokens, k_length, len(k), kv_heads, right,
        scale, coolness, paged, has_e4m3(arch),
    )  # fmt: skip
    if tilings.decodes(tokens, sequences):
        tile = tilings.decode_tiling(aligned(q, k, v), paged, arch)
        return _by_token(q2k, o, problem, tile, arch)
    rows = k_length // BLOCK * sequences if paged else k_length // BLOCK + sequences
    group = q.shape[2] // kv_heads
    runs = tilings.runs(tokens, topk, group, rows)
    schedule = schedule_kernel.prepare(q2k, sequences, k_length, rows, local=False, runs=runs)
    rows *= runs
    plain = temperature is None and all(x is None for x in others[1:-3])
    if plain and _suits_hopper(q, k, v, scale, arch):
        from tirx_kernels.msa import hopper

        write_parts = hopper.prepare(q, k, v, q2k, sequences, k_length, rows, right, scale)
    else:
        tile = tilings.prefill_tiling(aligned(q, k, v), arch)
        write_parts = prefill.prepare(q2k, problem, group, rows, tile)
    return _by_block(q2k, o, schedule, write_parts, rows)
