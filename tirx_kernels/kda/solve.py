"""All that a chunk of the delta rule can work out without knowing its state.

With D(j, i) the decay after token j through token i, and S the state at the chunk's start,

    u_i = w_i v_i − Sᵀ erasers_i − Σ_{j<i} overlaps_ij u_j      overlaps_ij = Σ b_i k_i D(j, i) k_j
    o_i = Sᵀ queries_i + Σ_{j≤i} scores_ij u_j                  scores_ij = Σ q_i D(j, i) k_j

`queries` and `erasers` are q and b k decayed from the start, and `keys` is k decayed to the end.
The first line is a triangular system in U. Its inverse is found here, for all chunks at once, which
leaves only matrix products to the scan.
"""

from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.kda import chunks as layout
from tirx_kernels.kda import decays, maps
from tirx_kernels.kda.chunks import C, factor_row, fetch, find_chunk, put, tile
from tirx_kernels.kda.settings import Inputs, Settings
from tirx_kernels.kda.tilings import Tiling


@triton.jit
@no_type_check
def invert(lower):
    """(I + lower)⁻¹ for a strictly lower triangle, doubling the inverted diagonal blocks.

    The inverse of [[X, 0], [L, Y]] has −Y⁻¹ L X⁻¹ in its corner. Entries are about 1 at most, so
    fp16 serves, with three more bits than bf16.
    """
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(decays.meet(i, j, 0), -lower, 0.0))
    for level in tl.static_range(1, decays.LEVELS):
        corners = tl.where(decays.meet(i, j, level), -lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit
@no_type_check
def inverse_norm(x, strides, batch, rows, head, real, K: tl.constexpr, BLOCK: tl.constexpr):
    """Of each row. Blocks are added first, so that few lanes have to share their sums."""
    squares = tl.zeros((C, BLOCK), tl.float32)
    for col in tl.static_range(0, K, BLOCK):
        part = fetch(x, strides, batch, rows, head, col + tl.arange(0, BLOCK)[None, :], real)
        squares += part * part
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) + maps.EPSILON)


@triton.jit
@no_type_check
def _by_halving(q, k, erasing, logs, scores, overlaps, dtype: tl.constexpr):
    """Add a block of channels to the triangles, however strongly it decays."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    scores += tl.where(i == j, tl.sum(q * k, 1, keep_dims=True), 0.0)
    for level in range(decays.LEVELS):
        factor = decays.over(decays.to_middle(i, j, level), logs)
        earlier, met = (k * factor).to(dtype).T, decays.meet(i, j, level)
        scores += tl.where(met, tl.dot((q * factor).to(dtype), earlier), 0.0)
        overlaps += tl.where(met, tl.dot((erasing * factor).to(dtype), earlier), 0.0)
    return scores, overlaps


@triton.jit(do_not_specialize=layout.DYNAMIC)
@no_type_check
def delta_solve(
    q, k, g, beta, A_log, dt_bias, bounds, decayed, pairs, factors,
    q_strides, k_strides, g_strides, beta_strides, sequences, chunks, length, heads, group,
    scale, lower_bound, NORMALIZE: tl.constexpr, LOGITS: tl.constexpr,
    MILD: tl.constexpr, WIDE_BETA: tl.constexpr,
    K: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """For a g in each channel."""
    chunk, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, first, stop = find_chunk(chunk, bounds, sequences, chunks, length)
    if first >= stop:
        return
    dtype: tl.constexpr = q.dtype.element_ty
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    rows, real, source = first + i, first + i < stop, head // group
    entry = head.to(tl.int64) * chunks + chunk
    whole = factor_row(factors, entry, layout.WHOLE, K)

    q_norm, k_norm = 1.0, 1.0
    if NORMALIZE:
        q_norm = inverse_norm(q, q_strides, batch, rows, source, real, K, BLOCK)
        k_norm = inverse_norm(k, k_strides, batch, rows, source, real, K, BLOCK)
        tl.store(factor_row(factors, entry, layout.Q_NORM, K) + i, q_norm)
        tl.store(factor_row(factors, entry, layout.K_NORM, K) + i, k_norm)
    if not WIDE_BETA:
        b = maps.strength(fetch(beta, beta_strides, batch, rows, head, 0, real), LOGITS)
        tl.store(factor_row(factors, entry, layout.BETA, K) + i, b)

    scores, overlaps = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    for col in tl.range(0, K, BLOCK, num_stages=STAGES):
        cols = col + tl.arange(0, BLOCK)[None, :]
        q_tile = fetch(q, q_strides, batch, rows, source, cols, real) * q_norm
        k_tile = fetch(k, k_strides, batch, rows, source, cols, real) * k_norm
        raw = fetch(g, g_strides, batch, rows, head, cols, real)
        if WIDE_BETA:
            gate = fetch(beta, beta_strides, batch, rows, head, cols, real)
            erasing = k_tile * (maps.sigmoid(gate) if LOGITS else gate)
        else:
            erasing = k_tile * b
        logs = maps.log_decay(raw, A_log, dt_bias, source, source * K + cols, lower_bound)
        logs = decays.exponents(logs, real)
        since, until = decays.over(j <= i, logs), decays.over(j > i, logs)
        tl.store(whole + cols, maps.exp(tl.sum(logs, 0, keep_dims=True)))
        put(tile(decayed, 3 * entry + layout.QUERIES, i, cols, K), q_tile * scale * since)
        put(tile(decayed, 3 * entry + layout.ERASERS, i, cols, K), erasing * since)
        put(tile(decayed, 3 * entry + layout.KEYS, i, cols, K), k_tile * until)

        if MILD:
            factor, undone = decays.obvious_pair(logs)
            earlier = (k_tile * undone).to(dtype).T
            scores = tl.dot((q_tile * factor).to(dtype), earlier, scores)
            overlaps = tl.dot((erasing * factor).to(dtype), earlier, overlaps)
        else:
            scores, overlaps = _by_halving(q_tile, k_tile, erasing, logs, scores, overlaps, dtype)

    put(tile(pairs, 3 * entry + layout.SCORES, i, j, C), tl.where(j <= i, scores * scale, 0.0))
    put(tile(pairs, 3 * entry + layout.INVERSE, i, j, C), invert(tl.where(j < i, overlaps, 0.0)))


def problem(x: Inputs, bounds: Tensor | None) -> tuple[int, ...]:
    """The arguments from `sequences` to `heads`, which every chunked kernel takes."""
    return *layout.count_chunks(x.q, bounds), *x.v.shape[1:3]


def is_mild(x: Inputs, settings: Settings) -> bool:
    """Whether `decays.obvious_pair` is safe, whatever the tensors hold."""
    bounded = settings.lower_bound is not None and settings.lower_bound >= decays.MILD.value
    return bounded and settings.normalize_qk and x.g.dim() == 4 and x.q.dtype == torch.bfloat16


def prepare(
    x: Inputs, bounds: Tensor | None, settings: Settings, tiling: Tiling
) -> launch.Launcher:
    """The launcher takes (q, k, g, beta, A_log, dt_bias, bounds, decayed, pairs, factors)."""
    _, chunks, _, heads = sizes = problem(x, bounds)
    return launch.triton_launcher(
        delta_solve, (chunks * heads,), *map(layout.strides, (x.q, x.k, x.g, x.beta)),
        *sizes, heads // x.q.shape[2], *settings, is_mild(x, settings), x.w is not None,
        x.q.shape[3], tiling.block, tiling.stages, **tiling.options,
    )  # fmt: skip
