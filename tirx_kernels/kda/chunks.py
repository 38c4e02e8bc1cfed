"""Where a chunk lies: in the inputs, and in the workspace that the kernels hand each other.

Chunks are numbered through the batch, a sequence's in a row. As in attention, a packed sequence s
starts at number bounds[s] // C + s, so the host needs no lengths, and a few numbers stay unused.
The workspace has an entry for each value head and number.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import addressing
from tirx_kernels.attention.addressing import seek
from tirx_kernels.attention.sequences import find_tile, span
from tirx_kernels.kda.settings import CHUNK

C = tl.constexpr(CHUNK)
# An entry of `decayed` has three tiles [C, K]. See solve.py for these and the next. For a scalar g
# it has only the first two, as plain q and k, and serves all the value heads that share them.
QUERIES, ERASERS, KEYS = map(tl.constexpr, range(3))
# An entry of `pairs` has three tiles [C, C]. The backward adds `dpairs`, with the first two.
SCORES, OVERLAPS, INVERSE = map(tl.constexpr, range(3))
# An entry of `factors` has five rows [C], and then the whole chunk's decay [K]. The rows hold the
# inverse norms of q and k; and if they are scalars, β and the decays to the chunk's two edges.
Q_NORM, K_NORM, BETA, SINCE, UNTIL, WHOLE = map(tl.constexpr, range(6))
# An entry of `shares` has rows [C]: two parts of a scalar β's gradient, and three of a scalar g's.
DWRITE, DERASE, DSINCE, DUNTIL, DBETWEEN, SHARES = map(tl.constexpr, range(6))

# A new value of one of these must not cost a compile.
DYNAMIC = ("bounds", "sequences", "chunks", "length", "heads", "group")
CLEARING_BLOCK = 1024


def strides(x: Tensor | None) -> tuple[int, ...] | None:
    """For `address`. A gate of one number for each head has no last axis."""
    return x if x is None else addressing.strides(x if x.dim() == 4 else x[..., None])


def history_strides(history: Tensor | None) -> tuple[int | None, tuple[int, ...] | None]:
    """For states [rows, T, H, ·, ·]: the elements between rows, and one row's `strides`."""
    if history is None:
        return None, None
    return history.stride(0), addressing.strides(history)[1:]


def count_chunks(q: Tensor, bounds: Tensor | None) -> tuple[int, int]:
    """(sequences, chunk numbers)."""
    batch, length = q.shape[:2]
    if bounds is None:
        return batch, batch * launch.ceil_div(length, CHUNK)
    return len(bounds) - 1, length // CHUNK + len(bounds) - 1


@triton.jit
@no_type_check
def find_sequence(sequence, bounds, length):
    """(batch entry, first row, end of the rows, first chunk)."""
    start, count = span(bounds, sequence, length, True)
    if bounds is None:
        batch, chunk = sequence, sequence * tl.cdiv(length, C)
    else:
        batch, chunk = 0, start // C + sequence
    return batch, start, start + count, chunk


@triton.jit
@no_type_check
def find_chunk(chunk, bounds, sequences, chunks, length):
    """(batch entry, first row, end of its sequence). An unused number has no rows."""
    if bounds is None:
        sequence = chunk // tl.cdiv(length, C)
    else:
        sequence = find_tile(chunk, bounds, sequences, length, 1, chunks, True, C)[1]
    batch, start, stop, origin = find_sequence(sequence, bounds, length)
    return batch, tl.where(chunk < origin, stop, start + (chunk - origin) * C), stop


@triton.jit
@no_type_check
def address(x, strides, i, j, k, cols):
    """Of x[i, j, k, cols], with any strides. The indices broadcast."""
    return seek(x, strides, i, j, k) + tl.cast(cols, tl.int64) * strides[3]


@triton.jit
@no_type_check
def fetch(x, strides, batch, rows, head, cols, wanted):
    """x[batch, rows, head, cols] in fp32, and 0 where it is not `wanted`."""
    return tl.load(address(x, strides, batch, rows, head, cols), wanted, other=0.0).to(tl.float32)


@triton.jit
@no_type_check
def put(pointers, values, wanted=None):
    tl.store(pointers, values.to(pointers.dtype.element_ty), wanted)


@triton.jit
@no_type_check
def tile(x, index, rows, cols, WIDTH: tl.constexpr):
    """The addresses of x[index, rows, cols] in a contiguous x [.., C, WIDTH]."""
    return x + index * (C * WIDTH) + (rows * WIDTH + cols)


@triton.jit
@no_type_check
def factor_row(factors, entry, which, K: tl.constexpr):
    return factors + entry * (WHOLE * C + K) + which * C


@triton.jit
@no_type_check
def share_row(shares, entry, which):
    return shares + (entry * SHARES + which) * C


@triton.jit(do_not_specialize=["bounds", "sequences", "length", "width"])
@no_type_check
def clear_outside(x, bounds, sequences, length, width, BLOCK: tl.constexpr):
    """Zero the rows of x [1, length, width] before the first sequence and after the last."""
    start = tl.minimum(tl.maximum(tl.load(bounds), 0), length).to(tl.int64) * width
    stop = tl.minimum(tl.maximum(tl.load(bounds + sequences), 0), length).to(tl.int64) * width
    inside = tl.maximum(stop - start, 0)
    outside = length.to(tl.int64) * width - inside
    for first in range(tl.program_id(0).to(tl.int64) * BLOCK, outside, tl.num_programs(0) * BLOCK):
        places = first + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(x + tl.where(places < start, places, places + inside), 0.0, places < outside)


def prepare_clearing(x: Tensor, bounds: Tensor) -> launch.Launcher:
    """The launcher takes a contiguous `x`, and `bounds`."""
    grid = (min(launch.target(x).sms, launch.ceil_div(x.numel(), CLEARING_BLOCK)),)
    sizes = len(bounds) - 1, x.shape[1], x[0, 0].numel()
    return launch.triton_launcher(clear_outside, grid, *sizes, CLEARING_BLOCK)
