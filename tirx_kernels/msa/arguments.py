"""The checks that this family's operators make before they launch anything."""

import math
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import DTYPES, check_beside
from tirx_kernels.attention.settings import UNBOUNDED
from tirx_kernels.launch import ceil_div
from tirx_kernels.msa.tilings import BLOCK, MAX_GROUP, WIDTH

E4M3, NVFP4 = torch.float8_e4m3fn, torch.uint8
INDEX = (torch.int32,)
SCALES_PER_ROW = WIDTH // 16
TEMPERATURES = 1e-6, 1e6  # well within what keeps S / τ finite and 1 / τ above zero in fp32


def check_lists(q2k: Tensor) -> None:
    launch.check_tensor("q2k", q2k, 3, INDEX)
    if q2k.shape[1] * q2k.shape[2] >= UNBOUNDED:
        raise ValueError(
            f"q2k must hold fewer than {UNBOUNDED} ids a head, got shape {tuple(q2k.shape)}"
        )


def check_bounds(name: str, bounds: Any, size: int | None, beside: Tensor) -> None:
    """`size` is None where these bounds are the ones that give the number of sequences."""
    launch.check_tensor(name, bounds, 1, INDEX)
    size = max(bounds.shape[0], 1) if size is None else size
    if bounds.shape[0] != size:
        raise ValueError(f"{name} must have shape ({size},), got {tuple(bounds.shape)}")
    if bounds.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device} like the others, got {bounds.device}")


def check_operands(q: Tensor, k: Tensor, v: Tensor, q2k: Tensor, paged: bool) -> None:
    launch.check_tensor("q", q, 3, (*DTYPES, E4M3))
    if q.shape[2] != WIDTH:
        raise ValueError(f"q's head size must be {WIDTH}, got shape {tuple(q.shape)}")
    if isinstance(k, Tensor) and k.dim() == (3 if paged else 4):
        raise ValueError(
            f"k must be [total, Hkv, D], or [pages, Hkv, {BLOCK}, D] with a page_table; "
            f"got shape {tuple(k.shape)} {'with' if paged else 'without'} one"
        )
    wide = torch.bfloat16 if q.dtype == E4M3 else q.dtype
    launch.check_tensor("k", k, 4 if paged else 3, (wide, E4M3, NVFP4))
    row = (BLOCK,) * paged + (WIDTH // 2 if k.dtype == NVFP4 else WIDTH,)
    check_beside("k", k, (*k.shape[:2], *row), (k.dtype,), q)
    check_beside("v", v, k.shape, (k.dtype,), q)
    heads, kv_heads = q.shape[1], k.shape[1]
    if not kv_heads or heads % kv_heads or heads > MAX_GROUP * kv_heads:
        raise ValueError(
            f"q must have up to {MAX_GROUP} heads for each of k's {kv_heads}, "
            f"got {heads} in shape {tuple(q.shape)}"
        )
    check_lists(q2k)
    check_beside("q2k", q2k, (kv_heads, q.shape[0], q2k.shape[2]), INDEX, q)


def check_sequences(
    k: Tensor, q2k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    page_table: Tensor | None, seqused_k: Tensor | None,
) -> None:  # fmt: skip
    check_bounds("cu_seqlens_q", cu_seqlens_q, None, q2k)
    batch = cu_seqlens_q.shape[0] - 1
    if (page_table is None) == (cu_seqlens_k is None) or (page_table is None) != (
        seqused_k is None
    ):
        raise ValueError("pass cu_seqlens_k for packed keys, or else page_table and seqused_k")
    if page_table is None:
        check_bounds("cu_seqlens_k", cu_seqlens_k, batch + 1, q2k)
    else:
        check_bounds("seqused_k", seqused_k, batch, q2k)
        launch.check_tensor("page_table", page_table, 2, INDEX)
        check_beside("page_table", page_table, (batch, page_table.shape[1]), INDEX, q2k)
    keys = k.shape[0] if page_table is None else page_table.shape[1] * BLOCK
    if keys >= UNBOUNDED:
        name = "k" if page_table is None else "a row of page_table"
        raise ValueError(f"{name} must hold fewer than {UNBOUNDED} keys, got {keys}")


def check_scales(
    name: str, x: Tensor, scales: Tensor | None, factor: Tensor | None, q: Tensor
) -> None:
    if (scales is None) == (x.dtype == NVFP4):
        raise ValueError(
            f"{name}_scales must be given if {name} is nvfp4 ({NVFP4}), and only then; "
            f"got {name} in {x.dtype} {'without' if scales is None else 'with'} them"
        )
    if scales is not None:
        size = ceil_div(math.prod(x.shape[:-1]), 128) * 128 * SCALES_PER_ROW
        check_beside(f"{name}_scales", scales, (size,), (E4M3,), q)
    if factor is not None:
        shape = (1,) if isinstance(factor, Tensor) and factor.dim() else ()
        check_beside(f"{name}_factor", factor, shape, (torch.float32,), q)


def check_temperature(temperature: float | None, return_lse: bool) -> None:
    if temperature is None:
        return
    if not isinstance(temperature, (int, float)):
        raise TypeError(f"temperature must be a Python number, got {type(temperature).__name__}")
    if not TEMPERATURES[0] <= temperature <= TEMPERATURES[1]:
        raise ValueError(
            f"temperature must be from {TEMPERATURES[0]} to {TEMPERATURES[1]}, got {temperature}"
        )
    if not return_lse:
        raise ValueError("temperature only adds a second LSE, so it needs return_lse=True")
