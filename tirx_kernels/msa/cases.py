"""What the runner tests and times for this family."""

from random import Random

from torch import Tensor

from tirx_kernels.bench_suite.accuracy import FP32_ROUNDING
from tirx_kernels.bench_suite.drawing import some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Operator, compiled
from tirx_kernels.msa import msa_attention, msa_schedule, peers, reference
from tirx_kernels.msa.problems import Problem, drawn
from tirx_kernels.msa.tilings import WIDTH

MINIMAX = 64, 4  # heads of q, and of k and v
COOLED = {"temperature": 2.0}

PACKED = Problem("prefill, ragged", [40, 0, 9], [150, 9, 3], ragged=True)
BATCH = Problem(
    "prefill, a batch", [1300, 547, 0, 2048, 1, 271], [1300, 600, 5, 5000, 700, 100], 16, MINIMAX
)
NO_TOKENS, NO_KEYS = Problem("no tokens", [0], [5]), Problem("no keys", [20], [0], ragged=True)
CACHED = [700, 1, 300], [3000, 129, 300]

ATTENTION_TESTS = (
    PACKED.attention(),
    Problem("prefill, 16 heads", [40, 0, 9], [150, 9, 3], 2, (16, 1), ragged=True).attention(),
    Problem("prefill, 8 heads, paged", [35], [300], 2, (16, 2), paged=True, ragged=True)
    .attention(options={"causal": False}),
    Problem("prefill, nvfp4", [17], [140], 2, (6, 2), "bf16", "nvfp4", paged=True, ragged=True)
    .attention(options=COOLED),
    Problem("prefill, e4m3, not causal", [20], [130], 2, q_type="e4m3", kv_type="e4m3")
    .attention(options={"causal": False}),
    Problem("prefill, misaligned fp16", [17], [20], 1, (1, 1), "fp16", "fp16", misaligned=True)
    .attention(options={"scale": -0.05}),
    Problem("decode, paged", [2, 0, 1], [300, 5, 0], paged=True, ragged=True).attention(),
    Problem("decode, nvfp4", [1, 1], [130, 20], 2, (6, 2), kv_type="nvfp4")
    .attention(options=COOLED),
    Problem("decode, misaligned e4m3", [1], [140], 2, kv_type="e4m3", paged=True, misaligned=True)
    .attention(options={"causal": False}),
    NO_TOKENS.attention(),
    NO_KEYS.attention(),
    BATCH.attention(gpu_only=True),
    Problem("prefill, in runs", [8300], [8300], 16, (16, 1)).attention(gpu_only=True),
    Problem("prefill, captured", [200, 70], [300, 70]).attention(thorough=True, gpu_only=True),
    Problem("prefill, long paged e4m3", *CACHED, 8, (8, 2), "bf16", "e4m3", paged=True, ragged=True)
    .attention(gpu_only=True),
    Problem("prefill, long nvfp4", *CACHED, 32, (8, 2), "e4m3", "nvfp4").attention(gpu_only=True),
    Problem("decode, captured", [4] * 9, [3000] * 9, 16, MINIMAX, paged=True)
    .attention(thorough=True, gpu_only=True),
    Problem("decode, long nvfp4", [16, 3] * 8, [4000, 77] * 8, 16, MINIMAX, "e4m3", "nvfp4", True)
    .attention(gpu_only=True),
)  # fmt: skip

LONG = Problem("prefill L32k", [32768], [32768], 16, MINIMAX)
SHORT = Problem("prefill L4k", [4096], [4096], 16, MINIMAX)
DECODE = (
    Problem("decode B128 Lq1 Lk4k", [1] * 128, [4096] * 128, 16, MINIMAX, paged=True),
    # Their own pages would be 69 GB in the reference's float64. These still fill L2 twenty times.
    Problem(
        "decode B128 Lq16 Lk64k, shared pages", [16] * 128, [65536] * 128, 16, MINIMAX,
        paged=True, pool=4096,
    ),
)  # fmt: skip


def noise(*_: Tensor, scale: float = WIDTH**-0.5, **__: object) -> float:
    """In LSE, for operands of unit variance: a score's sum, and a rounding of a logarithm to 16."""
    return (0.5 * WIDTH * abs(scale) + 16) * FP32_ROUNDING


def drawn_attention(rng: Random) -> Case:
    return drawn(rng).attention(options=some(rng, causal=[False], temperature=[2.0], scale=[-0.05]))


OPERATORS = (
    Operator(
        name="msa_schedule",
        family="msa",
        function=msa_schedule,
        reference=reference.msa_schedule,
        peers=compiled(reference.msa_schedule),
        tests=(
            PACKED.schedule(spare_rows=2),
            Problem("two heads", [30, 20], [400, 130], 3, (2, 2)).schedule(),
            NO_TOKENS.schedule(),
            NO_KEYS.schedule(),
            BATCH.schedule(thorough=True, gpu_only=True),
            Problem("many rows", [5000, 70] * 3, [90000, 70] * 3, 32, ragged=True).schedule(
                gpu_only=True
            ),
        ),
        drawn=lambda rng: drawn(rng).schedule(spare_rows=rng.choice((0, 2))),
        benchmarks=(Benchmark("schedule", [LONG.schedule()], target=1.0),),
    ),
    Operator(
        name="msa_attention",
        family="msa",
        function=msa_attention,
        reference=reference.msa_attention,
        noise=noise,
        rounds_operands=True,
        peers={"dense cuDNN": peers.dense},
        tests=ATTENTION_TESTS,
        drawn=drawn_attention,
        benchmarks=(
            Benchmark("prefill", [LONG.attention(lse=False)], target=2.0),
            Benchmark("prefill, short", [SHORT.attention(lse=False)]),
            Benchmark(
                "decode",
                [p.attention(lse=False, peers=compiled(peers.gathered)) for p in DECODE],
                target=1.0,
            ),
        ),
    ),
)
