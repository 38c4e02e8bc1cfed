"""The ways to split an fp32 number, and the tiles that multiply its parts."""

from dataclasses import dataclass

import torch

from tirx_kernels.gemm.tilings import Tiling
from tirx_kernels.toolchain import Architecture

PADDING = 128  # the parts' rows and columns are padded to this, which every tile divides


@dataclass(frozen=True)
class Method:
    dtype: torch.dtype  # of a part; TF32 is stored as fp32
    parts: int
    hopper: Tiling

    @property
    def products(self) -> list[tuple[int, int]]:
        """The pairs of parts that matter, smallest product first."""
        return [(i, rank - i) for rank in reversed(range(self.parts)) for i in range(rank + 1)]


METHODS = {
    "bf16x6": Method(torch.bfloat16, 3, Tiling(128, 128, 64, stages=2, warps=8)),
    "tf32x3": Method(torch.float32, 2, Tiling(128, 128, 32, stages=3, warps=8)),
    "bf16x3": Method(torch.bfloat16, 2, Tiling(128, 128, 64, stages=3, warps=8)),
}


def fills(tiling: Tiling, m: int, n: int, arch: Architecture) -> bool:
    return tiling.tiles(m, n) >= arch.sms / 2


def portable_tiling(m: int, n: int, method: Method, arch: Architecture) -> Tiling:
    depth = 64 // method.dtype.itemsize
    # wgmma reads the six tiles straight from shared memory. Elsewhere they need more room.
    large = Tiling(128, 128 if arch.capability == 90 else 64, depth, stages=3, warps=8)
    return large if fills(large, m, n, arch) else Tiling(64, 64, depth, stages=3, warps=4)
