"""`msa_schedule`: its checks, and its registration with PyTorch."""

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.settings import UNBOUNDED
from tirx_kernels.msa import arguments
from tirx_kernels.msa.tilings import BLOCK

MAX_ROWS = UNBOUNDED // BLOCK


def msa_schedule(
    q2k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """Invert each token's list of blocks into each block's list of tokens, in CSR form.

    `q2k` is int32 [Hkv, T, topk], as in `msa_attention`. `rows` is the number of 128-token blocks
    in all sequences, Σ ⌈Lk / 128⌉, or more. Rows go block 0 of every sequence, then block 1 of
    those that have one, and so on.

    Returns `row_ptr` [Hkv, rows + 1] and `q_indices` [Hkv, T · topk]. The latter holds positions
    within a sequence, ascending in each row, and then -1.
    """
    arguments.check_lists(q2k)
    arguments.check_bounds("cu_seqlens_q", cu_seqlens_q, None, q2k)
    arguments.check_bounds("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0], q2k)
    if isinstance(rows, bool) or not isinstance(rows, (int, torch.SymInt)):
        raise TypeError(f"rows must be an int, got {type(rows).__name__}")
    if not 0 <= rows <= MAX_ROWS:
        raise ValueError(f"rows must be from 0 to {MAX_ROWS}, got {rows}")
    row_ptr, q_indices = _msa_schedule(q2k, cu_seqlens_q, cu_seqlens_k, rows)
    return row_ptr, q_indices


@launch.prepared
def _invert(
    q2k: Tensor, cu_q: Tensor, cu_k: Tensor, seqused: None, row_ptr: Tensor, q_indices: Tensor
) -> launch.Launcher:
    from tirx_kernels.msa import schedule_kernel

    return schedule_kernel.prepare(q2k, len(cu_q) - 1, UNBOUNDED, row_ptr.shape[1] - 1, local=True)


def _allocate(q2k: Tensor, cu_q: Tensor, cu_k: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    heads, tokens, topk = q2k.shape
    return q2k.new_empty((heads, rows + 1)), q2k.new_empty((heads, tokens * topk))


def _run(q2k: Tensor, cu_q: Tensor, cu_k: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    row_ptr, q_indices = _allocate(q2k, cu_q, cu_k, rows)
    if not (q2k.numel() and rows and len(cu_q) > 1):
        return row_ptr.zero_(), q_indices.fill_(-1)
    _invert(q2k.contiguous(), cu_q.contiguous(), cu_k.contiguous(), None, row_ptr, q_indices)
    return row_ptr, q_indices


_msa_schedule = launch.register(
    "msa_schedule(Tensor q2k, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt rows) "
    "-> (Tensor, Tensor)",
    _run,
    _allocate,
)
