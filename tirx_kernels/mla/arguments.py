"""The checks that the operators of latent attention share."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import MAX_SCALAR, check_beside
from tirx_kernels.mla import caches

INDEX = (torch.int32,)


def check_shape(
    name: str, value: Any, shape: tuple[int | str, ...], dtypes: tuple[torch.dtype, ...], q: Tensor
) -> None:
    """Check a tensor on q's device. A string in `shape` names an axis of any size."""
    launch.check_tensor(name, value, len(shape), dtypes)
    for got, size in zip(value.shape, shape, strict=True):
        if not isinstance(size, str) and got != size:
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"{name} must have shape [{wanted}], got {tuple(value.shape)}")
    if value.device != q.device:
        raise ValueError(f"{name} must be on {q.device} like q, got {value.device}")


def check_queries(q: Tensor, rank: int, dtypes: tuple[torch.dtype, ...]) -> None:
    launch.check_tensor("q", q, rank, dtypes)
    if q.shape[-1] not in caches.WIDTHS:
        raise ValueError(f"q's head size must be 512 or 576, got shape {tuple(q.shape)}")


def check_cache(name: str, cache: Tensor, q: Tensor) -> None:
    launch.check_tensor(name, cache, 4, (q.dtype, *caches.BYTES))
    packed = cache.dtype in caches.BYTES
    if packed and q.dtype != torch.bfloat16:
        raise TypeError(f"q must be torch.bfloat16 when {name} is FP8, got {q.dtype}")
    width = caches.PACKED_BYTES[q.shape[-1]] if packed else q.shape[-1]
    check_shape(name, cache, ("pages", "page size", 1, width), (cache.dtype,), q)


def check_lengths(name: str, lengths: Tensor | None, q: Tensor) -> None:
    if lengths is not None:
        check_beside(name, lengths, (q.shape[0],), INDEX, q)


def factor(name: str, value: Any, default: float) -> float:
    if value is None:
        return default
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not abs(value) <= MAX_SCALAR:
        raise ValueError(f"{name} must be finite in fp32, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value
