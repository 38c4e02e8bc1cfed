"""A chunk's gradients on the side of the keys: solve.py in reverse, and then the input maps.

    dqueries = dO Sᵀ      derasers = −dR Sᵀ      dkeys = U dSᵀ      ddecay = Σ S dS

Tiles are transposed, [K, C], so that a warp keeps its own channels through every product, and only
the small triangles pass through shared memory.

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
from tirx_kernels.kda.chunks import C, address, factor_row, fetch, find_chunk, put, share_row, tile
from tirx_kernels.kda.settings import Inputs, Settings
from tirx_kernels.kda.solve import problem
from tirx_kernels.kda.tilings import Tiling


@triton.jit
@no_type_check
def _through_states(
    do, do_strides, batch, rows, real, head, states, dstates, updates, dwritten, entry,
    K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """dqueries, derasers, dkeys and ddecay."""
    t, channels = tl.arange(0, C)[None, :], tl.arange(0, K)[:, None]
    dqueries, derasers = tl.zeros((K, C), tl.float32), tl.zeros((K, C), tl.float32)
    dkeys, products = tl.zeros((K, C), tl.float32), tl.zeros((K, BLOCK), tl.float32)
    for value in tl.range(0, V, BLOCK, loop_unroll_factor=UNROLL):
        values = value + tl.arange(0, BLOCK)
        places = values[None, :] * K + channels
        state = tl.load(states + entry * (V * K) + places)
        dstate = tl.load(dstates + entry * (V * K) + places)
        dout = tl.load(address(do, do_strides, batch, rows, head, values[:, None]), real, other=0.0)
        dqueries = tl.dot(state, dout, dqueries)
        derasers = tl.dot(state, tl.load(tile(dwritten, entry, t, values[:, None], V)), derasers)
        dkeys = tl.dot(dstate, tl.load(tile(updates, entry, t, values[:, None], V)), dkeys)
        products += state.to(tl.float32) * dstate.to(tl.float32)
    return dqueries, -derasers, dkeys, tl.sum(products, 1, keep_dims=True)


@triton.jit
@no_type_check
def _spread(dexponents, runs, dlogs, dtype: tl.constexpr):
    """Add to column t of `dlogs` the columns of `dexponents` that `runs` names in its column t."""
    return tl.dot(dexponents.to(dtype), tl.where(runs, 1.0, 0.0).to(dtype), dlogs)


@triton.jit
@no_type_check
def _load_pairs(dpairs, entry, which):
    """A triangle, and its transpose.

    They are loaded apart. Where wgmma reads one small tile both ways, the ptxas of CUDA 12.8 can
    leave a descriptor unset, and the kernel faults.
    """
    i, j, index = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], 2 * entry + which
    return tl.load(tile(dpairs, index, i, j, C)), tl.load(tile(dpairs, index, j, i, C))


@triton.jit
@no_type_check
def _through_pairs(dscores, doverlaps, met, q, k, erasing):
    """The gradients of q, of b k and of k, from the pairs that are `met`: a symmetric mask."""
    dtype: tl.constexpr = dscores[0].dtype
    dk = tl.dot(q.to(dtype), tl.where(met, dscores[0], 0.0))
    dk = tl.dot(erasing.to(dtype), tl.where(met, doverlaps[0], 0.0), dk)
    dq = tl.dot(k.to(dtype), tl.where(met, dscores[1], 0.0))
    return dq, tl.dot(k.to(dtype), tl.where(met, doverlaps[1], 0.0)), dk


@triton.jit
@no_type_check
def _through_norm(dunit, unit, factor):
    return factor * (dunit - unit * tl.sum(dunit * unit, 0, keep_dims=True))


@triton.jit(do_not_specialize=layout.DYNAMIC)
@no_type_check
def delta_keys_bwd(
    do, q, k, g, beta, A_log, dt_bias, bounds, factors, states, dstates, updates, dwritten,
    dpairs, shares, dq, dk, dg, dbeta, dparameters,
    do_strides, q_strides, k_strides, g_strides, beta_strides,
    sequences, chunks, length, heads, GROUP: tl.constexpr, scale, lower_bound,
    NORMALIZE: tl.constexpr, LOGITS: tl.constexpr, WIDE_G: tl.constexpr, WIDE_BETA: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """`dparameters` [chunks, heads, 2, K] gets the chunk's shares of dA_log and ddt_bias.

    The gradient of a scalar β or g is only summed over the channels here, into `shares`.
    """
    sources = heads // GROUP
    chunk, source = tl.program_id(0) // sources, tl.program_id(0) % sources
    batch, first, stop = find_chunk(chunk, bounds, sequences, chunks, length)
    if first >= stop:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    i, t = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    rows, real, channels = first + t, first + t < stop, tl.arange(0, K)[:, None]
    tokens = tl.cast(batch, tl.int64) * length + rows

    q_norm, k_norm = 1.0, 1.0
    if NORMALIZE:
        entry = source.to(tl.int64) * GROUP * chunks + chunk
        q_norm = tl.load(factor_row(factors, entry, layout.Q_NORM, K) + t)
        k_norm = tl.load(factor_row(factors, entry, layout.K_NORM, K) + t)
    q_tile = fetch(q, q_strides, batch, rows, source, channels, real) * (q_norm * scale)
    k_tile = fetch(k, k_strides, batch, rows, source, channels, real) * k_norm

    dq_tile, dk_tile = tl.zeros((K, C), tl.float32), tl.zeros((K, C), tl.float32)
    for member in tl.range(GROUP, disable_licm=True):  # hoisted addresses would spill
        head = source * GROUP + member
        entry = head.to(tl.int64) * chunks + chunk
        dqueries, derasing, dkeys, dwhole = _through_states(
            do, do_strides, batch, rows, real, head, states, dstates, updates, dwritten, entry,
            K, V, BLOCK, UNROLL,
        )  # fmt: skip
        dscores = _load_pairs(dpairs, entry, layout.SCORES)
        doverlaps = _load_pairs(dpairs, entry, layout.OVERLAPS)
        whole = tl.load(factor_row(factors, entry, layout.WHOLE, K) + channels)
        if WIDE_BETA:
            b = maps.strength(fetch(beta, beta_strides, batch, rows, head, channels, real), LOGITS)
        else:
            b = tl.load(factor_row(factors, entry, layout.BETA, K) + t)
        if WIDE_G:
            raw = fetch(g, g_strides, batch, rows, head, channels, real)
        else:
            since = tl.load(factor_row(factors, entry, layout.SINCE, K) + t)
            until = tl.load(factor_row(factors, entry, layout.UNTIL, K) + t)
        if WIDE_G:
            logs = maps.log_decay(raw, A_log, dt_bias, source, source * K + channels, lower_bound)
            logs = decays.exponents(logs, real)
            since, until = decays.along(logs, i <= t), decays.along(logs, i > t)
        dqueries, derasing, dkeys = dqueries * since, derasing * since, dkeys * until
        dq_tile, dk_tile = dq_tile + dqueries, dk_tile + dkeys
        dsince, duntil = dqueries * q_tile + derasing * k_tile * b, dkeys * k_tile

        if WIDE_G:
            dlogs = _spread(dsince, i >= t, tl.broadcast_to(dwhole * whole, K, C), dtype)
            dlogs = _spread(duntil, i < t, dlogs, dtype)
            own = tl.load(tile(dpairs, 2 * entry + layout.SCORES, t, t, C)).to(tl.float32)
            dq_tile, dk_tile = dq_tile + own * k_tile, dk_tile + own * q_tile
            for level in range(decays.LEVELS):
                factor = decays.along(logs, decays.to_middle(t, i, level))
                q_part, k_part = q_tile * factor, k_tile * factor
                by_q, by_erasing, by_k = _through_pairs(
                    dscores, doverlaps, decays.meet(i, t, level), q_part, k_part, k_part * b
                )
                dq_tile, dk_tile = dq_tile + by_q * factor, dk_tile + by_k * factor
                derasing += by_erasing * factor
                dfactor = by_q * q_part + (by_erasing * b + by_k) * k_part
                dlogs = _spread(dfactor, decays.to_middle(i, t, level), dlogs, dtype)
            if A_log is not None:
                raw = fetch(g, g_strides, batch, rows, head, channels, real)
                share = dparameters + (chunk.to(tl.int64) * heads + head) * (2 * K) + channels
                dlogs = maps.through_log_decay(
                    tl.where(real, dlogs, 0.0), raw, A_log, dt_bias, source, source * K + channels,
                    lower_bound, share,
                )  # fmt: skip
            put(dg + (tokens * heads + head) * K + channels, dlogs, real)
        else:  # the decay through the last token is the whole chunk's
            dsince += tl.where(t == C - 1, dwhole * whole, 0.0)
            tl.store(share_row(shares, entry, layout.DSINCE) + t, tl.sum(dsince, 0, keep_dims=True))
            tl.store(share_row(shares, entry, layout.DUNTIL) + t, tl.sum(duntil, 0, keep_dims=True))
            by_q, by_erasing, by_k = _through_pairs(
                dscores, doverlaps, True, q_tile, k_tile, k_tile * b
            )
            dq_tile, dk_tile, derasing = dq_tile + by_q, dk_tile + by_k, derasing + by_erasing

        dk_tile += derasing * b
        if WIDE_BETA:
            db = derasing * k_tile * maps.strength_slope(b, LOGITS)
            put(dbeta + (tokens * heads + head) * K + channels, db, real)
        else:
            db = tl.sum(derasing * k_tile, 0, keep_dims=True)
            tl.store(share_row(shares, entry, layout.DERASE) + t, db)

    dq_tile *= scale
    if NORMALIZE:
        unit = fetch(q, q_strides, batch, rows, source, channels, real) * q_norm
        dq_tile = _through_norm(dq_tile, unit, q_norm)
        dk_tile = _through_norm(dk_tile, k_tile, k_norm)
    put(dq + (tokens * sources + source) * K + channels, dq_tile, real)
    put(dk + (tokens * sources + source) * K + channels, dk_tile, real)


def prepare(
    do: Tensor, x: Inputs, bounds: Tensor | None, settings: Settings, tiling: Tiling
) -> launch.Launcher:
    """The launcher takes the kernel's tensors, from `do` to `dparameters`."""
    _, chunks, _, heads = sizes = problem(x, bounds)
    sources, width = x.q.shape[2:]
    return launch.triton_launcher(
        delta_keys_bwd, (chunks * sources,), *map(layout.strides, (do, x.q, x.k, x.g, x.beta)),
        *sizes, heads // sources, *settings, x.g.dim() == 4, x.w is not None,
        width, x.v.shape[3], tiling.block, tiling.unroll, **tiling.options,
    )  # fmt: skip
