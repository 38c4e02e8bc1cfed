"""Carry the state's gradient back through a sequence's chunks: scan.py in reverse.

With R = w V − erasers S, the right side of a chunk's triangular system,

    dR = inverseᵀ (scoresᵀ dO + keys dS)        dS ← decay dS + queriesᵀ dO − erasersᵀ dR

Each chunk's dR and last dS are kept. From those, the other gradients need no order among chunks.
"""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels.kda import chunks as layout
from tirx_kernels.kda.chunks import C, address, find_sequence, put, tile
from tirx_kernels.kda.scan import find_slice, load_decayed, load_state, load_tile, load_whole


@triton.jit
@no_type_check
def delta_scan_bwd(
    do, dfinal, bounds, decayed, pairs, factors, dinitial, dstates, dwritten,
    do_strides, dfinal_strides, chunks, length, heads, group, WIDE_G: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = do.dtype.element_ty
    sequence, head, values = find_slice(heads, V, BLOCK)
    batch, start, stop, origin = find_sequence(sequence, bounds, length)
    t, channels = tl.arange(0, C)[None, :], tl.arange(0, K)[None, :]

    dstate = load_state(dfinal, dfinal_strides, sequence, head, values, K)
    count = tl.cdiv(stop - start, C)
    for step in tl.range(0, count, num_stages=STAGES):
        n = count - 1 - step
        entry, rows = head.to(tl.int64) * chunks + origin + n, start + n * C + t
        dout = tl.load(address(do, do_strides, batch, rows, head, values), rows < stop, other=0.0)
        shared = (head // group).to(tl.int64) * chunks + origin + n
        queries, erasers, keys, since, erased, until = load_decayed(
            decayed, factors, entry, shared, WIDE_G, K
        )
        after = dstate.to(dtype)
        du = tl.dot(after, keys.T) * until
        du = tl.dot(dout, load_tile(pairs, 3 * entry + layout.SCORES, C), du)
        dr = tl.dot(du.to(dtype), load_tile(pairs, 3 * entry + layout.INVERSE, C))
        tl.store(dstates + entry * (V * K) + (values * K + channels), after)
        put(tile(dwritten, entry, t, values, V), dr)
        dstate *= load_whole(factors, entry, WIDE_G, K)
        dstate = tl.dot(dout if WIDE_G else (dout * since).to(dtype), queries, dstate)
        dstate = tl.dot((-dr * erased).to(dtype), erasers, dstate)
    if dinitial is not None:
        put(dinitial + ((sequence.to(tl.int64) * heads + head) * V + values) * K + channels, dstate)
