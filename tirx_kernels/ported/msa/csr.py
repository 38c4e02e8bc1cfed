"""To the CSR lists that MiniMax's prefill takes, and back to those of `msa_attention`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import check_beside
from tirx_kernels.launch import ceil_div
from tirx_kernels.msa import msa_schedule
from tirx_kernels.msa.arguments import INDEX
from tirx_kernels.msa.tilings import BLOCK


@dataclass(frozen=True)
class Schedule:
    """Opaque to callers. It keeps the lists by token, which spares the way back from CSR."""

    q2k: Tensor


def check_block(name: str, size: int) -> None:
    if size != BLOCK:
        raise ValueError(f"{name} must be {BLOCK}, got {size}")


def build_k2q_csr(
    q2k_indices: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, kv_block_size: int, *,
    total_k: int, max_seqlen_k: int | None = None, max_seqlen_q: int | None = None,
    total_rows: int | None = None, qhead_per_kv: int = 1, return_schedule: bool = False,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Schedule]:  # fmt: skip
    """Return (row_ptr, q_indices). Without `total_rows`, there may be empty rows at the end."""
    check_block("kv_block_size", kv_block_size)
    if total_rows is None:
        launch.check_tensor("cu_seqlens_k", cu_seqlens_k, 1, INDEX)
        total_rows = (total_k + (BLOCK - 1) * (cu_seqlens_k.shape[0] - 1)) // BLOCK
    csr = msa_schedule(q2k_indices, cu_seqlens_q, cu_seqlens_k, total_rows)
    return (*csr, Schedule(q2k_indices.clone())) if return_schedule else csr


def lists_by_token(
    q: Tensor, row_ptr: Tensor, q_indices: Tensor, topk: int, cu_q: Tensor, cu_k: Tensor
) -> Tensor:
    """The q2k from which `build_k2q_csr` made these, each list in ascending order."""
    for name, x in (("k2q_row_ptr", row_ptr), ("k2q_q_indices", q_indices)):
        launch.check_tensor(name, x, 2, INDEX)
        check_beside(name, x, (row_ptr.shape[0], x.shape[1]), INDEX, q)
    (heads, size), tokens, batch = q_indices.shape, q.shape[0], cu_q.shape[0] - 1
    q2k = q_indices.new_full((heads, tokens * topk + 1), -1)  # the last place takes the padding
    if batch > 0:
        places = torch.arange(size, dtype=torch.int32, device=q.device).repeat(heads, 1)
        # Rows are the cells of a grid [block, sequence] in which the sequence has that block.
        blocks = torch.arange(row_ptr.shape[1], device=q.device)[:, None]
        counted = (blocks < (cu_k.diff() + BLOCK - 1) // BLOCK).flatten().cumsum(0)
        cell = torch.searchsorted(
            counted, torch.searchsorted(row_ptr.contiguous(), places, right=True)
        )
        real = (places < row_ptr[:, -1:]) & (q_indices >= 0)
        token, order = torch.where(real, cu_q[cell % batch] + q_indices, tokens).sort(stable=True)
        slot = places - torch.searchsorted(token, token)
        target = torch.where((token < tokens) & (slot < topk), token * topk + slot, tokens * topk)
        q2k.scatter_(1, target, (cell // batch).int().gather(1, order))
    return torch.unflatten(q2k[:, :-1], 1, (tokens, topk))


def all_blocks(q: Tensor, k: Tensor, page_table: Tensor, max_seqlen_k: int) -> Tensor:
    """The q2k of dense attention."""
    blocks = min(ceil_div(max_seqlen_k, BLOCK), page_table.shape[1])
    return torch.arange(blocks, dtype=torch.int32, device=q.device).expand(k.shape[1], len(q), -1)
