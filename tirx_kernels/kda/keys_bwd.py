"""A chunk's gradients on the side of the keys: solve.py in reverse, and then the input maps.

    dqueries = dO Sᵀ      derasers = −dR Sᵀ      dkeys = U dSᵀ      ddecay = Σ S dS

Each decay of the forward is the exponential of a 0/1 matrix times g, so its share of dg is that
matrix, transposed, times the gradient of its exponent. Nothing cancels, and a tiny dg keeps its
digits. A program takes all the value heads that share a q and k, so it needs no atomics.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.kda import chunks as layout
from tirx_kernels.kda import decays, maps
from tirx_kernels.kda.chunks import C, address, fetch, find_chunk, put, tile
from tirx_kernels.kda.settings import Inputs, Settings
from tirx_kernels.kda.solve import problem
from tirx_kernels.kda.tilings import Tiling


@triton.jit
@no_type_check
def _spread(runs, dlogs, dtype: tl.constexpr):
    """Give row t the sum of the rows of `dlogs` that `runs` names in its row t."""
    if dlogs.shape[1] == 1:
        dg = tl.sum(tl.where(runs, tl.reshape(dlogs, (1, C)), 0.0), 1, keep_dims=True)
    else:
        dg = tl.dot(tl.where(runs, 1.0, 0.0).to(dtype), dlogs.to(dtype))
    return dg


@triton.jit
@no_type_check
def _through_pairs(dpairs, entry, met, q, k, erasing):
    """The gradients of q, of b k and of k, from the pairs that are `met`: a symmetric mask."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    dtype: tl.constexpr = dpairs.dtype.element_ty
    dscores = tl.load(tile(dpairs, 2 * entry + layout.SCORES, i, j, C))
    doverlaps = tl.load(tile(dpairs, 2 * entry + layout.OVERLAPS, i, j, C))
    if met is not None:
        dscores, doverlaps = tl.where(met, dscores, 0.0), tl.where(met, doverlaps, 0.0)
    dk = tl.dot(doverlaps.T, erasing.to(dtype), tl.dot(dscores.T, q.to(dtype)))
    return tl.dot(dscores, k.to(dtype)), tl.dot(doverlaps, k.to(dtype)), dk


@triton.jit
@no_type_check
def _through_norm(dunit, x):
    factor = maps.inverse_norm(x)
    return factor * (dunit - x * (factor * factor * tl.sum(dunit * x, 1, keep_dims=True)))


