"""MiniMax's three attention calls. Each returns `out`, or on request its LSEs too."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import DTYPES, check_beside
from tirx_kernels.launch import ceil_div
from tirx_kernels.msa import msa_attention
from tirx_kernels.msa.arguments import E4M3, INDEX, NVFP4, SCALES_PER_ROW, check_bounds
from tirx_kernels.ported.msa import csr

# These only tune a kernel, choose a precision within it, or lend it room.
HINTS = ("partial_dtype", "qk_dtype", "pv_dtype", "usable_SM_count", "O_partial", "LSE_partial")


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if name == "output_scale" and value is not None:
            raise ValueError(
                f"{name} is not supported and must be None, got {type(value).__name__}"
            )
        if name not in (*HINTS, "output_scale"):
            raise TypeError(f"got an unexpected keyword argument {name!r}")


def _prefill(
    q: Tensor, k: Tensor, v: Tensor, row_ptr: Tensor, q_indices: Tensor, topk: int,
    scales: dict[str, Any], *, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, blk_kv: int = 128, causal: bool = False,
    softmax_scale: float | None = None, lse_temperature_scale: float = 1.0,
    return_temperature_lse: bool = False, return_softmax_lse: bool = False,
    page_table: Tensor | None = None, seqused_k: Tensor | None = None,
    schedule: csr.Schedule | None = None, out: Tensor | None = None, **more: object,
) -> Any:  # fmt: skip
    _refuse(**more)
    csr.check_block("blk_kv", blk_kv)
    launch.check_tensor("q", q, 3, (*DTYPES, E4M3))
    check_bounds("cu_seqlens_q", cu_seqlens_q, None, q)
    check_bounds("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0], q)
    if return_temperature_lse and not return_softmax_lse:
        raise ValueError("return_temperature_lse=True needs return_softmax_lse=True")
    if out is not None:
        check_beside("out", out, q.shape, (torch.bfloat16 if q.dtype == E4M3 else q.dtype,), q)
    if schedule is None:
        q2k = csr.lists_by_token(q, row_ptr, q_indices, topk, cu_seqlens_q, cu_seqlens_k)
    elif isinstance(schedule, csr.Schedule):
        q2k = schedule.q2k
    else:
        raise TypeError(f"schedule must come from build_k2q_csr, got {type(schedule).__name__}")
    if page_table is not None and seqused_k is None:
        seqused_k = cu_seqlens_k.diff()
    result = msa_attention(
        q, k, v, q2k, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k if page_table is None else None,
        page_table=page_table, seqused_k=seqused_k, causal=bool(causal), scale=softmax_scale,
        return_lse=return_softmax_lse,
        temperature=lse_temperature_scale if return_temperature_lse else None, **scales,
    )  # fmt: skip
    if out is None:
        return result
    return (out.copy_(result[0]), *result[1:]) if return_softmax_lse else out.copy_(result)


def sparse_atten_func(
    q: Tensor, k: Tensor, v: Tensor, k2q_row_ptr: Tensor, k2q_q_indices: Tensor, topK: int,
    **options: Any,
) -> Any:  # fmt: skip
    """Prefill over the lists of `build_k2q_csr`.

    It needs `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`, and takes `blk_kv`,
    `causal` (False by default), `softmax_scale`, `return_softmax_lse`, `return_temperature_lse`,
    `lse_temperature_scale`, `page_table`, `seqused_k`, `schedule` and `out`.
    """
    return _prefill(q, k, v, k2q_row_ptr, k2q_q_indices, topK, {}, **options)


def _flat_scales(name: str, scales: Tensor, codes: Tensor) -> Tensor:
    """They come as a matrix of bytes, which may have rows to spare."""
    launch.check_tensor(name, scales, 2, (torch.uint8, E4M3))
    rows = ceil_div(codes.shape[:-1].numel(), 128) * 128
    if scales.shape[0] < rows or scales.shape[1] != SCALES_PER_ROW:
        raise ValueError(
            f"{name} must have {SCALES_PER_ROW} columns and at least {rows} rows, "
            f"got shape {tuple(scales.shape)}"
        )
    return scales[:rows].flatten().view(E4M3)


def sparse_atten_nvfp4_kv_func(
    q: Tensor, k: Tensor, v: Tensor, k_scale_128x4: Tensor, v_scale_128x4: Tensor,
    k_global_scale: Tensor | None, v_global_scale: Tensor | None,
    k2q_row_ptr: Tensor, k2q_q_indices: Tensor, topK: int, **options: Any,
) -> Any:  # fmt: skip
    """`sparse_atten_func` for nvfp4 keys and values, each a code · its scale · the global scale."""
    for name, codes in (("k", k), ("v", v)):
        launch.check_tensor(name, codes, 3 if options.get("page_table") is None else 4, (NVFP4,))
    scales = {
        "k_scales": _flat_scales("k_scale_128x4", k_scale_128x4, k),
        "v_scales": _flat_scales("v_scale_128x4", v_scale_128x4, v),
        "k_factor": k_global_scale,
        "v_factor": v_global_scale,
    }
    return _prefill(q, k, v, k2q_row_ptr, k2q_q_indices, topK, scales, **options)


def sparse_decode_atten_func(
    q: Tensor, k: Tensor, v: Tensor, q2k_indices: Tensor | None = None, *,
    page_table: Tensor, seqused_k: Tensor, seqlen_q: int, max_seqlen_k: int, blk_kv: int = 128,
    causal: bool = True, softmax_scale: float | None = None, return_softmax_lse: bool = False,
    schedule: object = None, **more: object,
) -> Any:  # fmt: skip
    """Decode q [B · seqlen_q, Hq, 128] over paged keys: all of them, if there are no indices."""
    _refuse(**more)
    csr.check_block("blk_kv", blk_kv)
    launch.check_tensor("q", q, 3, (*DTYPES, E4M3))
    launch.check_tensor("k", k, 4, (*DTYPES, E4M3))
    launch.check_tensor("page_table", page_table, 2, INDEX)
    batch = page_table.shape[0]
    if q.shape[0] != batch * seqlen_q:
        raise ValueError(
            f"q must have seqlen_q = {seqlen_q} tokens for each of page_table's {batch} rows, "
            f"got shape {tuple(q.shape)}"
        )
    q2k = csr.all_blocks(q, k, page_table, max_seqlen_k) if q2k_indices is None else q2k_indices
    cu_seqlens_q = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * seqlen_q
    return msa_attention(
        q, k, v, q2k, cu_seqlens_q=cu_seqlens_q, page_table=page_table, seqused_k=seqused_k,
        causal=bool(causal), scale=softmax_scale, return_lse=return_softmax_lse,
    )  # fmt: skip
