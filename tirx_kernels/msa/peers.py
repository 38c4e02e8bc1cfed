"""What a PyTorch user would run instead."""

import torch
from torch import Tensor

from tirx_kernels.attention.cases import cudnn
from tirx_kernels.msa.tilings import BLOCK, WIDTH


def dense(q: Tensor, k: Tensor, v: Tensor, q2k: Tensor, **_: Tensor) -> Tensor:
    """Causal attention of one sequence over all its keys: what the sparsity is meant to save."""
    return cudnn(q[None], k[None], v[None], causal=True)


def gathered(
    q: Tensor, k: Tensor, v: Tensor, q2k: Tensor, *,
    cu_seqlens_q: Tensor, page_table: Tensor, seqused_k: Tensor,
) -> Tensor:  # fmt: skip
    """Causal and paged, for full lists and equally many tokens in each sequence."""
    (kv_heads, tokens, _), new = q2k.shape, len(q) // len(seqused_k)
    token, head, within = (torch.arange(n, device=q.device) for n in (tokens, kv_heads, BLOCK))
    pages = page_table[(token // new)[:, None], q2k], head[:, None, None]
    keys, values = (x[pages].flatten(2, 3).to(q.dtype) for x in (k, v))
    last = seqused_k[token // new] - new + token % new
    seen = (q2k[..., None] * BLOCK + within).flatten(2) <= last[:, None]
    scores = q.view(tokens, kv_heads, -1, WIDTH).transpose(0, 1) @ keys.mT
    scores = torch.where(seen[:, :, None], scores.float() * WIDTH**-0.5, -torch.inf)
    return (scores.softmax(-1).to(q.dtype) @ values).transpose(0, 1).flatten(1, 2)
