"""Which rows belong to which group, worked out on the device."""

import torch
from torch import Tensor

from tirx_kernels.gemm.grouped.problem import ALIGNMENT, Grouping


def in_a_group(grouping: Grouping, bounds: Tensor, n_rows: int, groups: int) -> Tensor:
    """A mask [n_rows], or [G, n_rows] for the masked form."""
    if grouping == "ids":
        return (bounds >= 0) & (bounds < groups)
    rows = torch.arange(n_rows, dtype=bounds.dtype, device=bounds.device)
    if grouping == "masked":
        return rows < bounds[:, None]
    # A row is padding if the next group to end does not start until after it.
    following = torch.searchsorted(bounds, rows, right=True)
    before = torch.nn.functional.pad(bounds, (1, 0))[following]
    return (following < bounds.shape[0]) & (rows // ALIGNMENT * ALIGNMENT >= before)


def ends_of(ids: Tensor, groups: int) -> Tensor:
    """The row after each group's last, or 0 if it has none."""
    after = torch.arange(1, ids.shape[0] + 1, dtype=ids.dtype, device=ids.device)
    owners = torch.where((ids >= 0) & (ids < groups), ids, groups).long()
    return ids.new_zeros(groups + 1).scatter_reduce(0, owners, after, "amax")[:groups]
