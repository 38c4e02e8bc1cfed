"""DeepGEMM's indexer calls, on `mqa_logits` and `mqa_logits_paged`. These return their result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.mla import mqa_logits, mqa_logits_paged
from tirx_kernels.mla.caches import E4M3
from tirx_kernels.ported.deepgemm.layouts import CODES, Pair

Maybe = Tensor | None
RESULTS = (torch.float32, torch.bfloat16)


def fp8_fp4_mqa_logits(
    q: Sequence[Maybe], kv: Pair, weights: Tensor, cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor, clean_logits: bool = True, max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    """`q` is (e4m3 codes, None), or like `kv` FP4 codes with four ue8m0 scales in each int32."""
    _check_result(logits_dtype)
    (codes, q_scales), (k, k_scales) = _operand("q", q, 3), _operand("kv", kv, 2)
    return mqa_logits(
        codes, k, k_scales, weights, cu_seq_len_k_start, cu_seq_len_k_end, q_scales=q_scales,
        clean_logits=clean_logits, max_keys=max_seqlen_k or None,
    ).to(logits_dtype)  # fmt: skip


def fp8_mqa_logits(
    q: Tensor, kv: Pair, weights: Tensor, cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor,
    clean_logits: bool = True, max_seqlen_k: int = 0,
) -> Tensor:  # fmt: skip
    return fp8_fp4_mqa_logits(
        (q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Maybe = None
) -> Tensor:
    """A placeholder for the paged calls, which plan their work from the shapes alone.

    It has DeepGEMM's shape, since callers copy it into a buffer of their own for CUDA graphs.
    """
    return context_lens.new_zeros((num_sms + 1, 2))


def fp8_fp4_paged_mqa_logits(
    q: Sequence[Maybe], kv_cache: Tensor, weights: Tensor, context_lens: Tensor,
    block_table: Tensor, schedule_meta: object, max_context_len: int, clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32, indices: Maybe = None,
) -> Tensor:  # fmt: skip
    """`context_lens` is [B, n], or [B] for the last token, with one key fewer for each before."""
    _check_result(logits_dtype)
    codes, q_scales = _operand("q", q, 4)
    if isinstance(context_lens, Tensor) and context_lens.dim() == 1:
        steps = torch.arange(1 - codes.shape[1], 1, dtype=torch.int32, device=context_lens.device)
        context_lens = context_lens[:, None] + steps
    return mqa_logits_paged(
        codes, kv_cache, weights, context_lens, block_table, max_context_len,
        q_scales=q_scales, clean_logits=clean_logits,
    ).to(logits_dtype)  # fmt: skip


def fp8_paged_mqa_logits(
    q: Tensor, kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_table: Tensor,
    schedule_meta: object, max_context_len: int, clean_logits: bool = False, indices: Maybe = None,
) -> Tensor:  # fmt: skip
    return fp8_fp4_paged_mqa_logits(
        (q, None), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len,
        clean_logits,
    )  # fmt: skip


def _check_result(dtype: torch.dtype) -> None:
    if dtype not in RESULTS:
        raise TypeError(f"logits_dtype must be torch.float32 or torch.bfloat16, got {dtype}")


def _operand(name: str, pair: Any, rank: int) -> tuple[Tensor, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (codes, scales), got {type(pair).__name__}")
    codes, scales = pair
    launch.check_tensor(f"{name}'s codes", codes, rank, CODES)
    if codes.dtype == E4M3:
        return codes, scales
    launch.check_tensor(f"{name}'s scales", scales, rank - 1, (torch.int32,))
    return codes.view(torch.uint8), scales.unsqueeze(-1).view(torch.uint8)
