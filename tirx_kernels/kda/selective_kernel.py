"""A few tokens of Mamba's recurrence, s ← s e^(δA) + δ x B and y = Σ s C + D x, on a pool.

As in decode_kernel.py, a program keeps some rows of a state in registers through all the tokens.
It holds them as narrow strips, so that few lanes share a row and its sum takes few shuffles.

Strides of 0 show what Mamba-2 ties. If A is the same along a row (`TIED`), the row needs one
exponential. If A and δ are also the same in all rows (`ONE_STEP`), so does the whole head.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.kda import maps
from tirx_kernels.kda.chunks import address, fetch, history_strides, put, strides

WARP_TILE = 2048  # elements of state: 64 registers in a thread
WARP_ROWS = 16
STRIP = 32  # columns
AHEAD = tl.constexpr(8)  # tokens whose inputs are asked for at the start
DYNAMIC = ("slots", "places", "history_size", "pool_size", "pad_slot", "length", "heads", "group")


@triton.jit
@no_type_check
def _prefetch(x, strides, batch, length, head, first, COUNT: tl.constexpr, end):
    """Bring x[batch, :AHEAD, head, first : first + COUNT] into L2, by eight loads for each token.

    The compiler keeps a volatile load, and since nothing uses the result, nothing waits for it.
    """
    tokens, cols = tl.arange(0, AHEAD)[:, None], first + tl.arange(0, 8)[None, :] * (COUNT // 8)
    wanted = (tokens < length) & (cols < end)
    tl.load(address(x, strides, batch, tokens, head, cols), wanted, volatile=True)


@triton.jit(do_not_specialize=DYNAMIC)
@no_type_check
def selective_step(
    pool, x, dt, A, B, C, D, z, dt_bias, slots, history, places, y,
    pool_strides, x_strides, dt_strides, A_strides, B_strides, C_strides, D_strides, z_strides,
    bias_strides, history_step, history_strides, history_size, pool_size, pad_slot,
    length, heads, group,
    SOFTPLUS: tl.constexpr, UPDATE: tl.constexpr, TIED: tl.constexpr, ONE_STEP: tl.constexpr,
    ONE_TOKEN: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = (P + ROWS - 1) // ROWS
    STRIPS: tl.constexpr = (N + WIDTH - 1) // WIDTH
    program = tl.program_id(0)
    batch, head = (program // PARTS // heads).to(tl.int64), program // PARTS % heads
    top = program % PARTS * ROWS
    rows, first = top + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    if ONE_TOKEN:  # in a lone warp, B and C need the state's shape and vectors to get its layout
        VECTOR: tl.constexpr = 128 // pool.dtype.element_ty.primitive_bitwidth
        first = tl.max_contiguous(tl.arange(0, WIDTH), VECTOR)[None, :] + 0 * rows
    real = (rows < P) | (P % ROWS == 0)
    slot, live = batch, True
    if slots is not None:
        slot = tl.load(slots + batch)
        live = (slot != pad_slot) & (slot >= 0) & (slot < pool_size)
    if history is not None:
        place = slot if places is None else tl.load(places + batch)
        history += place.to(tl.int64) * history_step
        kept = real & live & (place >= 0) & (place < history_size)
    if D is not None:
        skip = fetch(D, D_strides, 0, 0, head, rows, real)
    own, wanted = (0, True) if ONE_STEP else (rows, real)
    state = ()
    for strip in tl.static_range(STRIPS):
        cols = strip * WIDTH + first
        state += (fetch(pool, pool_strides, slot, head, rows, cols, real & (cols < N) & live),)
    if not ONE_TOKEN:  # or each token would wait for DRAM in its turn
        _prefetch(B, B_strides, batch, length, head // group, 0, N, N)
        _prefetch(C, C_strides, batch, length, head // group, 0, N, N)
        _prefetch(x, x_strides, batch, length, head, top, ROWS, P)
        _prefetch(dt, dt_strides, batch, length, head, top, ROWS, P)
        if z is not None:
            _prefetch(z, z_strides, batch, length, head, top, ROWS, P)

    for t in range(1 if ONE_TOKEN else length):
        value = fetch(x, x_strides, batch, t, head, rows, real)
        step = fetch(dt, dt_strides, batch, t, head, own, wanted)
        if z is not None:
            gate = fetch(z, z_strides, batch, t, head, rows, real)
        if dt_bias is not None:
            step += fetch(dt_bias, bias_strides, 0, 0, head, own, wanted)
        if SOFTPLUS:
            step = maps.softplus(step)
        if TIED:
            decay = tl.exp(step * fetch(A, A_strides, 0, head, own, 0, wanted))
        after, terms = (), tl.zeros((ROWS, WIDTH), tl.float32)
        for strip in tl.static_range(STRIPS):
            cols = strip * WIDTH + first
            if not TIED:
                decay = tl.exp(step * fetch(A, A_strides, 0, head, rows, cols, real & (cols < N)))
            into = fetch(B, B_strides, batch, t, head // group, cols, cols < N)
            after += (state[strip] * decay + (step * value) * into,)
            terms += after[strip] * fetch(C, C_strides, batch, t, head // group, cols, cols < N)
            if history is not None:
                pointers = address(history, history_strides, t, head, rows, cols)
                put(pointers, after[strip], kept & (cols < N))
        state, out = after, tl.sum(terms, 1, keep_dims=True)
        if D is not None:
            out += skip * value
        if z is not None:
            out *= gate * tl.sigmoid(gate)
        put(y + ((batch * length + t) * heads + head) * P + rows, out, real)
    if UPDATE:
        for strip in tl.static_range(STRIPS):
            cols = strip * WIDTH + first
            pointers = address(pool, pool_strides, slot, head, rows, cols)
            put(pointers, state[strip], real & (cols < N) & live)


def prepare(
    pool: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None, z: Tensor | None, dt_bias: Tensor | None, history: Tensor | None,
    softplus: bool, update: bool, pad_slot: int,
) -> launch.Launcher:  # fmt: skip
    """The launcher takes the kernel's tensors, from `pool` to `y`."""
    (pool_size, heads, height, size), batch = pool.shape, len(x)
    if x.dim() == 3:
        x, dt, B, C = (each[:, None] for each in (x, dt, B, C))
        z = z if z is None else z[:, None]
    D, dt_bias = (each if each is None else each[None, None] for each in (D, dt_bias))
    padded = triton.next_power_of_2(size)
    one_token = x.shape[1] == 1
    warps = 1 if one_token else 2
    rows = min(warps * min(WARP_TILE // padded, WARP_ROWS), triton.next_power_of_2(height))
    one_step = all(each is None or each.stride(3) == 0 for each in (dt, dt_bias))
    return launch.triton_launcher(
        selective_step, (batch * heads * launch.ceil_div(height, rows),),
        *map(strides, (pool, x, dt, A[None], B, C, D, z, dt_bias)),
        *history_strides(history), None if history is None else len(history),
        pool_size, pad_slot, x.shape[1], heads, heads // B.shape[2],
        softplus, update, A.stride(2) == 0, one_step and A.stride(1) == 0,
        one_token, height, size, rows, min(padded, STRIP), num_warps=warps,
    )  # fmt: skip
