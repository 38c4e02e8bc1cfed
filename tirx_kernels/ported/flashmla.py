"""FlashMLA's calls, on `tirx_kernels.mla`."""

from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention.arguments import DTYPES
from tirx_kernels.mla import dense_mla_decode, sparse_mla_decode, sparse_mla_prefill
from tirx_kernels.mla.caches import BYTES, LATENT

__all__ = ["flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]

Maybe = Tensor | None


def flash_mla_sparse_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = LATENT,
    attn_sink: Maybe = None, topk_length: Maybe = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """(out, max_logits, lse), as `sparse_mla_prefill` gives them."""
    _check_value_width("d_v", d_v)
    return sparse_mla_prefill(
        q, kv, indices, scale=sm_scale, sinks=attn_sink, topk_length=topk_length
    )


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[object, None]:
    """A placeholder for `flash_mla_with_kvcache`, which plans its work from the shapes alone."""
    return object(), None


def flash_mla_with_kvcache(
    q: Tensor, k_cache: Tensor, block_table: Maybe, cache_seqlens: Maybe, head_dim_v: int,
    tile_scheduler_metadata: object, num_splits: object = None, softmax_scale: float | None = None,
    causal: bool = False, is_fp8_kvcache: bool = False, indices: Maybe = None,
    attn_sink: Maybe = None, extra_k_cache: Maybe = None, extra_indices_in_kvcache: Maybe = None,
    topk_length: Maybe = None, extra_topk_length: Maybe = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(out, lse) of `sparse_mla_decode` or, without `indices`, of `dense_mla_decode`."""
    _check_value_width("head_dim_v", head_dim_v)
    cache = f"k_cache, with is_fp8_kvcache={is_fp8_kvcache},"
    launch.check_tensor(cache, k_cache, 4, BYTES if is_fp8_kvcache else DTYPES)
    if indices is not None:
        if causal:
            raise ValueError("causal must be False with indices, which carry the mask themselves")
        return sparse_mla_decode(
            q, k_cache, indices, scale=softmax_scale, sinks=attn_sink, topk_length=topk_length,
            extra_cache=extra_k_cache, extra_indices=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length,
        )  # fmt: skip
    sparse_only = extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length
    if any(x is not None for x in sparse_only):
        raise ValueError("topk_length and the extra_ arguments need indices, got None")
    if block_table is None or cache_seqlens is None:
        raise ValueError("without indices, both block_table and cache_seqlens are needed")
    return dense_mla_decode(
        q, k_cache, block_table, cache_seqlens, causal=causal, scale=softmax_scale, sinks=attn_sink
    )


def _check_value_width(name: str, width: int) -> None:
    if width != LATENT:
        raise ValueError(f"{name} must be {LATENT}, got {width}")
