"""Carry the state through a sequence's chunks, and write the outputs on the way.

    U = inverse (w V − erasers S)      O = queries S + scores U      S ← decay S + keysᵀ U

Everything is transposed here, with the value's channels as rows. Rows never mix, so programs share
them out. And the left operand of each product is then the result of an earlier one, which stays in
registers, while the right one comes from solve.py and can be fetched chunks ahead. A scalar decay
is a factor on each token, which is a column of a result or of a left operand.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.kda import chunks as layout
from tirx_kernels.kda import maps
from tirx_kernels.kda.chunks import C, address, factor_row, fetch, find_sequence, put, tile
from tirx_kernels.kda.settings import Inputs, Settings
from tirx_kernels.kda.tilings import Tiling


@triton.jit
@no_type_check
def find_slice(heads, V: tl.constexpr, BLOCK: tl.constexpr):
    """(sequence, head, rows of its state). The slices of a head run together, and share L2."""
    state, part = tl.program_id(0) // (V // BLOCK), tl.program_id(0) % (V // BLOCK)
    return state // heads, state % heads, part * BLOCK + tl.arange(0, BLOCK)[:, None]


@triton.jit
@no_type_check
def load_state(x, strides, sequence, head, values, K: tl.constexpr):
    """Zeros if x is None."""
    state = tl.zeros((values.shape[0], K), tl.float32)
    if x is not None:
        pointers = address(x, strides, sequence, head, values, tl.arange(0, K)[None, :])
        state = tl.load(pointers).to(tl.float32)
    return state


@triton.jit
@no_type_check
def load_tile(x, index, WIDTH: tl.constexpr):
    return tl.load(tile(x, index, tl.arange(0, C)[:, None], tl.arange(0, WIDTH)[None, :], WIDTH))


@triton.jit
@no_type_check
def load_decayed(decayed, factors, entry, shared, WIDE_G: tl.constexpr, K: tl.constexpr):
    """queries, erasers and keys, and for each a row of factors that it still lacks."""
    if WIDE_G:
        queries = load_tile(decayed, 3 * entry + layout.QUERIES, K)
        erasers = load_tile(decayed, 3 * entry + layout.ERASERS, K)
        keys = load_tile(decayed, 3 * entry + layout.KEYS, K)
        since, erased, until = 1.0, 1.0, 1.0
    else:
        t = tl.arange(0, C)[None, :]
        queries = load_tile(decayed, 2 * shared + layout.QUERIES, K)
        erasers = load_tile(decayed, 2 * shared + layout.ERASERS, K)
        keys = erasers
        since = tl.load(factor_row(factors, entry, layout.SINCE, K) + t)
        erased = since * tl.load(factor_row(factors, entry, layout.BETA, K) + t)
        until = tl.load(factor_row(factors, entry, layout.UNTIL, K) + t)
    return queries, erasers, keys, since, erased, until


@triton.jit
@no_type_check
def load_whole(factors, entry, WIDE_G: tl.constexpr, K: tl.constexpr):
    """The decay through a whole chunk. A scalar one takes a thread one load, and a row sixteen."""
    channels = tl.arange(0, K)[None, :] if WIDE_G else 0
    return tl.load(factor_row(factors, entry, layout.WHOLE, K) + channels)


@triton.jit(do_not_specialize=layout.DYNAMIC)
@no_type_check
def delta_scan(
    v, w, initial, bounds, decayed, pairs, factors, o, final, states, updates,
    v_strides, w_strides, initial_strides, chunks, length, heads, group,
    LOGITS: tl.constexpr, WIDE_G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes `o` and `final`, or for the backward each chunk's first state and its U."""
    dtype: tl.constexpr = v.dtype.element_ty
    sequence, head, values = find_slice(heads, V, BLOCK)
    batch, start, stop, origin = find_sequence(sequence, bounds, length)
    t, channels = tl.arange(0, C)[None, :], tl.arange(0, K)[None, :]
    identity = tl.where(tl.arange(0, C)[:, None] == t, 1.0, 0.0).to(dtype)

    state = load_state(initial, initial_strides, sequence, head, values, K)
    for n in tl.range(0, tl.cdiv(stop - start, C), num_stages=STAGES):
        entry, rows = head.to(tl.int64) * chunks + origin + n, start + n * C + t
        given = tl.load(address(v, v_strides, batch, rows, head, values), rows < stop, other=0.0)
        written = tl.dot(given, identity)  # Triton copies 16-bit tiles ahead only for a product
        if w is None:
            written *= tl.load(factor_row(factors, entry, layout.BETA, K) + t)
        else:
            gate = fetch(w, w_strides, batch, rows, head, values, rows < stop)
            written *= maps.strength(gate, LOGITS)
        shared = (head // group).to(tl.int64) * chunks + origin + n
        queries, erasers, keys, since, erased, until = load_decayed(
            decayed, factors, entry, shared, WIDE_G, K
        )
        before = state.to(dtype)
        written -= tl.dot(before, erasers.T) * erased
        u = tl.dot(written.to(dtype), load_tile(pairs, 3 * entry + layout.INVERSE, C).T)
        if o is None:
            tl.store(states + entry * (V * K) + (values * K + channels), before)
            put(tile(updates, entry, t, values, V), u)
        else:
            out = tl.dot(before, queries.T) * since
            out = tl.dot(u.to(dtype), load_tile(pairs, 3 * entry + layout.SCORES, C).T, out)
            tokens = tl.cast(batch, tl.int64) * length + rows
            put(o + (tokens * heads + head) * V + values, out, rows < stop)
        state *= load_whole(factors, entry, WIDE_G, K)
        state = tl.dot((u * until).to(dtype), keys, state)
    if final is not None:
        tl.store(
            final + ((sequence.to(tl.int64) * heads + head) * V + values) * K + channels, state
        )


def prepare(
    x: Inputs, bounds: Tensor | None, settings: Settings, tiling: Tiling
) -> launch.Launcher:
    """The launcher takes the kernel's tensors, from `v` to `updates`."""
    (sequences, chunks), (_, length, heads, width) = layout.count_chunks(x.q, bounds), x.v.shape
    return launch.triton_launcher(
        delta_scan, (sequences * heads * width // tiling.block,),
        *map(layout.strides, (x.v, x.w, x.initial_state)), chunks, length, heads,
        heads // x.q.shape[2], settings.beta_is_logit and x.w is not None, x.g.dim() == 4,
        x.q.shape[3], width, tiling.block, tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
