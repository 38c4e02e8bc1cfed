"""The family's maths in plain PyTorch, in the precision of its inputs.

The truth goes token by token. With `operands`, a chunk is instead solved at once, and what tensor
cores would be fed is rounded to that type: this shows how far a right kernel may err.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tirx_kernels.kda.settings import CHUNK, Inputs


def log_decay(
    g: Tensor, A_log: Tensor | None = None, dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
) -> Tensor:  # fmt: skip
    """The map of g [B, T, Hv, K or 1]."""
    if A_log is None:
        return g
    repeats = g.shape[2] // len(A_log)
    rate = A_log.exp().repeat_interleave(repeats)[:, None]
    if dt_bias is not None:
        g = g + dt_bias.view(len(A_log), -1).repeat_interleave(repeats, 0)
    return -rate * _softplus(g) if lower_bound is None else lower_bound * _sigmoid(rate * g)


def _sigmoid(x: Tensor) -> Tensor:
    """The slope of `x.sigmoid()` is y (1 − y), which loses all its digits as y nears 1."""
    return functional.logsigmoid(x).exp()


def _softplus(x: Tensor) -> Tensor:
    return -functional.logsigmoid(-x)


def _terms(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, w: Tensor | None = None, *,
    scale: float | None = None, normalize_qk: bool = False, beta_is_logit: bool = False,
    **gate: Any,
) -> list[Tensor]:  # fmt: skip
    """scale · q, k, g, b k and w v, mapped, and each as [B, Hv, T, channels]."""
    if normalize_qk:
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // max(x.shape[2], 1), 2) for x in (q, k))
    b, w = (beta[..., None], beta[..., None]) if w is None else (beta, w)
    if beta_is_logit:
        b, w = b.sigmoid(), w.sigmoid()
    g = log_decay(g if g.dim() == 4 else g[..., None], **gate)
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    return [x.transpose(1, 2) for x in (q, k, g, b * k, w * v)]


def token_by_token(state: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
    """The recurrence. `state` is Sᵀ, [N, Hv, V, K]."""
    outputs = []
    for q, k, g, erase, write in zip(*(x.split(1, 2) for x in terms), strict=True):
        state = state * g.exp()
        u = write - erase @ state.mT
        state = torch.addcmul(state, u.mT, k)
        outputs.append(q @ state.mT)
    return torch.cat(outputs, 2), state


def all_at_once(state: Tensor, *terms: Tensor, operands: torch.dtype) -> tuple[Tensor, Tensor]:
    """The same, as solve.py and scan.py arrange it."""

    def fed(x: Tensor) -> Tensor:
        return x.to(operands).to(x.dtype)

    q, k, g, erase, write = terms
    eye = torch.eye(q.shape[2], dtype=q.dtype, device=q.device)
    later = torch.ones_like(eye, dtype=torch.bool).tril(-1)
    decays = torch.where(later[..., None], g[..., None, :], 0).cumsum(2).exp()  # at [i, j]: j to i
    since, keys = g.cumsum(2).exp(), fed(decays * k[:, :, None])
    scores, overlaps = (torch.einsum("nhic,nhijc->nhij", fed(x), keys) for x in (q, erase))
    inverse = torch.linalg.solve_triangular(eye + fed(overlaps.tril(-1)), eye, upper=False)
    u = fed(fed(inverse) @ fed(write - fed(erase * since) @ fed(state).mT))
    o = fed(q * since) @ fed(state).mT + fed(scores.tril()) @ u
    return o, state * since[:, :, -1:] + u.mT @ keys[:, :, -1]


def delta_rule(
    *inputs: Tensor, initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None,
    operands: torch.dtype | None = None, **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`kda`, `gdn` and `gdn2`. Sequences go side by side, and autograd keeps a state per chunk."""
    q, _, v = inputs[:3]
    batch, length = q.shape[:2]
    bounds = torch.arange(batch + 1, device=q.device) * length if cu_seqlens is None else cu_seqlens
    lengths, state = bounds.diff(), initial_state
    if state is None:
        state = v.new_zeros(len(lengths), *v.shape[2:], q.shape[3])
    longest = max(lengths.tolist(), default=0)
    if not longest:
        return v.where(v.new_tensor(False, dtype=torch.bool), 0), state.clone()  # v may hold NaN
    places = torch.arange(longest, device=q.device)
    real, rows = places < lengths[:, None], bounds[:-1, None] + places
    if cu_seqlens is not None:  # padding repeats a real token, and is then made to do nothing
        inputs = tuple(x[0, torch.where(real, rows, bounds[0])] for x in inputs)
    advance = functools.partial(all_at_once, operands=operands) if operands else token_by_token

    def run(state: Tensor, real: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
        terms = (torch.where(real[:, None, :, None], x, 0) for x in _terms(*chunk, **options))
        return advance(state, *terms)

    outputs = []
    for chunk in zip(*(x.split(CHUNK, 1) for x in (real, *inputs)), strict=True):
        o, state = checkpoint(run, state, *chunk, use_reentrant=False, preserve_rng_state=False)
        outputs.append(o.transpose(1, 2))
    o = torch.cat(outputs, 1)
    if cu_seqlens is not None:
        o = v.new_zeros(v.shape[1:]).index_put((rows[real],), o[real])[None]
    return o, state


def delta_bwd(
    do: Tensor, *inputs: Tensor, dstate: Tensor | None = None, **options: Any
) -> list[Tensor]:
    """The gradients of the inputs that are given, by autograd."""
    inputs = tuple(x.detach().requires_grad_() for x in inputs)
    names = [name for name in Inputs._fields if options.get(name) is not None]
    named = {name: options[name].detach().requires_grad_() for name in names}
    with torch.enable_grad():
        o, state = delta_rule(*inputs, **options | named)
        loss = (o * do).sum() + (0 if dstate is None else (state * dstate).sum())
    return list(torch.autograd.grad(loss, (*inputs, *named.values()), materialize_grads=True))


def delta_decode(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, slots: Tensor, *,
    w: Tensor | None = None, accepted: Tensor | None = None, **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count, length = q.shape[:2]
    o, terms = torch.zeros_like(v), _terms(q, k, v, g, beta, w, **options)
    slots = slots if slots.dim() == 2 else slots[:, None].expand(count, length)
    if not o.numel():
        return o, state
    last = 0 if accepted is None else accepted.clamp(1, length) - 1
    home = slots[torch.arange(count, device=q.device), last]
    live = (home >= 0) & (home < len(state))
    carried = state[torch.where(live, home, 0)]
    for t, slot in enumerate(slots.unbind(1)):
        real = live & (slot >= 0) & (slot < len(state))
        out, after = token_by_token(carried[real], *(x[real, :, t : t + 1] for x in terms))
        o[real, t], carried[real], state[slot[real]] = out[:, :, 0], after, after
    return o, state


def selective_state_update(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, *, z: Tensor | None = None, dt_bias: Tensor | None = None,
    dt_softplus: bool = False, state_batch_indices: Tensor | None = None, pad_slot_id: int = -1,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    slots = torch.arange(len(x), device=x.device)
    live = slots >= 0
    if state_batch_indices is not None:
        slots = state_batch_indices
        live = (slots != pad_slot_id) & (slots >= 0) & (slots < len(state))
    s = state.new_zeros(len(x), *state.shape[1:])
    s[live] = state[slots[live]]
    step = dt if dt_bias is None else dt + dt_bias
    step = _softplus(step) if dt_softplus else step
    B, C = (each.repeat_interleave(x.shape[-2] // B.shape[-2], -2) for each in (B, C))
    y = torch.empty_like(x)
    by_token = ((each[:, None] if x.dim() == 3 else each).unbind(1) for each in (y, x, step, B, C))
    for out, value, delta, into, out_of in zip(*by_token, strict=True):
        s = s * (delta[..., None] * A).exp() + (delta * value)[..., None] * into[:, :, None]
        out.copy_((s * out_of[:, :, None]).sum(3))
    state[slots[live]] = s[live]
    y = y if D is None else y + D * x
    return y if z is None else y * functional.silu(z), state
