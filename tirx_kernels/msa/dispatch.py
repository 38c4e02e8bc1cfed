"""From the tensors of an `msa_attention` call to its launches.

q is [1, T, Hq, D] here, k and v are [pages, rows, Hkv, features], and the others are contiguous.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.dispatch import aligned
from tirx_kernels.msa import tilings
from tirx_kernels.msa.tilings import BLOCK


def _by_block(
    q2k: Tensor, problem: tuple[object, ...], group: int, sequences: int, k_length: int, rows: int,
    tile: tilings.Tiling,
) -> launch.Launcher:  # fmt: skip
    from tirx_kernels.msa import prefill, schedule_kernel

    schedule = schedule_kernel.prepare(q2k, sequences, k_length, rows, local=False)
    attend = prefill.prepare(q2k, problem, group, rows, tile)

    def run(*tensors: Any) -> None:
        q2k, cu_q, cu_k, _, seqused = tensors[3:8]
        row_ptr, entries = q2k.new_empty((len(q2k), rows + 1)), q2k.new_empty(q2k.shape)
        schedule(q2k, cu_q, cu_k, seqused, row_ptr, entries)
        for logs in tensors[-2:]:  # no program writes a slot that names no block
            if logs is not None:
                logs.fill_(-math.inf)
        attend(*tensors, row_ptr, entries)

    return run


@launch.prepared
def attend(
    q: Tensor, k: Tensor, v: Tensor, q2k: Tensor, cu_q: Tensor, cu_k: Tensor | None,
    page_table: Tensor | None, *others: Any, right: int, scale: float, temperature: float | None,
) -> launch.Launcher:  # fmt: skip
    """`others` are seqused, the scales and factors, and the three results."""
    from tirx_kernels.attention import merge_kernel
    from tirx_kernels.attention.addressing import strides
    from tirx_kernels.msa import decode
    from tirx_kernels.quant.formats import has_e4m3

    arch, o = launch.supported_target("msa_attention", "q", q), others[-3]
    (kv_heads, tokens, topk), sequences, paged = q2k.shape, len(cu_q) - 1, page_table is not None
    k_length = k.shape[1] if page_table is None else page_table.shape[1] * BLOCK
    group, coolness = q.shape[2] // kv_heads, None if temperature is None else 1 / temperature
    problem = (
        *map(strides, (q, k, v)), sequences, tokens, k_length, len(k), kv_heads, right,
        scale, coolness, paged, has_e4m3(arch),
    )  # fmt: skip

    if tilings.decodes(tokens, sequences):
        parts, dtype = tilings.decode_splits(kv_heads * tokens, topk, arch), torch.float32
        tile = tilings.decode_tiling(aligned(q, k, v), paged, arch)
        write_parts = decode.prepare(q2k, problem, group, parts, tile)
    else:
        parts, dtype = topk, o.dtype  # in fp32, the slots would take longer than the products
        rows = k_length // BLOCK * sequences if paged else k_length // BLOCK + sequences
        tile = tilings.prefill_tiling(aligned(q, k, v), arch)
        write_parts = _by_block(q2k, problem, group, sequences, k_length, rows, tile)

    like_o = torch.empty((parts, *o.shape), dtype=dtype, device="meta")
    like_lse = torch.empty(like_o.shape[:3], device="meta")
    merge = merge_kernel.prepare(like_o, like_lse, None, arch.sms)
    merge_logs = merge_kernel.prepare(like_o[..., :0], like_lse, None, arch.sms)

    def run(*tensors: Any) -> None:
        *inputs, o, lse, cooled = tensors
        part_o, part_lse = o.new_empty(like_o.shape, dtype=dtype), lse.new_empty(like_lse.shape)
        part_cooled = None if temperature is None else torch.empty_like(part_lse)
        write_parts(*inputs, part_o, part_lse, part_cooled)
        merge(part_o, part_lse, None, o, lse)
        if part_cooled is not None:
            merge_logs(part_o, part_cooled, None, o, cooled)

    return run
