"""`csa_compress`: its checks and its registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import DTYPES
from tirx_kernels.mla.arguments import INDEX, flag

MAX_RATIO = 128  # a block's tokens are the rows of one tile


def csa_compress(
    kv: Tensor, score: Tensor, ape: Tensor, cu_seqlens: Tensor, *, overlap: bool = True
) -> Tensor:
    """Pool each block of r tokens into one row, with a softmax for every feature.

    out[j] = Σ_t softmax_t(score[t, j] + ape[t % r, j]) · kv[t, j], where kv and score are [T, d]
    and `ape` is fp32 [r, d]. With `overlap` all three are 2d wide, and one softmax spans the first
    halves of the block before and the second halves of this one.

    Blocks start anew in each sequence of `cu_seqlens`, and a tail of fewer than r is dropped.
    The result is [T // r, d]: the sequences' rows one after another, and then zeros.
    """
    launch.check_tensor("kv", kv, 2, DTYPES)
    launch.check_tensor("score", score, 2, (kv.dtype,))
    launch.check_tensor("ape", ape, 2, (torch.float32,))
    launch.check_tensor("cu_seqlens", cu_seqlens, 1, INDEX)
    for name, x in (("score", score), ("ape", ape), ("cu_seqlens", cu_seqlens)):
        if x.device != kv.device:
            raise ValueError(f"{name} must be on {kv.device} like kv, got {x.device}")
    if score.shape != kv.shape:
        raise ValueError(
            f"score must have shape {tuple(kv.shape)} like kv, got {tuple(score.shape)}"
        )
    if ape.shape[1] != kv.shape[1] or not 0 < ape.shape[0] <= MAX_RATIO:
        raise ValueError(
            f"ape must have shape [r, {kv.shape[1]}] with r from 1 to {MAX_RATIO}, "
            f"got {tuple(ape.shape)}"
        )
    if flag("overlap", overlap) and kv.shape[1] % 2:
        raise ValueError(f"with overlap, kv's width must be even, got shape {tuple(kv.shape)}")
    out: Tensor = _csa_compress(kv, score, ape, cu_seqlens, overlap)
    return out


@launch.prepared
def _compress(*tensors: Any, overlap: bool) -> launch.Launcher:
    from tirx_kernels.mla import compress_kernel

    return compress_kernel.prepare(*tensors, overlap=overlap)


def _allocate(kv: Tensor, score: Tensor, ape: Tensor, cu_seqlens: Tensor, overlap: bool) -> Tensor:
    return kv.new_empty((kv.shape[0] // ape.shape[0], kv.shape[1] // (1 + overlap)))


def _run(*args: Any) -> Tensor:
    out = _allocate(*args)
    if out.numel():
        _compress(*args[:4], out, overlap=args[4])
    return out


_csa_compress = launch.register(
    "csa_compress(Tensor kv, Tensor score, Tensor ape, Tensor cu_seqlens, bool overlap) -> Tensor",
    _run,
    _allocate,
)
