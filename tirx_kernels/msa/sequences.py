"""Which sequence a token belongs to, and where that sequence's keys lie.

Packed keys have `cu_k` [B + 1], and paged ones `seqused` [B]; the other is None. `Lk` is the rows
of a packed k, or what a row of the page table can hold. The host never reads the bounds, so they
are clamped here: wrong ones give wrong answers, but touch no other memory.
"""

from typing import no_type_check

import triton
import triton.language as tl

from tirx_kernels.attention.sequences import span


@triton.jit
@no_type_check
def find_sequence(cu_q, sequences, tokens):
    """For one token or a tile: the last sequence that starts no later, or else the first."""
    sequence, candidates = tokens * 0, sequences
    while candidates > 1:
        half = candidates // 2
        sequence += tl.where(tl.load(cu_q + sequence + half) <= tokens, half, 0)
        candidates -= half
    return sequence


@triton.jit
@no_type_check
def key_span(cu_k, seqused, sequence, Lk):
    """A sequence's first row in a packed k, and how many keys it has."""
    if seqused is None:
        start, length = span(cu_k, sequence, Lk, True)
    else:
        start, length = 0, tl.minimum(tl.maximum(tl.load(seqused + sequence), 0), Lk)
    return start, length


@triton.jit
@no_type_check
def last_key(tokens, q_end, k_length, right):
    """The last key that each token sees. `right` is 0 under a causal mask, and otherwise huge."""
    return tl.minimum(tokens - q_end + right, -1) + k_length
