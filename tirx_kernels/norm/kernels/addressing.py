"""The family addresses rows as the quantisers do, so that its kernels can end in theirs."""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels.quant.kernels.addressing import count_rows, launcher, load, sizes, store, tile

__all__ = ["count_rows", "launcher", "load", "row_sum", "sizes", "store", "tile"]


@triton.jit
@no_type_check
def row_sum(values):
    return tl.sum(values, 1, keep_dims=True)