@triton.jit(do_not_specialize=layout.DYNAMIC)
@no_type_check
def delta_keys_bwd(
    do, q, k, g, beta, A_log, dt_bias, bounds, states, dstates, updates, dwritten, dpairs, shares,
    dq, dk, dg, dbeta, dparameters,
    do_strides, q_strides, k_strides, g_strides, beta_strides,
    sequences, chunks, length, heads, group, scale, lower_bound,
    NORMALIZE: tl.constexpr, LOGITS: tl.constexpr, WIDE_G: tl.constexpr, WIDE_BETA: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`dparameters` [chunks, heads, 2, K or 1] gets the chunk's shares of dA_log and ddt_bias."""
    sources = heads // group
    chunk, source = tl.program_id(0) // sources, tl.program_id(0) % sources
    batch, first, stop = find_chunk(chunk, bounds, sequences, chunks, length)
    if first >= stop:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    G: tl.constexpr = K if WIDE_G else 1
    B: tl.constexpr = K if WIDE_BETA else 1
    i, j, cols = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], tl.arange(0, K)[None, :]
    g_cols, beta_cols = tl.arange(0, G)[None, :], tl.arange(0, B)[None, :]
    rows, real = first + i, first + i < stop
    tokens = tl.cast(batch, tl.int64) * length + rows

    dq_tile, dk_tile = tl.zeros((C, K), tl.float32), tl.zeros((C, K), tl.float32)
    for head in range(source * group, (source + 1) * group):
        entry = tl.cast(head, tl.int64) * chunks + chunk
        dqueries, derasers = tl.zeros((C, K), tl.float32), tl.zeros((C, K), tl.float32)
        dkeys, products = tl.zeros((C, K), tl.float32), tl.zeros((BLOCK, K), tl.float32)
        for value in range(0, V, BLOCK):
            values = value + tl.arange(0, BLOCK)
            places = entry * (V * K) + (values[:, None] * K + cols)
            state, dstate = tl.load(states + places), tl.load(dstates + places)
            dout = address(do, do_strides, batch, rows, head, values[None, :])
            dqueries = tl.dot(tl.load(dout, real, other=0.0), state, dqueries)
            dr = tl.load(tile(dwritten, entry, i, values[None, :], V))
            derasers = tl.dot(dr, state, derasers)
            dkeys = tl.dot(tl.load(tile(updates, entry, i, values[None, :], V)), dstate, dkeys)
            products += state.to(tl.float32) * dstate.to(tl.float32)

        q_tile = fetch(q, q_strides, batch, rows, source, cols, real)
        k_tile = fetch(k, k_strides, batch, rows, source, cols, real)
        if NORMALIZE:
            q_tile, k_tile = q_tile * maps.inverse_norm(q_tile), k_tile * maps.inverse_norm(k_tile)
        q_tile *= scale
        b = maps.strength(fetch(beta, beta_strides, batch, rows, head, beta_cols, real), LOGITS)
        owner = source if WIDE_G else head  # of A_log and dt_bias
        raw = fetch(g, g_strides, batch, rows, head, g_cols, real)
        logs = maps.log_decay(raw, A_log, dt_bias, owner, owner * G + g_cols, lower_bound)
        logs = decays.exponents(logs, real)

        since, until = decays.to_edges(logs)
        dqueries, derasing, dkeys = dqueries * since, -derasers * since, dkeys * until
        dq_tile, dk_tile = dq_tile + dqueries, dk_tile + dkeys
        dsince, duntil = dqueries * q_tile + derasing * k_tile * b, dkeys * k_tile
        dwhole = tl.sum(products, 0, keep_dims=True) * tl.exp(tl.sum(logs, 0, keep_dims=True))
        if not WIDE_G:
            dsince, duntil = tl.sum(dsince, 1, keep_dims=True), tl.sum(duntil, 1, keep_dims=True)
            dwhole = tl.sum(dwhole) + tl.load(shares + (2 * entry + 1) * C + i)
        dlogs = dwhole + _spread(i <= j, dsince, dtype) + _spread(i > j, duntil, dtype)

        if WIDE_G:
            own = tl.load(tile(dpairs, 2 * entry + layout.SCORES, i, i, C)).to(tl.float32)
            dq_tile, dk_tile = dq_tile + own * k_tile, dk_tile + own * q_tile
            for level in range(decays.LEVELS):
                factor = decays.over(decays.to_middle(i, j, level), logs)
                q_part, k_part = q_tile * factor, k_tile * factor
                by_q, by_erasing, by_k = _through_pairs(
                    dpairs, entry, decays.meet(i, j, level), q_part, k_part, k_part * b
                )
                dq_tile, dk_tile = dq_tile + by_q * factor, dk_tile + by_k * factor
                derasing += by_erasing * factor
                dfactor = by_q * q_part + (by_erasing * b + by_k) * k_part
                dlogs += _spread(decays.to_middle(j, i, level), dfactor, dtype)
        else:
            by_q, by_erasing, by_k = _through_pairs(dpairs, entry, None, q_tile, k_tile, k_tile * b)
            dq_tile, dk_tile, derasing = dq_tile + by_q, dk_tile + by_k, derasing + by_erasing

        dk_tile += derasing * b
        db = derasing * k_tile
        if not WIDE_BETA:
            db = tl.sum(db, 1, keep_dims=True) + tl.load(shares + 2 * entry * C + i)
        db *= maps.strength_slope(b, LOGITS)
        put(dbeta + (tokens * heads + head) * B + beta_cols, db, real)
        if A_log is not None:
            raw = fetch(g, g_strides, batch, rows, head, g_cols, real)
            by_raw, by_A_log = maps.log_decay_slopes(
                raw, A_log, dt_bias, owner, owner * G + g_cols, lower_bound
            )
            dlogs = tl.where(real, dlogs, 0.0)
            share = dparameters + (chunk.to(tl.int64) * heads + head) * (2 * G) + g_cols
            tl.store(share, tl.sum(dlogs * by_A_log, 0, keep_dims=True))
            dlogs *= by_raw
            tl.store(share + G, tl.sum(dlogs, 0, keep_dims=True))
        put(dg + (tokens * heads + head) * G + g_cols, dlogs, real)

    dq_tile *= scale
    if NORMALIZE:
        dq_tile = _through_norm(dq_tile, fetch(q, q_strides, batch, rows, source, cols, real))
        dk_tile = _through_norm(dk_tile, fetch(k, k_strides, batch, rows, source, cols, real))
    put(dq + (tokens * sources + source) * K + cols, dq_tile, real)
    put(dk + (tokens * sources + source) * K + cols, dk_tile, real)


def prepare(
    do: Tensor, x: Inputs, bounds: Tensor | None, settings: Settings, tiling: Tiling
) -> launch.Launcher:
    """The launcher takes the kernel's tensors, from `do` to `dparameters`."""
    _, chunks, _, heads = sizes = problem(x, bounds)
    sources, width = x.q.shape[2:]
    return launch.triton_launcher(
        delta_keys_bwd, (chunks * sources,), *map(layout.strides, (do, x.q, x.k, x.g, x.beta)),
        *sizes, heads // sources, *settings, x.g.dim() == 4, x.w is not None,
        width, x.v.shape[3], tiling.block, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
