"""From logits [M, E] to each token's k experts and their weights, and back for the gradient.

A warp holds a token's logits in registers and takes the largest k times over. With k near 8 that
is cheaper than sorting, and a reduction within a warp needs no shared memory.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch

WARPS = 4
INFINITY = tl.constexpr(float("inf"))


@triton.jit
@no_type_check
def _own_logits(logits, M, E, strides, ROWS: tl.constexpr, BINS: tl.constexpr):
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, BINS)[None, :]
    ptrs = logits + tokens * strides[0] + experts.to(tl.int64) * strides[1]
    return tokens, experts, tl.load(ptrs, (tokens < M) & (experts < E), -INFINITY).to(tl.float32)


@triton.jit
@no_type_check
def _exponentials(x):
    """e^(x - the row's largest), which cannot overflow. A whole row of -inf gives zeros."""
    top = tl.max(x, 1, keep_dims=True)
    return tl.exp(x - tl.where(top == -INFINITY, 0.0, top))


@triton.jit
@no_type_check
def _share(parts, of):
    total = tl.sum(of, 1, keep_dims=True)
    return parts / tl.where(total == 0, 1.0, total)


@triton.jit(do_not_specialize=["M"])
@no_type_check
def route(
    logits, weights, ids, M, E, strides,
    K: tl.constexpr, RENORMALIZE: tl.constexpr, ROWS: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    tokens, experts, x = _own_logits(logits, M, E, strides, ROWS, BINS)
    keys = tl.where(x == x, x, INFINITY)  # NaN equals nothing, so it could never be picked
    ranks = tl.where(experts < E, tl.full((ROWS, BINS), K, tl.int32), K + 1)  # K: still free
    for rank in range(K):
        best = tl.max(tl.where(ranks == K, keys, -INFINITY), 1, keep_dims=True)
        pick = tl.min(tl.where((ranks == K) & (keys == best), experts, BINS), 1, keep_dims=True)
        ranks = tl.where(experts == pick, rank, ranks)

    chosen, powers = ranks < K, _exponentials(x)
    shares = _share(powers, tl.where(chosen, powers, 0.0) if RENORMALIZE else powers)
    tl.store(weights + tokens * K + ranks, shares, chosen & (tokens < M))
    tl.store(ids + tokens * K + ranks, experts, chosen & (tokens < M))


@triton.jit(do_not_specialize=["M"])
@no_type_check
def route_gradient(
    logits, ids, dweights, dlogits, M, E, strides, dweights_strides,
    K: tl.constexpr, RENORMALIZE: tl.constexpr, ROWS: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """Softmax's gradient, p (dp - Σ p dp). Renormalising makes it a softmax of the chosen alone."""
    tokens, experts, x = _own_logits(logits, M, E, strides, ROWS, BINS)
    dp = tl.zeros((ROWS, BINS), tl.float32)
    chosen = tl.zeros((ROWS, BINS), tl.int1)
    upstream = dweights + tokens * dweights_strides[0]
    for rank in range(K):
        hit = experts == tl.load(ids + tokens * K + rank, tokens < M, -1)
        dp = tl.where(hit, tl.load(upstream, tokens < M, 0.0), dp)
        chosen |= hit
        upstream += dweights_strides[1]

    powers = _exponentials(tl.where(chosen, x, -INFINITY) if RENORMALIZE else x)
    p = _share(powers, powers)
    dx = p * (dp - tl.sum(p * dp, 1, keep_dims=True))
    tl.store(dlogits + tokens * E + experts, dx, (tokens < M) & (experts < E))


def _launcher(kernel: object, logits: Tensor, *scalars: object) -> launch.Launcher:
    m, experts = logits.shape
    bins = max(triton.next_power_of_2(experts), 16)
    rows = max(WARPS, 512 // bins)  # narrow rows share a warp
    grid = (launch.ceil_div(m, rows),)
    return launch.triton_launcher(
        kernel, grid, m, experts, logits.stride(), *scalars, rows, bins, num_warps=WARPS
    )


def prepare(logits: Tensor, weights: Tensor, ids: Tensor, renormalize: bool) -> launch.Launcher:
    return _launcher(route, logits, ids.shape[1], renormalize)


def prepare_gradient(
    logits: Tensor, ids: Tensor, dweights: Tensor, dlogits: Tensor, renormalize: bool
) -> launch.Launcher:
    return _launcher(route_gradient, logits, dweights.stride(), ids.shape[1], renormalize)
