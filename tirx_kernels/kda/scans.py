"""The backward's two scans in one launch.

Neither needs the other's results, and each is a chain of small products that leaves most of its SM
idle, or with few heads, most SMs.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch
from tirx_kernels.kda import chunks as layout
from tirx_kernels.kda.scan import delta_scan
from tirx_kernels.kda.scan_bwd import delta_scan_bwd
from tirx_kernels.kda.settings import Inputs, Settings
from tirx_kernels.kda.tilings import Tiling


@triton.jit(do_not_specialize=layout.DYNAMIC)
@no_type_check
def delta_scans(
    v, w, initial, do, dfinal, bounds, decayed, pairs, factors,
    states, updates, dinitial, dstates, dwritten,
    v_strides, w_strides, initial_strides, do_strides, dfinal_strides, chunks, length, heads, group,
    LOGITS: tl.constexpr, WIDE_G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    if tl.program_id(1) == 0:
        delta_scan(
            v, w, initial, bounds, decayed, pairs, factors, None, None, states, updates,
            v_strides, w_strides, initial_strides, chunks, length, heads, group,
            LOGITS, WIDE_G, K, V, BLOCK, STAGES,
        )  # fmt: skip
    else:
        delta_scan_bwd(
            do, dfinal, bounds, decayed, pairs, factors, dinitial, dstates, dwritten,
            do_strides, dfinal_strides, chunks, length, heads, group, WIDE_G, K, V, BLOCK, STAGES,
        )  # fmt: skip


def prepare(
    do: Tensor, dfinal: Tensor | None, x: Inputs, bounds: Tensor | None, settings: Settings,
    tiling: Tiling,
) -> launch.Launcher:  # fmt: skip
    """The launcher takes the kernel's tensors, from `v` to `dwritten`."""
    (sequences, chunks), (_, length, heads, width) = layout.count_chunks(x.q, bounds), do.shape
    return launch.triton_launcher(
        delta_scans, (sequences * heads * width // tiling.block, 2),
        *map(layout.strides, (x.v, x.w, x.initial_state, do, dfinal)), chunks, length, heads,
        heads // x.q.shape[2], settings.beta_is_logit and x.w is not None, x.g.dim() == 4,
        x.q.shape[3], width, tiling.block, tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
