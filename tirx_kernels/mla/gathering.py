"""Pieces of kernels that pick latent rows out of a cache, whatever form they are stored in.

A row is 512 or 576 features wide. Tiles are powers of two, so it comes as two: `latent` and `rope`.
Rows that are not `live` are never read, and are zeros: they may hold NaN, which a weight of 0 would
not remove.
"""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels.mla import caches
from tirx_kernels.quant import formats

LATENT, ROPE = tl.constexpr(caches.LATENT), tl.constexpr(caches.ROPE)
V32_RUN, V4_RUN = tl.constexpr(caches.V32_RUN), tl.constexpr(caches.V4_RUN)
V32_ROPE_AT = tl.constexpr(caches.V32_BYTES - 2 * caches.ROPE)
V4_CODES = tl.constexpr(caches.LATENT - caches.ROPE)
V4_ROW_BYTES = tl.constexpr(caches.V4_ROW_BYTES)
V4_SCALE_BYTES = tl.constexpr(caches.V4_SCALE_BYTES)


@triton.jit
@no_type_check
def count(lengths, step, entry, less, slots):
    """How many of its `slots` an entry uses: all, or `less` fewer than its length says."""
    used = slots
    if lengths is not None:
        used = tl.minimum(tl.maximum(tl.load(lengths + entry * step), less) - less, slots)
    return used


@triton.jit
@no_type_check
def load(rows, step, live, FIRST: tl.constexpr, WIDTH: tl.constexpr):
    """WIDTH elements from element FIRST, of each of the rows that start at the addresses `rows`."""
    cols = FIRST + tl.arange(0, WIDTH).to(tl.int64)
    return tl.load(rows[:, None] + cols[None, :] * step, live[:, None], other=0)


@triton.jit
@no_type_check
def _scaled_runs(codes, scales, NATIVE: tl.constexpr):
    values = formats.decode_e4m3(codes, NATIVE).to(tl.float32)
    return (values * scales[:, :, None]).to(tl.bfloat16)


@triton.jit
@no_type_check
def latent(rows, step, live, row, page_size, FORMAT: tl.constexpr, NATIVE: tl.constexpr):
    """The first 512 features, as a 16-bit tile. `row` is each one's place in its page."""
    if FORMAT == "plain":
        tile = load(rows, step, live, 0, LATENT)
    elif FORMAT == "e4m3":
        tile = formats.decode_e4m3(load(rows, step, live, 0, LATENT), NATIVE).to(tl.bfloat16)
    elif FORMAT == "v32":
        codes = load(rows, 1, live, 0, LATENT)
        words = (rows + LATENT).to(tl.pointer_type(tl.float32))
        scales = load(words, 1, live, 0, LATENT // V32_RUN)
        runs = tl.reshape(codes, (rows.shape[0], LATENT // V32_RUN, V32_RUN))
        tile = tl.reshape(_scaled_runs(runs, scales, NATIVE), codes.shape)
    else:  # the last run is not codes, but twice as many bytes of bf16
        codes = load(rows, 1, live, 0, LATENT)
        octets = rows + (tl.cast(page_size - row, tl.int64) * V4_ROW_BYTES + row * V4_SCALE_BYTES)
        # Triton loads ahead only what each thread takes 4 bytes of, so a scale comes in its word.
        run = tl.arange(0, V4_SCALE_BYTES)[None, :]
        words = tl.load(octets.to(tl.pointer_type(tl.int32))[:, None] + run // 4, live[:, None], 0)
        scales = formats.decode_ue8m0((words >> run % 4 * 8) & 255)
        runs = tl.reshape(codes, (rows.shape[0], LATENT // V4_RUN, V4_RUN))
        last = load((rows + V4_CODES).to(tl.pointer_type(tl.bfloat16)), 1, live, 0, V4_RUN)
        coded = run[:, :, None] < V4_CODES // V4_RUN
        runs = tl.where(coded, _scaled_runs(runs, scales, NATIVE), last[:, None, :])
        tile = tl.reshape(runs, codes.shape)
    return tile


@triton.jit
@no_type_check
def rope(rows, step, live, FORMAT: tl.constexpr):
    """The 64 features after those."""
    if FORMAT == "v32":
        tile = load((rows + V32_ROPE_AT).to(tl.pointer_type(tl.bfloat16)), 1, live, 0, ROPE)
    else:
        tile = load(rows, step, live, LATENT, ROPE)
    return tile
