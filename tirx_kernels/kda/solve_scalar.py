"""solve.py for one g to a token, as in `gdn`.

Such a decay comes out of the sums over channels. So q and k are multiplied and stored only once for
all the value heads that share them, and the scans apply each head's decays to their results.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.kda import chunks as layout
from tirx_kernels.kda import decays, maps
from tirx_kernels.kda.chunks import C, factor_row, fetch, find_chunk, put, tile
from tirx_kernels.kda.settings import Inputs, Settings
from tirx_kernels.kda.solve import inverse_norm, invert, problem
from tirx_kernels.kda.tilings import Tiling


@triton.jit(do_not_specialize=layout.DYNAMIC)
@no_type_check
def delta_solve_scalar(
    q, k, g, beta, A_log, dt_bias, bounds, decayed, pairs, factors,
    q_strides, k_strides, g_strides, beta_strides, sequences, chunks, length, heads, group,
    scale, lower_bound, NORMALIZE: tl.constexpr, LOGITS: tl.constexpr,
    K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sources = heads // group
    chunk, source = tl.program_id(0) // sources, tl.program_id(0) % sources
    batch, first, stop = find_chunk(chunk, bounds, sequences, chunks, length)
    if first >= stop:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    rows, real, shared = first + i, first + i < stop, source.to(tl.int64) * chunks + chunk

    q_scale, k_scale = scale, 1.0
    if NORMALIZE:
        q_norm = inverse_norm(q, q_strides, batch, rows, source, real, K, BLOCK)
        k_norm = inverse_norm(k, k_strides, batch, rows, source, real, K, BLOCK)
        leader = source.to(tl.int64) * group * chunks + chunk
        tl.store(factor_row(factors, leader, layout.Q_NORM, K) + i, q_norm)
        tl.store(factor_row(factors, leader, layout.K_NORM, K) + i, k_norm)
        q_scale, k_scale = scale * q_norm, k_norm
    qk, kk = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    for col in range(0, K, BLOCK):
        cols = col + tl.arange(0, BLOCK)[None, :]
        q_tile = (fetch(q, q_strides, batch, rows, source, cols, real) * q_scale).to(dtype)
        k_tile = (fetch(k, k_strides, batch, rows, source, cols, real) * k_scale).to(dtype)
        tl.store(tile(decayed, 2 * shared + layout.QUERIES, i, cols, K), q_tile)
        tl.store(tile(decayed, 2 * shared + layout.ERASERS, i, cols, K), k_tile)
        qk, kk = tl.dot(q_tile, k_tile.T, qk), tl.dot(k_tile, k_tile.T, kk)

    for head in tl.range(source * group, (source + 1) * group, disable_licm=True):
        entry = tl.cast(head, tl.int64) * chunks + chunk
        raw = fetch(g, g_strides, batch, rows, head, 0, real)
        b = maps.strength(fetch(beta, beta_strides, batch, rows, head, 0, real), LOGITS)
        logs = decays.exponents(maps.log_decay(raw, A_log, dt_bias, head, head, lower_bound), real)
        since, until = decays.to_edges(logs)
        tl.store(factor_row(factors, entry, layout.BETA, K) + i, b)
        tl.store(factor_row(factors, entry, layout.SINCE, K) + i, since)
        tl.store(factor_row(factors, entry, layout.UNTIL, K) + i, until)
        whole = factor_row(factors, entry, layout.WHOLE, K)
        tl.store(whole + tl.arange(0, K), maps.exp(tl.sum(logs)))
        decay = decays.between(logs)
        overlaps = tl.where(j < i, kk * decay * b, 0.0)
        put(tile(pairs, 3 * entry + layout.SCORES, i, j, C), tl.where(j <= i, qk * decay, 0.0))
        put(tile(pairs, 3 * entry + layout.OVERLAPS, i, j, C), overlaps)  # for the gradient of g
        put(tile(pairs, 3 * entry + layout.INVERSE, i, j, C), invert(overlaps))


def prepare(
    x: Inputs, bounds: Tensor | None, settings: Settings, tiling: Tiling
) -> launch.Launcher:
    """The launcher takes the kernel's tensors, from `q` to `factors`."""
    _, chunks, _, heads = sizes = problem(x, bounds)
    sources, width = x.q.shape[2:]
    return launch.triton_launcher(
        delta_solve_scalar, (chunks * sources,), *map(layout.strides, (x.q, x.k, x.g, x.beta)),
        *sizes, heads // sources, *settings, width, tiling.block, **tiling.options,
    )  # fmt: skip
