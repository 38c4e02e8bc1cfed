"""Block-scaled attention on Hopper: decode each operand once, then run dense attention's `Block`.

Hopper's tensor cores take no scales, so the products are in bf16 either way. Decoding in the loop
would repeat the work for every tile of queries, on units that the softmax already keeps busy.
The scales that cover whole tensors lie on the device, so this kernel reads its own from there.
"""

import functools
from typing import Any, no_type_check

import tilelang.language as T
import torch
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.attention import hopper as dense
from tirx_kernels.attention import hopper_pieces as pieces
from tirx_kernels.attention.blockscaled import widening
from tirx_kernels.attention.blockscaled.widening import CAP_SCALE, N_FACTORS, SCALE, V_SCALE
from tirx_kernels.attention.hopper_pieces import Band, LazySoftmax, QueryTiles
from tirx_kernels.attention.settings import Settings


class ScaledSoftmax(LazySoftmax):
    """Its result is multiplied by `v_scale`."""

    def __init__(self, rows: int, scale: Any, v_scale: Any) -> None:
        super().__init__(rows, scale)
        self.v_scale = v_scale

    def finish(self, acc: Any, sink: Any) -> Any:
        self.scale_values(acc)
        return super().finish(acc, sink)

    @T.inline
    @no_type_check
    def scale_values(self, acc):
        for r, c in T.Parallel(*acc.shape):
            acc[r, c] *= self.v_scale


class ScaledBlock(dense.Block):
    @no_type_check
    def __init__(self, tile, roles, tensors, sink_of, band, Factors, capped):
        scale = T.alloc_var("float32", init=Factors[SCALE.value])
        cap_scale = T.alloc_var("float32", init=Factors[CAP_SCALE.value])[0] if capped else None
        super().__init__(tile, roles, tensors, sink_of, band, None, cap_scale)
        self.softmax = ScaledSoftmax(tile.queries, scale[0], Factors[V_SCALE.value])


@functools.cache
def build(tile: dense.Tiling, capped: bool) -> Any:
    B, Lq, Lk, Hq, Hkv, D = T.dynamic("B, Lq, Lk, Hq, Hkv, D")
    roles = dense.roles_for(tile)

    @T.prim_func
    @no_type_check
    def attention_scaled_hopper(
        Q: pieces.strided("q", (B, Lq, Hq, D), torch.bfloat16),
        K: pieces.strided("k", (B, Lk, Hkv, D), torch.bfloat16),
        V: pieces.strided("v", (B, Lk, Hkv, D), torch.bfloat16),
        Out: pieces.strided("o", (B, Lq, Hq, D), torch.bfloat16),
        Lse: T.Tensor((B, Hq, Lq), "float32"),
        Sinks: T.Tensor((T.dynamic("S"),), "float32"),
        Factors: T.Tensor((N_FACTORS,), "float32"),
        has_sinks: T.int32,
        low: T.int32,
        high: T.int32,
        fold: T.int32,
        blocks: T.int32,
    ):
        with T.Kernel(blocks, threads=roles.threads):
            tensors, band = (Q, K, V, Out, Lse), Band(low, high, Lk)
            sink_of = functools.partial(dense.sink_if_given, Sinks, has_sinks)
            block = ScaledBlock(tile, roles, tensors, sink_of, band, Factors, capped)
            block.work(roles, QueryTiles(B, Hq, Lq, tile.queries, fold, blocks))

    return pieces.compiled(attention_scaled_hopper, capped)


def prepare(v: Tensor, o: Tensor, format: str, settings: Settings) -> launch.Launcher:
    """The launcher takes what the portable kernel's does."""
    tile = dense.tiling_for(o.shape[3], o.shape[1])
    kernel, placement = build(tile, bool(settings.softcap)), dense.placement(o, v, tile, settings)
    widen = widening.prepare(format, settings)

    def launcher(*tensors: Any) -> None:
        o, lse, sinks = tensors[8:11]
        *operands, factors = widen(*tensors[:8])
        views = (pieces.addressable(x)(x) for x in (*operands, o))
        given = sinks is not None
        kernel(*views, lse, sinks if given else factors, factors, int(given), *placement)

    return launcher
