"""A few tokens of the delta rule, one by one, on a pool of states.

Rows of a state [V, K] never mix. So one warp takes a few, keeps them in registers through all the
tokens, and needs no barrier: the pool is read once, and that and the writes are the whole cost.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.sequences import span
from tirx_kernels.kda import maps
from tirx_kernels.kda.chunks import address, history_strides, put, strides
from tirx_kernels.kda.scan import find_slice
from tirx_kernels.kda.settings import Inputs, Settings

ROWS = 16  # 64 registers of state in a thread
ONE_TOKEN_BYTES = 4096  # of a warp's rows, where there is little to do but move them
DYNAMIC = (
    "slots", "accepted", "start", "bounds", "pool_size", "length", "drafts", "heads", "group",
)  # fmt: skip


@triton.jit
@no_type_check
def _load(x, strides, batch, row, head, cols):
    return tl.load(address(x, strides, batch, row, head, cols)).to(tl.float32)


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def delta_step(
    q, k, v, g, beta, w, A_log, dt_bias, pool, slots, accepted, start, bounds, history, o,
    q_strides, k_strides, v_strides, g_strides, beta_strides, w_strides, pool_strides,
    history_step, history_strides, pool_size, length, drafts, heads, group, scale, lower_bound,
    NORMALIZE: tl.constexpr, LOGITS: tl.constexpr, WIDE_G: tl.constexpr, SPECULATIVE: tl.constexpr,
    NO_LOOP: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, head, values = find_slice(heads, V, BLOCK)
    sequence, source = sequence.to(tl.int64), head // group
    # Triton lays out each load by its own shape and type. With the state's shape and vectors, a
    # token's channels arrive in the lanes that need them, and nothing is shuffled.
    VECTOR: tl.constexpr = 128 // pool.dtype.element_ty.primitive_bitwidth
    cols = tl.max_contiguous(tl.arange(0, K), VECTOR)[None, :] + 0 * values
    batch, first, count, room = sequence, 0, length, length  # `room`: a sequence's slots
    if bounds is not None:
        batch = 0
        first, count = span(bounds, sequence, length, True)
        if SPECULATIVE:
            count, room = tl.minimum(count, drafts), drafts
    if slots is not None:
        slots += sequence * room if SPECULATIVE else sequence
    last = 0
    if accepted is not None:
        last = tl.minimum(tl.maximum(tl.load(accepted + sequence), 1), room) - 1
    home = tl.load(slots + last if start is None else start + sequence)
    live = (home >= 0) & (home < pool_size)
    if bounds is not None:
        live &= count > 0
    state = tl.load(address(pool, pool_strides, home, head, values, cols), live, other=0.0)
    state = state.to(tl.float32)

    for t in range(1 if NO_LOOP else count):
        row = first + t
        query = _load(q, q_strides, batch, row, source, cols)
        key = _load(k, k_strides, batch, row, source, cols)
        value = _load(v, v_strides, batch, row, head, values)
        if WIDE_G:
            raw = _load(g, g_strides, batch, row, head, cols)
            logs = maps.log_decay(raw, A_log, dt_bias, source, source * K + cols, lower_bound)
        else:
            raw = _load(g, g_strides, batch, row, head, tl.zeros((1, 1), tl.int32))
            logs = maps.log_decay(raw, A_log, dt_bias, head, head, lower_bound)
        if w is None:
            erase = maps.strength(_load(beta, beta_strides, batch, row, head, 0), LOGITS)
            write = erase
        else:
            erase = maps.strength(_load(beta, beta_strides, batch, row, head, cols), LOGITS)
            write = maps.strength(_load(w, w_strides, batch, row, head, values), LOGITS)
        if NORMALIZE:
            query, key = query * maps.inverse_norm(query), key * maps.inverse_norm(key)

        after = state * tl.exp(logs)
        after += (write * value - tl.sum(after * (erase * key), 1, keep_dims=True)) * key
        out, real = scale * tl.sum(after * query, 1, keep_dims=True), live
        if SPECULATIVE:
            slot = tl.load(slots + t)
            real &= (slot >= 0) & (slot < pool_size)
            put(address(pool, pool_strides, slot, head, values, cols), after, real)
            after = tl.where(real, after, state)
        if history is not None:
            kept = history + sequence * history_step
            put(address(kept, history_strides, t, head, values, cols), after, real)
        put(o + ((batch * length + row) * heads + head) * V + values, tl.where(real, out, 0.0))
        state = after
    if slots is not None and not SPECULATIVE:
        if start is not None:
            home = tl.load(slots)
            live &= (home >= 0) & (home < pool_size)
        put(address(pool, pool_strides, home, head, values, cols), state, live)


def prepare(
    x: Inputs, pool: Tensor, slots: Tensor | None, bounds: Tensor | None, history: Tensor | None,
    settings: Settings,
) -> launch.Launcher:  # fmt: skip
    """The launcher takes the kernel's tensors, from `q` to `o`."""
    (sequences, length, heads, width), (sources, key_width) = x.v.shape, x.q.shape[2:]
    drafts = slots.shape[1] if slots is not None and slots.dim() == 2 else None
    sequences = sequences if bounds is None else len(bounds) - 1
    one_token = length == 1 and bounds is None
    rows = min(ROWS, ONE_TOKEN_BYTES // (key_width * pool.itemsize)) if one_token else ROWS
    # A narrow state is widened before a loop, whose own loads would wait for it to arrive.
    no_loop = one_token and pool.itemsize < 4
    return launch.triton_launcher(
        delta_step, (sequences * heads * width // rows,), *map(strides, (*x[:6], pool)),
        *history_strides(history), len(pool), length, None if bounds is None else drafts,
        heads, heads // sources, *settings, x.g.dim() == 4, drafts is not None,
        no_loop, key_width, width, rows, num_warps=1,
    )  # fmt: skip
