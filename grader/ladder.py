"""The ladder: the labs' matrix products at 4096³, from the first to the library's."""

import sys
from typing import TYPE_CHECKING

from grader import speed
from grader.errors import UsageError
from tirx_kernels import viz
from tirx_kernels.bench_suite import results

if TYPE_CHECKING:
    from tirx_kernels.viz.style import Picture

CARD = "NVIDIA H100 80GB HBM3"
RUNGS = {  # by precision: lab, exercise, idea
    "fp32": [
        ("lab1", "matmul_naive", "a thread for each element"),
        ("lab1", "matmul_coalesced", "coalesced"),
        ("lab2", "matmul_shared", "shared tiles"),
        ("lab2", "matmul_microtiles", "microtiles"),
        ("lab2", "matmul_fp32_triton", "the same in Triton"),
    ],
    "bf16": [
        ("lab3", "matmul_tilelang", "tensor cores, TileLang"),
        ("lab3", "matmul_triton", "tensor cores, Triton"),
        ("lab4", "matmul_stages", "cp.async stages, in 99 KB"),
        ("lab4", "matmul_tma", "TMA loads, in 99 KB"),
        ("lab4", "matmul_ring", "warp roles, in 99 KB"),
        ("lab4", "matmul_persistent", "persistent, with wgmma"),
    ],
}


def ladder(lab: str = "lab4") -> "Picture":
    """The solutions' recorded speeds up to this lab, beside the library's and cuBLAS's."""
    labs = sorted({rung[0] for rungs in RUNGS.values() for rung in rungs})
    if lab not in labs:
        raise UsageError(f"the ladder has no {lab!r}; it climbs through {', '.join(labs)}")
    ratios = results.load(speed.SHIPPED)["ratios"][CARD]
    library = results.by_case(results.recorded())
    flights = {}
    for precision, rungs in RUNGS.items():
        flight = {
            f"lab {of[3:]}: {idea}": ratios[exercise]
            for of, exercise, idea in rungs
            if of <= lab and exercise in ratios
        }
        if any(of <= lab for of, _, _ in rungs):
            flight["tirx_kernels.gemm"] = library[f"4096x4096x4096 {precision}"]["speed"]
            flights[precision] = flight
    return viz.ladders(flights, f"4096³ GEMM, recorded on an {CARD}")


if __name__ == "__main__":  # python -m grader.ladder docs/ladder.png
    ladder().savefig(sys.argv[1], facecolor="white")
