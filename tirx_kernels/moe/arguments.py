"""The checks that this family's routing operators and layers share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tirx_kernels import launch

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
MAX_EXPERTS = 2048  # a warp holds one token's logits, or one histogram, in registers
MAX_K = 64  # loops over a token's experts are unrolled
MAX_ROWS = 2**30  # rows and pairs are counted in 32 bits


def check_beside(
    name: str, value: Tensor, shape: Sequence[int | None], dtypes: Sequence[torch.dtype],
    other_name: str, other: Tensor,
) -> None:  # fmt: skip
    """`value` is on `other`'s device and has `shape`, in which None fits any size."""
    launch.check_tensor(name, value, len(shape), dtypes)
    if value.device != other.device:
        raise ValueError(f"{name} must be on {other.device} like {other_name}, got {value.device}")
    for size, due in zip(value.shape, shape, strict=True):
        if due is not None and size != due:
            wanted = ", ".join("any" if each is None else str(each) for each in shape)
            raise ValueError(
                f"{name} must have shape ({wanted}) to go with {other_name} of shape "
                f"{tuple(other.shape)}, got {tuple(value.shape)}"
            )


def check_int(name: str, value: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, got {value}")


def check_experts(name: str, experts: int) -> None:
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"{name} must hold from 1 to {MAX_EXPERTS} experts, got {experts}")


def check_ids(ids: Tensor) -> None:
    launch.check_tensor("ids", ids, 2, (torch.int32, torch.int64))
    if not 1 <= ids.shape[1] <= MAX_K or ids.numel() > MAX_ROWS:
        raise ValueError(
            f"ids must have from 1 to {MAX_K} columns and at most {MAX_ROWS} elements, "
            f"got shape {tuple(ids.shape)}"
        )
