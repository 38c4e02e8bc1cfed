"""The indexer's scores, plain and paged: their checks, and their registration with PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.mla import caches
from tirx_kernels.mla.arguments import INDEX, check_shape, flag
from tirx_kernels.mla.caches import E4M3, INDEXER_HEADS, INDEXER_SCALE_BYTES, INDEXER_WIDTH
from tirx_kernels.quant.storage import as_bytes

Maybe = Tensor | None
MAX_KEYS = 2**30  # leaves room in int32 for rounding up to whole blocks
FP32 = (torch.float32,)
PACKED_E2M1 = (torch.uint8, torch.float4_e2m1fn_x2)
UE8M0 = (torch.uint8, torch.float8_e8m0fnu)


def mqa_logits(
    q: Tensor, k: Tensor, k_scales: Tensor, weights: Tensor, start: Tensor, end: Tensor, *,
    q_scales: Maybe = None, clean_logits: bool = True, max_keys: int | None = None,
) -> Tensor:  # fmt: skip
    """The indexer's scores: out[i, j] = Σ_h weights[i, h] · relu(q[i, h] · k[j]) · k_scales[j].

    q [T, H, 128] and k [S, 128] are e4m3. Or both are mxfp4 as `quant_mx` makes it, with ue8m0
    `q_scales` [T, H, 4] and `k_scales` [S, 4]. The result is fp32 [T, S]. Outside
    `start[i]` ≤ j < `end[i]` it is -inf, or unspecified without `clean_logits`.
    With `max_keys` the result is [T, max_keys], and key j is in column j - `start[i]`.
    """
    mx = _check_queries(q, 3, q_scales)
    check_shape("k", k, ("S", q.shape[2]), PACKED_E2M1 if mx else (E4M3,), q)
    keys = _count("k's length", k.shape[0])
    if mx:
        check_shape("k_scales", k_scales, (keys, INDEXER_SCALE_BYTES), UE8M0, q)
    else:
        check_shape("k_scales", k_scales, (keys,), FP32, q)
    check_shape("weights", weights, tuple(q.shape[:2]), FP32, q)
    for name, x in (("start", start), ("end", end)):
        check_shape(name, x, (q.shape[0],), INDEX, q)
    out: Tensor = _plain(
        q, q_scales, weights, k, k_scales, start, end,
        keys if max_keys is None else _count("max_keys", max_keys),
        flag("clean_logits", clean_logits), max_keys is not None,
    )  # fmt: skip
    return out


def mqa_logits_paged(
    q: Tensor, cache: Tensor, weights: Tensor, context_lens: Tensor, page_table: Tensor,
    max_len: int, *, q_scales: Maybe = None, clean_logits: bool = True,
) -> Tensor:  # fmt: skip
    """`mqa_logits` of q [B, n, H, 128] over a paged cache, as fp32 [B · n, max_len].

    The cache is uint8 [pages, page size, 1, 132]: a page holds all its e4m3 codes, and then an
    fp32 scale for each key. With mxfp4 queries it is [..., 68], and a key has four ue8m0 scales.
    Token i of sequence b scores the first `context_lens[b, i]` keys of the pages `page_table[b]`.
    `weights` is [B · n, H].
    """
    _check_queries(q, 4, q_scales)
    batch, tokens, heads, width = q.shape
    shape = "pages", "page size", 1, width + INDEXER_SCALE_BYTES
    check_shape("cache", cache, shape, (torch.uint8,), q)
    check_shape("weights", weights, (batch * tokens, heads), FP32, q)
    check_shape("context_lens", context_lens, (batch, tokens), INDEX, q)
    check_shape("page_table", page_table, (batch, "columns"), INDEX, q)
    out: Tensor = _paged(
        q, q_scales, weights, cache, context_lens, page_table,
        _count("max_len", max_len), flag("clean_logits", clean_logits),
    )  # fmt: skip
    return out


def _check_queries(q: Tensor, rank: int, q_scales: Maybe) -> bool:
    """Also says whether they are mxfp4."""
    launch.check_tensor("q", q, rank, (E4M3, *PACKED_E2M1))
    mx = q.dtype != E4M3
    width = INDEXER_WIDTH // 2 if mx else INDEXER_WIDTH
    if q.shape[-1] != width or q.shape[-2] > INDEXER_HEADS:
        raise ValueError(
            f"q must have up to {INDEXER_HEADS} heads of {width} bytes, got shape {tuple(q.shape)}"
        )
    if mx:
        check_shape("q_scales", q_scales, (*q.shape[:-1], INDEXER_SCALE_BYTES), UE8M0, q)
    elif q_scales is not None:
        raise ValueError("q_scales is for mxfp4, but q is e4m3; multiply its scales into weights")
    return mx


def _count(name: str, value: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not 0 <= value <= MAX_KEYS:
        raise ValueError(f"{name} must be from 0 to {MAX_KEYS}, got {value}")
    return value


@launch.prepared
def _score(*tensors: Any, clean: bool, shifted: bool) -> launch.Launcher:
    from tirx_kernels.mla import logits_kernel

    arch = launch.supported_target("mqa_logits", "q", tensors[0])
    return logits_kernel.prepare(*tensors, arch=arch, clean=clean, shifted=shifted)


def _allocate(q: Tensor, q_scales: Maybe, weights: Tensor, *more: Any) -> Tensor:
    return weights.new_empty((weights.shape[0], more[4]))


def _allocate_paged(q: Tensor, q_scales: Maybe, weights: Tensor, *more: Any) -> Tensor:
    return weights.new_empty((weights.shape[0], more[3]))


def _run(
    q: Tensor, q_scales: Maybe, weights: Tensor, k: Tensor, k_scales: Tensor,
    start: Tensor, end: Tensor, columns: int, clean: bool, shifted: bool,
) -> Tensor:  # fmt: skip
    out = weights.new_empty((len(weights), columns))
    if out.numel():  # each token is a sequence, and each key a page
        q_scales = None if q_scales is None else as_bytes(q_scales).unsqueeze(1)
        _score(
            as_bytes(q).unsqueeze(1), q_scales, weights, as_bytes(k)[:, None, None],
            (k_scales[:, None] if q_scales is None else as_bytes(k_scales))[:, None, None],
            None, start, end.unsqueeze(1), out, clean=clean, shifted=shifted,
        )  # fmt: skip
    return out


def _run_paged(
    q: Tensor, q_scales: Maybe, weights: Tensor, cache: Tensor, context_lens: Tensor,
    page_table: Tensor, columns: int, clean: bool,
) -> Tensor:  # fmt: skip
    out = weights.new_empty((len(weights), columns))
    if out.numel():
        caches.check_packed("cache", cache)
        (pages, page_size), width = cache.shape[:2], q.shape[3]
        codes, scales = cache.flatten(1).tensor_split([page_size * width], 1)
        scales = scales.view(pages, page_size, 1, INDEXER_SCALE_BYTES)
        _score(
            as_bytes(q), None if q_scales is None else as_bytes(q_scales), weights,
            codes.view(pages, page_size, 1, width),
            scales.view(torch.float32) if q_scales is None else scales,
            page_table, None, context_lens, out, clean=clean, shifted=False,
        )  # fmt: skip
    return out


_plain = launch.register(
    "mqa_logits(Tensor q, Tensor? q_scales, Tensor weights, Tensor k, Tensor k_scales, "
    "Tensor start, Tensor end, SymInt columns, bool clean, bool shifted) -> Tensor",
    _run,
    _allocate,
)
_paged = launch.register(
    "mqa_logits_paged(Tensor q, Tensor? q_scales, Tensor weights, Tensor cache, "
    "Tensor context_lens, Tensor page_table, SymInt columns, bool clean) -> Tensor",
    _run_paged,
    _allocate_paged,
)
