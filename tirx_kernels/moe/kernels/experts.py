"""y[row] = x[tokens[row]] · w[row's expert]ᵀ, with SwiGLU and quantisation fused behind it.

A program owns one tile of a plan's rows, which all belong to one expert, and one tile of that
expert's weights. For SwiGLU the tile's first half is gate rows and its second the matching up
rows, so neither the permuted x nor gate and up ever go to memory. Programs that share weights run
side by side, and all but the first find them in L2.
"""

from typing import no_type_check

import torch
import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.moe import tilings
from tirx_kernels.moe.kernels import products
from tirx_kernels.moe.kernels.products import FP8_BLOCK
from tirx_kernels.quant.formats import amax, encode_e2m1, has_e4m3, nvfp4_scale, pack_e2m1

RUN = tl.constexpr(tilings.RUN)
NVFP4_BLOCK = tl.constexpr(16)
NEVER = tl.constexpr(2**31 - 1)


@triton.jit
@no_type_check
def _find_group(ends, E, start, BINS: tl.constexpr):
    """The expert that owns row `start`, or E if none does, and where its rows end."""
    bins = tl.arange(0, BINS)
    all_ends = tl.load(ends + bins, bins < E, NEVER)
    over = all_ends <= start
    return tl.sum(over.to(tl.int32)).to(tl.int64), tl.min(tl.where(over, NEVER, all_ends))


@triton.jit
@no_type_check
def swiglu(acc):
    halves = tl.reshape(acc, (acc.shape[0], 2, acc.shape[1] // 2))
    gate, up = tl.split(tl.permute(halves, (0, 2, 1)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
@no_type_check
def weight_rows(tile, N, GATING: tl.constexpr, COLS: tl.constexpr):
    """Past the edge they repeat the last row, which spares the main loop a mask."""
    places = tl.arange(0, COLS)
    WIDTH: tl.constexpr = COLS if GATING == "none" else COLS // 2
    cols, is_up = tl.minimum(tile * WIDTH + places % WIDTH, N - 1).to(tl.int64), places // WIDTH
    if GATING == "runs":
        return cols // RUN * (2 * RUN) + cols % RUN + (1 - is_up) * RUN
    else:
        return cols + is_up * N


@triton.jit
@no_type_check
def store_tile(ptr, values, rows, live, tile, width):
    cols = tile * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(
        ptr + rows.to(tl.int64)[:, None] * width + cols, values, live[:, None] & (cols < width)
    )


@triton.jit
@no_type_check
def _store_nvfp4(y, y_scales, global_scale, values, rows, live, tile, N, NATIVE: tl.constexpr):
    blocks = tl.reshape(values, (values.shape[0], values.shape[1] // NVFP4_BLOCK, NVFP4_BLOCK))
    g = 1.0 if global_scale is None else tl.load(global_scale)
    scales, factors = nvfp4_scale(amax(blocks, 2), g, NATIVE)
    codes = encode_e2m1(tl.reshape(blocks * factors[:, :, None], values.shape))
    store_tile(y, pack_e2m1(codes), rows, live, tile, N // 2)
    store_tile(y_scales, scales, rows, live, tile, N // NVFP4_BLOCK)


@triton.jit
@no_type_check
def _compute(
    x, w, w_scales, tokens, y, y_scales, global_scale, expert, start, end, tile,
    M, N, K, x_strides, w_strides, scale_strides,
    GATING: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    STAGES: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    rows = start + tl.arange(0, ROWS)
    sources = rows if tokens is None else tl.load(tokens + rows, rows < end, -1)
    live = (rows < end) & (sources >= 0) & (sources < M)
    w_rows = weight_rows(tile, N, GATING, COLS)
    x += sources.to(tl.int64) * x_strides[0]
    w += expert * w_strides[0] + w_rows * w_strides[1]
    if w_scales is None:
        acc = products.plain(x, x_strides[1], live, w, w_strides[2], K, DEPTH)
    else:
        w_scales += expert * scale_strides[0] + w_rows // FP8_BLOCK * scale_strides[1]
        acc = products.fp8(
            x, x_strides[1], live, w, w_strides[2], w_scales, scale_strides[2], K, STAGES, NATIVE
        )

    if GATING != "none":
        acc = swiglu(acc)
    if y_scales is None:
        store_tile(y, acc, rows, rows < end, tile, N)
    else:
        _store_nvfp4(y, y_scales, global_scale, acc, rows, rows < end, tile, N, NATIVE)


@triton.jit(do_not_specialize=["M", "R"])
@no_type_check
def experts(
    x, w, w_scales, tokens, ends, y, y_scales, global_scale,
    M, R, E, N, K, x_strides, w_strides, scale_strides,
    GATING: tl.constexpr, ROWS: tl.constexpr, TAIL: tl.constexpr, COLS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, BINS: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(N, COLS if GATING == "none" else COLS // 2)
    start, tile = tl.program_id(0) // tiles * ROWS, tl.program_id(0) % tiles
    expert, end = _find_group(ends, E, start, BINS)
    if expert >= E:  # the grid is sized for the worst routing
        return
    end = tl.minimum(end, R)
    if TAIL > 0 and end - start <= TAIL:
        _compute(
            x, w, w_scales, tokens, y, y_scales, global_scale, expert, start, end, tile,
            M, N, K, x_strides, w_strides, scale_strides, GATING, TAIL, COLS, DEPTH, STAGES, NATIVE,
        )  # fmt: skip
    else:
        _compute(
            x, w, w_scales, tokens, y, y_scales, global_scale, expert, start, end, tile,
            M, N, K, x_strides, w_strides, scale_strides, GATING, ROWS, COLS, DEPTH, STAGES, NATIVE,
        )  # fmt: skip


def prepare(
    x: Tensor, w: Tensor, w_scales: Tensor | None, tokens: Tensor | None, ends: Tensor,
    y: Tensor, y_scales: Tensor | None, global_scale: Tensor | None, gating: str, rows: int,
) -> launch.Launcher:  # fmt: skip
    """`gating` is "none", "halves" (gate rows, then up) or "runs"; `rows` is the plan's alignment.

    Without `tokens`, x is in the plan's order already.
    """
    arch, (n_experts, n, k), fp8 = launch.target(x), w.shape, w_scales is not None
    tile = tilings.tiling(rows, k, fp8, tilings.is_aligned(x, w), arch)
    native = has_e4m3(arch)
    programs = launch.ceil_div(len(y), rows) * launch.ceil_div(n, tile.cols)
    launcher = launch.triton_launcher(
        experts, (programs,), len(x), len(y), n_experts, n if gating == "none" else n // 2, k,
        x.stride(), w.stride(), None if w_scales is None else w_scales.stride(),
        gating, rows, tile.tail, tile.cols, tile.depth, tile.stages,
        triton.next_power_of_2(n_experts), native, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if fp8 and not native:
        return lambda x, w, *others: launcher(x, w.view(torch.uint8), *others)
    return launcher
