"""Transformers' attention mask, as the few numbers that our kernels take in its place.

Transformers calls `describe` once for each forward pass and hands the result to every layer. Had an
attention no such function, it would get no mask at all, and attend to the padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")
ADVICE = 'model.set_attn_implementation("sdpa") goes back to an attention that can'


@dataclass(frozen=True)
class Mask:
    """A causal mask over `keys` slots. Spans are [start, end) of each row's real tokens."""

    keys: int
    window: int | None = None  # how many earlier tokens a query sees
    q_spans: Tensor | None = None
    k_spans: Tensor | None = None
    cu_seqlens: Tensor | None = None  # of sequences packed into the rows, laid end to end

    # With a static cache, `generate` feeds a finished mask back in, and Transformers reads this.
    ndim: ClassVar[int] = 4


def unsupported(what: str) -> ValueError:
    return ValueError(f"the patched attention cannot handle {what}; {ADVICE}")


def _recording(x: Tensor) -> bool:
    """Whether the host must not read `x`, because a graph is being built."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _refuse_any(found: Tensor, what: str) -> None:
    if _recording(found):
        torch._assert_async(~found.any(), f"the patched attention cannot handle {what}")
    elif found.any():
        raise unsupported(what)


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | Mask | None,
    config: Any,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: object,
) -> Mask:
    """Query i is token `q_offset + i` of its row, and slot j of the cache is `kv_offset + j`."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    if config.model_type not in MODEL_TYPES:
        raise unsupported(f"a model of type {config.model_type!r}")
    if use_vmap or not getattr(config, "is_causal", True):
        raise unsupported("a mask that is not causal, or has an overlay")
    if attention_mask is not None and attention_mask.dim() != 2:
        raise unsupported(f"an attention_mask of shape {tuple(attention_mask.shape)}")
    window = None if local_size is None else local_size - 1

    if mask_function is not causal_mask_function and q_length > 1:
        cu_seqlens = _packing(mask_function, batch_size, q_length, q_offset, device)
        if cu_seqlens is not None and window != 0:  # such a window parts all neighbours anyway
            return Mask(kv_length, window, cu_seqlens=cu_seqlens)

    # A static cache has slots that are not filled yet, and counts the others on the device.
    filled = q_offset + q_length - kv_offset
    if attention_mask is None and q_length > 1 and isinstance(filled, int) and filled == kv_length:
        return Mask(kv_length, window)
    real = (torch.arange(kv_length, device=device) < filled).expand(batch_size, -1)
    if attention_mask is not None:
        given = attention_mask[:, kv_offset : kv_offset + kv_length]
        real = real & torch.nn.functional.pad(given, (0, kv_length - given.shape[1]))
        runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
        _refuse_any(runs > 1, "padding between real tokens (to generate, pad on the left)")
    start = real.int().argmax(1)
    k_spans = torch.stack([start, start + real.sum(1)], dim=1)
    q_spans = (k_spans - (filled - q_length)).clamp(0, q_length)
    return Mask(kv_length, window, q_spans.int(), k_spans.int())


def _packing(
    sees: Callable[..., Tensor], batch: int, length: int, offset: int | Tensor, device: torch.device
) -> Tensor | None:
    """The `cu_seqlens` that restarting `position_ids` ask for, if they do.

    Transformers folds them into `sees(row, head, query, key)`. A sequence starts wherever a token
    does not see the one before it.
    """
    rows = torch.arange(batch, device=device)[:, None]
    tokens = torch.arange(1, length, device=device)[None, :] + offset
    _refuse_any(sees(rows, 0, tokens - 1, tokens), "tokens that see later ones")
    starts = ~sees(rows, 0, tokens, tokens - 1).expand(batch, -1)
    if _recording(starts):  # the number of sequences would be a shape that depends on data
        _refuse_any(starts, "packed position_ids under torch.compile or in a CUDA graph")
        return None
    if not starts.any():
        return None
    starts = torch.nn.functional.pad(starts, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero().flatten().int()
