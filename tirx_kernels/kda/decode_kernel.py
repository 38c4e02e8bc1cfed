"""A few tokens of the delta rule, one by one, on a pool of states.

Rows of a state [V, K] never mix. So one warp takes a few, keeps them in registers through all the
tokens, and needs no barrier: the pool is read once, and that and the writes are the whole cost.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.kda import maps
from tirx_kernels.kda.chunks import address, put, strides
from tirx_kernels.kda.scan import find_slice
from tirx_kernels.kda.settings import Inputs, Settings

ROWS = 16  # 64 registers of state in a thread


@triton.jit
@no_type_check
def _load(x, strides, sequence, t, head, cols):
    return tl.load(address(x, strides, sequence, t, head, cols)).to(tl.float32)


@triton.jit(do_not_specialize=["slots", "accepted", "pool_size", "length", "heads", "group"])
@no_type_check
def delta_step(
    q, k, v, g, beta, w, A_log, dt_bias, pool, slots, accepted, o,
    q_strides, k_strides, v_strides, g_strides, beta_strides, w_strides, pool_strides,
    pool_size, length, heads, group, scale, lower_bound,
    NORMALIZE: tl.constexpr, LOGITS: tl.constexpr, WIDE_G: tl.constexpr, SPECULATIVE: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequence, head, values = find_slice(heads, V, BLOCK)
    sequence, source, cols = sequence.to(tl.int64), head // group, tl.arange(0, K)[None, :]
    slots += sequence * length if SPECULATIVE else sequence
    last = 0
    if accepted is not None:
        last = tl.minimum(tl.maximum(tl.load(accepted + sequence), 1), length) - 1
    home = tl.load(slots + last)
    live = (home >= 0) & (home < pool_size)
    state = tl.load(address(pool, pool_strides, home, head, values, cols), live, other=0.0)
    state = state.to(tl.float32)

    for t in range(length):
        query = _load(q, q_strides, sequence, t, source, cols)
        key = _load(k, k_strides, sequence, t, source, cols)
        value = _load(v, v_strides, sequence, t, head, values)
        if WIDE_G:
            raw = _load(g, g_strides, sequence, t, head, cols)
            logs = maps.log_decay(raw, A_log, dt_bias, source, source * K + cols, lower_bound)
        else:
            raw = _load(g, g_strides, sequence, t, head, tl.zeros((1, 1), tl.int32))
            logs = maps.log_decay(raw, A_log, dt_bias, head, head, lower_bound)
        if w is None:
            erase = maps.strength(_load(beta, beta_strides, sequence, t, head, 0), LOGITS)
            write = erase
        else:
            erase = maps.strength(_load(beta, beta_strides, sequence, t, head, cols), LOGITS)
            write = maps.strength(_load(w, w_strides, sequence, t, head, values), LOGITS)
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
        put(o + ((sequence * length + t) * heads + head) * V + values, tl.where(real, out, 0.0))
        state = after
    if not SPECULATIVE:
        put(address(pool, pool_strides, home, head, values, cols), state, live)


def prepare(x: Inputs, pool: Tensor, slots: Tensor, settings: Settings) -> launch.Launcher:
    """The launcher takes the kernel's tensors, from `q` to `o`."""
    (sequences, length, heads, width), (sources, key_width) = x.v.shape, x.q.shape[2:]
    return launch.triton_launcher(
        delta_step, (sequences * heads * width // ROWS,), *map(strides, (*x[:6], pool)),
        len(pool), length, heads, heads // sources, *settings, x.g.dim() == 4, slots.dim() == 2,
        key_width, width, ROWS, num_warps=1,
    )  # fmt: skip
