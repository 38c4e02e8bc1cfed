"""Turn the columns that top-k chose into places in a KV cache, and pad short rows with -1."""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe.kernels.chain import await_previous, can_chain
from tirx_kernels.moe.topk_keys import length_of

BLOCK = 256


@triton.jit(do_not_specialize=["pieces", "k", "width", "batches", "table_width", "batch_stride"])
@no_type_check
def topk_transform(
    indices, lengths, offsets, page_table, row_to_batch, pieces, k, width,
    batches, table_width, batch_stride, col_stride, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Works in place. Either `offsets` or `page_table` is None."""
    await_previous(CHAINED)
    row = (tl.program_id(0) // pieces).to(tl.int64)
    slots = tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)
    chosen = slots < tl.minimum(k, length_of(lengths, row, width))
    cols = tl.load(indices + row * k + slots, chosen, other=0)
    if offsets is not None:
        places = tl.where(chosen, cols + tl.load(offsets + row), -1)
    else:
        batch = row
        if row_to_batch is not None:
            batch = tl.load(row_to_batch + row).to(tl.int64)
        listed = chosen & (cols < table_width) & (batch >= 0) & (batch < batches)
        entries = page_table + batch * batch_stride + cols.to(tl.int64) * col_stride
        places = tl.load(entries, listed, other=-1)
    tl.store(indices + row * k + slots, places, slots < k)


def prepare(indices: Tensor, page_table: Tensor | None, width: int) -> launch.Launcher:
    rows, k = indices.shape
    pieces = launch.ceil_div(k, BLOCK)
    table = (0, 0, 0, 1) if page_table is None else (*page_table.shape, *page_table.stride())
    chained = can_chain(indices)
    return launch.triton_launcher(
        topk_transform, (rows * pieces,), pieces, k, width, *table, BLOCK, chained,
        launch_pdl=chained,
    )  # fmt: skip
