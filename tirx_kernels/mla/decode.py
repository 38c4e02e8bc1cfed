"""Latent attention over paged caches: three sets of checks before one registered operator."""

from typing import Any

import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import DTYPES, check_beside, sink_logits
from tirx_kernels.mla import arguments, dispatch
from tirx_kernels.mla.arguments import INDEX
from tirx_kernels.mla.caches import E4M3, LATENT, WINDOW
from tirx_kernels.mla.settings import Settings
from tirx_kernels.quant.storage import as_bytes

Maybe = Tensor | None


def sparse_mla_decode(
    q: Tensor, cache: Tensor, indices: Tensor, *,
    scale: float | None = None, sinks: Maybe = None, topk_length: Maybe = None,
    extra_cache: Maybe = None, extra_indices: Maybe = None, extra_topk_length: Maybe = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Attention of q [B, Lq, H, D] over the cache rows that `indices` [B, Lq, topk] picks.

    The cache is [pages, page size, 1, D] in q's type, or bytes in one of FlashMLA's FP8 formats:
    656 a token for D = 576, and 584 for D = 512. An index is page · page size + row. One outside
    the cache is skipped, as are a sequence's slots from `topk_length[b]` on. A second cache of the
    same format joins the softmax with the three `extra_` arguments.

    Returns O [B, Lq, H, 512] and fp32 LSE [B, H, Lq]. A token with no key gives 0 and +inf.
    """
    arguments.check_queries(q, 4, DTYPES)
    _check_selection("", q, cache, indices, topk_length)
    if extra_cache is not None or extra_indices is not None or extra_topk_length is not None:
        if extra_cache is None or extra_indices is None:
            raise ValueError("a second cache needs both extra_cache and extra_indices")
        _check_selection("extra_", q, extra_cache, extra_indices, extra_topk_length)
        launch.check_matching("extra_cache", extra_cache, "cache", cache)
    o, lse = _decode(
        q, cache, indices, topk_length, extra_cache, extra_indices, extra_topk_length,
        sink_logits(sinks, q), arguments.factor("scale", scale, q.shape[3] ** -0.5), 1.0,
        False, False, 0,
    )  # fmt: skip
    return o, lse.transpose(1, 2).contiguous()


def dense_mla_decode(
    q: Tensor, cache: Tensor, page_table: Tensor, seqused_k: Tensor, *,
    causal: bool = True, scale: float | None = None, sinks: Maybe = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Latent attention of q [B, Lq, H, D] over all the keys of each sequence.

    Key j of sequence b is row j % page size of page `page_table[b, j // page size]`. There are
    `seqused_k[b]` of them, the new tokens included. The cache and the results are as in
    `sparse_mla_decode`.
    """
    arguments.check_queries(q, 4, DTYPES)
    arguments.check_cache("cache", cache, q)
    arguments.check_shape("page_table", page_table, (q.shape[0], "columns"), INDEX, q)
    check_beside("seqused_k", seqused_k, (q.shape[0],), INDEX, q)
    o, lse = _decode(
        q, cache, page_table.unsqueeze(1).expand(-1, q.shape[1], -1), seqused_k, None, None, None,
        sink_logits(sinks, q), arguments.factor("scale", scale, q.shape[3] ** -0.5), 1.0,
        True, arguments.flag("causal", causal), 0,
    )  # fmt: skip
    return o, lse.transpose(1, 2).contiguous()


def mla_dsv4(
    q: Tensor, window_pool: Tensor, indices: Tensor, lens: Tensor, *, compressed_pool: Maybe = None,
    bmm1: float | None = None, bmm2: float = 1.0, sinks: Maybe = None,
) -> Tensor:  # fmt: skip
    """DeepSeek-V4's attention of q [T, H, 512] over a sliding window and compressed rows.

    A pool is [rows, 512] or [pages, page size, 512], and like q it is bf16 or plain e4m3. The first
    128 columns of `indices` [T, 128 + k] address the rows of `window_pool`, and the rest those of
    `compressed_pool`, or of the first again if there is none. Column c counts if c < `lens[t]` and
    its index is inside the pool. Scores are multiplied by `bmm1`, and the bf16 result by `bmm2`.
    """
    launch.check_tensor("q", q, 3, (torch.bfloat16, E4M3))
    arguments.check_shape("q", q, ("T", "H", LATENT), (q.dtype,), q)
    window = _paged("window_pool", window_pool, q)
    second = window if compressed_pool is None else _paged("compressed_pool", compressed_pool, q)
    arguments.check_shape("indices", indices, (q.shape[0], "128 + k"), INDEX, q)
    if indices.shape[1] < WINDOW:
        raise ValueError(
            f"indices must have at least the window's {WINDOW} columns, "
            f"got shape {tuple(indices.shape)}; pad it with -1"
        )
    check_beside("lens", lens, (q.shape[0],), INDEX, q)
    o: Tensor = _decode(
        q.unsqueeze(1), window, indices[:, None, :WINDOW], lens,
        second, indices[:, None, WINDOW:], lens, sink_logits(sinks, q),
        arguments.factor("bmm1", bmm1, LATENT**-0.5), arguments.factor("bmm2", bmm2, 1.0),
        False, False, WINDOW,
    )[0]  # fmt: skip
    return o.squeeze(1)


def _check_selection(prefix: str, q: Tensor, cache: Tensor, indices: Tensor, length: Maybe) -> None:
    arguments.check_cache(f"{prefix}cache", cache, q)
    arguments.check_shape(f"{prefix}indices", indices, (*q.shape[:2], "topk"), INDEX, q)
    arguments.check_lengths(f"{prefix}topk_length", length, q)


def _paged(name: str, pool: Tensor, q: Tensor) -> Tensor:
    flat = not isinstance(pool, Tensor) or pool.dim() < 3
    shape = ("rows", LATENT) if flat else ("pages", "page size", LATENT)
    arguments.check_shape(name, pool, shape, (q.dtype,), q)
    return pool[:, None, None] if flat else pool.unsqueeze(2)


def _allocate(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    dtype = torch.bfloat16 if q.dtype == E4M3 else q.dtype
    o = q.new_empty((*q.shape[:3], LATENT), dtype=dtype)
    return o, q.new_empty(q.shape[:3], dtype=torch.float32)


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    o, lse = _allocate(*args)
    if o.numel():
        tensors = [x if x is None else as_bytes(x) for x in args[:8]]
        dispatch.forward(*tensors, o, lse, None, settings=Settings(*args[8:]))
    return o, lse


_decode = launch.register(
    "mla_decode(Tensor q, Tensor cache, Tensor indices, Tensor? lengths, "
    "Tensor? cache2, Tensor? indices2, Tensor? lengths2, Tensor? sinks, "
    "float scale, float out_scale, bool dense, bool causal, int counted) -> (Tensor, Tensor)",
    _run,
    _allocate,
)
