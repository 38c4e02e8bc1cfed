"""The checks that everything which quantises or dequantises shares."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.quant import storage

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BLOCKS = ((1, 128), (128, 128), (128, 1))


def check_rank(name: str, value: Tensor, least: int, dtypes: Sequence[torch.dtype]) -> None:
    launch.check_tensor(name, value, value.dim() if isinstance(value, Tensor) else least, dtypes)
    if value.dim() < least:
        raise ValueError(
            f"{name} must have {least} or more dimensions, got shape {tuple(value.shape)}"
        )


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} must be on {other.device} like {other_name}, got {value.device}")


def check_shape(name: str, value: Tensor, shape: Sequence[int], reason: str) -> None:
    if value.shape != tuple(shape):
        raise ValueError(
            f"{name} must have shape {tuple(shape)} {reason}, got {tuple(value.shape)}"
        )


def block_format(block: Sequence[int]) -> str:
    block = tuple(block) if isinstance(block, list) else block
    check_choice("block", block, BLOCKS)
    return f"fp8_{block[0]}x{block[1]}"


def check_width(width: int, format: str) -> None:
    if width % storage.FORMATS[format].per_byte:
        raise ValueError(
            f"x must give an even number of values a row, since {format} packs two in a byte, "
            f"got {width}"
        )


def check_global_scale(name: str, value: Tensor | None, other_name: str, other: Tensor) -> None:
    """None, one number, or one for each matrix of `other`."""
    if value is None:
        return
    check_rank(name, value, 0, (torch.float32,))
    check_device(name, value, other_name, other)
    if value.numel() != 1 and value.shape != other.shape[:-2]:
        raise ValueError(
            f"{name} must have one element, or shape {tuple(other.shape[:-2])} for one a matrix "
            f"of {other_name}, got shape {tuple(value.shape)}"
        )
