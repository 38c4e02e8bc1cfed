"""The tiles of the chunked kernels, by head size and by what the card can hold."""

from dataclasses import dataclass

from tirx_kernels.toolchain import Architecture

ROOMY = 160 << 10  # bytes of shared memory that hold three stages of every kernel
HOPPER_WIDTH = 128  # of the keys and values that scan_hopper.py takes


@dataclass(frozen=True)
class Tiling:
    block: int  # channels at a time: of the key in `solve`, and of the value elsewhere
    warps: int
    stages: int
    unroll: int = 1  # of the loop over blocks, in `keys`

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Plan:
    solve: Tiling
    scan: Tiling  # in either direction
    values: Tiling
    keys: Tiling


def plan(key_width: int, value_width: int, mild: bool, grouped: bool, arch: Architecture) -> Plan:
    """`mild` says that solve.py has little arithmetic to hide its loads behind.

    `grouped` says that g is a scalar, and that several value heads share a q and k.
    """
    roomy = arch.shared_bytes >= ROOMY
    rows = min(value_width, 64)  # one wgmma; thinner slices of a state are slower, even on idle SMs
    # CUDA 12.8's ptxas builds wrong wgmma descriptors in keys_bwd.py with four warps, or with one
    # turn of the loop over the values. Two warps use mma.sync.
    warps, half = 8 if key_width == 128 else 2, value_width // 2
    keys = Tiling(half, warps, 3) if roomy else Tiling(min(half, 32), warps, 2)
    if grouped and key_width == value_width == 128 and arch.capability == 90:
        # Triton fetches ahead only in the innermost loop. Unrolled, that is the one over heads.
        keys = Tiling(half, warps, 2, unroll=2)
    return Plan(
        # A lone warp passes results on to the next product in registers.
        solve=Tiling(16, 1, 3) if mild else Tiling(32, 1, 1),
        scan=Tiling(rows, rows // 16, 3 if roomy else 2),  # a warp holds 16 rows of the state
        values=Tiling(rows, 1, 1),
        keys=keys,
    )


def hopper_scan(states: int, arch: Architecture) -> Tiling:
    """Half a state to a block while each block gets an SM. Beyond that, halves share the loads."""
    rows = 64 if 2 * states <= arch.sms else 128
    return Tiling(rows, rows // 16, 4)
