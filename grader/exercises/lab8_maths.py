"""What lab 8's kernels must compute, in plain PyTorch. Heads come before tokens: [H, L, D]."""

import math

import torch
from torch import Tensor

from grader.exercises.lab5_maths import Product, scores, weights

BLOCK = 64  # tokens in a block of sparse attention, and in a chunk of the delta rule


def gathered(q: Tensor, cache: Tensor, indices: Tensor, product: Product = torch.matmul) -> Tensor:
    live = (indices >= 0) & (indices < len(cache))
    rows = cache[indices.long().where(live, 0)].where(live[..., None], 0)
    return product(weights(scores(q, rows), live[:, None]), rows)


def listed(lists: Tensor, counts: Tensor) -> Tensor:
    """Whether each query sees each key: [H, L, L]."""
    slots, blocks = (torch.arange(n, device=lists.device) for n in (lists.shape[2], lists.shape[1]))
    seen = (lists[..., None] == blocks) & (slots < counts[..., None])[..., None]
    return seen.any(2).repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)


def block_sparse(
    q: Tensor, k: Tensor, v: Tensor, lists: Tensor, counts: Tensor, product: Product = torch.matmul
) -> Tensor:
    return product(weights(scores(q, k), listed(lists, counts)), v)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """`g` is [H, T, D], or [H, T] for one decay to a token."""
    decay = (g if g.dim() == 3 else g[..., None]).exp()
    state, o = q.new_zeros(len(q), k.shape[2], v.shape[2]), torch.empty_like(v)
    for t in range(q.shape[1]):
        state = decay[:, t, :, None] * state
        u = beta[:, t, None, None] * (v[:, t, None] - k[:, t, None] @ state)
        state = state + k[:, t, :, None] * u
        o[:, t] = (q[:, t, None] @ state)[:, 0]
    return o


def decays(g: Tensor) -> Tensor:
    """For chunks g [..., C]: what is left of token j at token i, in row i and column j."""
    sums = g.cumsum(-1)
    later = torch.ones(BLOCK, BLOCK, dtype=torch.bool, device=g.device).triu(1)
    return (sums[..., None] - sums[..., None, :]).masked_fill(later, -math.inf).exp()


def overlaps(k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Each chunk's A, with the diagonal that it must not have: [H, T / C, C, C]."""
    k, g, beta = (x.unflatten(1, (-1, BLOCK)) for x in (k, g, beta))
    return beta[..., None] * decays(g) * (k @ k.mT)


def inverse_of(lower: Tensor) -> Tensor:
    """(I + lower)⁻¹."""
    eye = torch.eye(BLOCK, dtype=lower.dtype, device=lower.device)
    inverse: Tensor = torch.linalg.solve_triangular(eye + lower, eye, upper=False)
    return inverse.contiguous()


def inverses(k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    return inverse_of(overlaps(k, g, beta).tril(-1))


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16().to(x.dtype)


def _in_rounded_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """GDN as tensor cores compute it: every operand of a product is rounded to bf16."""
    solved = _rounded(inverses(k, g, beta))
    state, outputs = q.new_zeros(len(q), k.shape[2], v.shape[2]), []
    for chunk in range(q.shape[1] // BLOCK):
        Q, K, V, gates, b = (x[:, chunk * BLOCK :][:, :BLOCK] for x in (q, k, v, g, beta))
        G, before = gates.cumsum(1)[..., None], _rounded(state)
        u = solved[:, chunk] @ _rounded(b[..., None] * (V - G.exp() * (K @ before)))
        outputs.append(G.exp() * (Q @ before) + _rounded(decays(gates) * (Q @ K.mT)) @ _rounded(u))
        state = G[:, -1:].exp() * state + K.mT @ _rounded((G[:, -1:] - G).exp() * u)
    return torch.cat(outputs, 1)


def chunked_error(*inputs: Tensor) -> Tensor:
    """A token that rounds luckily here may not in another right kernel, so its head counts too."""
    squares = (_in_rounded_chunks(*inputs) - delta_rule(*inputs)).square()
    typical = squares.mean(2, keepdim=True).maximum(squares.mean((1, 2), keepdim=True))
    return typical.sqrt().expand_as(squares)
