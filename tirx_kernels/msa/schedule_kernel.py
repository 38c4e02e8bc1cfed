"""Number the blocks of all sequences, so that attention's `inversion.py` can sort pairs by them.

A block's number is its row of the schedule: block 0 of every sequence comes first, then block 1 of
those that have one, and so on. Under a causal mask early blocks have the most readers, so this
order starts the longest rows first.

Prefill may cut the tokens into `runs`, each with rows of its own. The programs that run together
then gather the same queries, and find them in L2.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import inversion
from tirx_kernels.attention.sequences import span
from tirx_kernels.launch import ceil_div
from tirx_kernels.msa.cache import BLOCK
from tirx_kernels.msa.sequences import find_sequence, key_span

PAIRS = tl.constexpr(1024)  # of a program


@triton.jit(do_not_specialize=["sequences", "T", "Lk", "topk", "run", "R"])
@no_type_check
def msa_rows(q2k, cu_q, cu_k, seqused, rows, positions, sequences, T, Lk, topk, run, R):
    """Writes each pair's row or -1, and each token's position in its sequence."""
    tiles = tl.cdiv(T * topk, PAIRS)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    pairs = tl.program_id(0) % tiles * PAIRS + tl.arange(0, PAIRS)
    tokens = pairs // topk
    blocks = tl.load(q2k + head * T * topk + pairs, tokens < T, other=-1)
    sequence = find_sequence(cu_q, sequences, tokens)
    q_start, q_length = span(cu_q, sequence, T, True)
    _, k_length = key_span(cu_k, seqused, sequence, Lk)
    real = (tokens >= q_start) & (tokens < q_start + q_length)
    real &= (blocks >= 0) & (blocks < tl.cdiv(k_length, BLOCK))

    row = tokens // run * R
    for other in range(sequences):  # count its blocks that come before
        _start, length = key_span(cu_k, seqused, other, Lk)
        row += tl.minimum(tl.cdiv(length, BLOCK), blocks + (sequence > other).to(tl.int32))
    tl.store(rows + head * T * topk + pairs, tl.where(real, row, -1), tokens < T)
    if positions is not None:
        once = (tokens < T) & (pairs % topk == 0) & (head == 0)
        tl.store(positions + tokens, tokens - q_start, once)


def prepare(
    q2k: Tensor, sequences: int, k_length: int, rows: int, local: bool, runs: int = 1
) -> launch.Launcher:
    """The launcher takes (q2k, cu_q, cu_k, seqused, row_ptr, entries), all contiguous.

    An entry is a pair's number, or with `local` its token's position in the sequence.
    """
    heads, tokens, topk = q2k.shape
    grid = (heads * ceil_div(tokens * topk, PAIRS.value),)
    sizes = sequences, tokens, k_length, topk, ceil_div(tokens, runs), rows
    find_rows = launch.triton_launcher(msa_rows, grid, *sizes)
    invert = inversion.prepare(heads, tokens, topk, runs * rows)

    def run(
        q2k: Tensor, cu_q: Tensor, cu_k: Tensor | None, seqused: Tensor | None,
        row_ptr: Tensor, entries: Tensor,
    ) -> None:  # fmt: skip
        lists, positions = q2k.new_empty(q2k.shape), q2k.new_empty(tokens) if local else None
        find_rows(q2k, cu_q, cu_k, seqused, lists, positions)
        invert(lists, positions, row_ptr, entries)

    return run
