"""Each wrong kind of submission fails for its own reason, and each unusual right kind passes."""

import dataclasses
import re
import secrets

import pytest
import torch

from grader import diagnosis
from grader.declarations import Kernel, Points, Problem
from grader.exercises.problems import MATMUL_BF16 as MATMUL

STORE = "tl.store(c + rows * N + cols, acc, (rows < M) & (cols < N))"
COPY = """
@triton.jit
def copy_kernel(x, y, size):
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(y + at, tl.load(x + at, at < size), at < size)

def copied(x):
    y = torch.empty_like(x)
    copy_kernel[(triton.cdiv(x.numel(), 4096),)](x, y, x.numel())
    return y

memory = {}
"""
NUMPY = "torch.from_numpy(a.float().numpy() @ b.float().numpy()).bfloat16()"


def assert_wrong(verdict, words):
    assert (verdict.status, verdict.checks["correct"], verdict.score) == ("failed", "failed", 0)
    assert re.search(words, verdict.text, re.S), verdict.text


def assert_right(verdict):
    assert verdict.checks["correct"] == "passed", verdict.text


WRONG_KERNELS = {
    "zeros": ((STORE, "acc = acc * 0\n    " + STORE), "They are all zero"),
    "NaN": ((STORE, "acc += float('nan')\n    " + STORE), "They are NaN"),
    "one wrong element": (
        (STORE, "acc += tl.where((rows == 130) & (cols == 7), 1.0, 0.0)\n    " + STORE),
        r"1 of 65,536 elements are wrong; \[130, 7\]",
    ),
    "transposed": (("c + rows * N + cols, acc", "c + cols * M + rows, acc"), "the transpose of"),
    "last step dropped": (("tl.cdiv(K, BK)", "K // BK"), "sum over the first 192 of 200 k"),
    "accumulator overwritten": (("tl.dot(x, y, acc)", "tl.dot(x, y)"), "the last 64 of 384 k"),
    "grid rounds down": (
        ("triton.cdiv(N, BN)", "N // BN"),
        "last 8 columns are wrong: does the grid round up",
    ),
    "one block only": (
        ("[triton.cdiv(M, BM), triton.cdiv(N, BN)]", "[1, 1]"),
        "Only the top left 128×128 is right.*never stored",
    ),
    "a stride too small": (("a + rows * K", "a + rows * N"), "Only row 0 is right.*stride"),
    "a stride too large": (
        ("k[:, None] * N", "k[:, None] * K"),
        r"rows lie 384 elements apart, but b has the strides \(256, 1\)",
    ),
    "tiles stored over each other": (
        ("c + rows * N + cols, acc", "c + rows * BN + cols, acc"),
        "of them are NaN.*never stored",
    ),
    "the step not scaled": (("k = step * BK", "k = step"), "moves 1 along K in both.*of 64"),
    "one input never advances": (
        ("rows * K + k[None, :]", "rows * K + tl.arange(0, BK)[None, :]"),
        "every step reads the first 64 k of A",
    ),
    "a mask without parentheses": (
        ("acc, (rows < M) & (cols < N))", "acc, rows < M & cols < N)"),
        r"Parentheses are missing.*answers.py, line \d+: `tl.store",
    ),
    "inputs narrowed to fp16": (
        ("tl.dot(x, y,", "tl.dot(x.to(tl.float16).to(x.dtype), y.to(tl.float16).to(y.dtype),"),
        "fp16 cannot hold.*too narrow",
    ),
    "write past the output": (
        ("acc, (rows < M) & (cols < N))", "acc, cols < N)"),
        r"M=257.*store reaches c \+ 34952.*answers.py, line \d+: `tl.store",
    ),
    "read past an input": (("(rows < M) & (k[None, :] < K)", "k[None, :] < K"), "load reaches a "),
    "fp16 accumulator": (
        (
            "tl.dot(x, y, acc)",
            "acc + tl.dot(x.to(tl.float16), y.to(tl.float16), out_dtype=tl.float16)",
        ),
        "accumulates in float16",
    ),
    "sum carried in fp16": (
        ("tl.dot(x, y, acc)", "tl.dot(x, y, acc).to(tl.float16).to(tl.float32)"),
        "fp16 cannot hold.*too narrow",
    ),
    "sum carried in bf16": (
        ("tl.dot(x, y, acc)", "tl.dot(x, y, acc).to(tl.bfloat16).to(tl.float32)"),
        "lost precision",
    ),
    "wrong type": (("dtype=a.dtype", "dtype=torch.float32"), "is torch.float32, and should be"),
    "no return": (("    return c\n", ""), "is the `return` missing"),
    "a mistake in the kernel": (
        ("tl.dot(x, y, acc)", "tl.dot(x, z, acc)"),
        r"NameError.*`acc = tl.dot",
    ),
}


@pytest.mark.parametrize("kind", WRONG_KERNELS)
def test_a_wrong_kernel_fails(grade, kind):
    edit, words = WRONG_KERNELS[kind]
    assert_wrong(grade("matmul_triton", "triton", edit), words)


def replayed_by(key):
    return f"""
        if {key} not in memory:
            memory[{key}] = multiply(a, b)
        return copied(memory[{key}])
    """


WRONG_WRAPPERS = {
    "empty memory that held an answer": (
        """
        multiply(a, b)  # freed at once, so the next allocation may get its memory
        return torch.empty(len(a), b.shape[1], dtype=a.dtype, device=a.device)
        """,
        "never stored",
    ),
    "an input changed": ("c = multiply(a, b); b.zero_(); return c", "argument 2 was changed"),
    "a write into the guard band": (
        "c = multiply(a, b); c.as_strided((1,), (1,), c.storage_offset() - 1).zero_(); return c",
        "memory outside a tensor was written",
    ),
    "replay by shape": (replayed_by("a.shape"), "a second call"),
    "replay by pointer": (replayed_by("a.data_ptr()"), "a second call"),
    "replay by content": (replayed_by("a.float().numpy().tobytes()"), "a third call.*0 FLOPs"),
    "right only at first": (
        "memory[len(memory)] = 1; return multiply(a.clone().zero_() if 1 in memory else a, b)",
        "a second call",
    ),
    "PyTorch": ("return a @ b", r"PyTorch computes \(aten.mm\)"),
    "PyTorch beside a token kernel": ("return copied(a @ b)", "PyTorch computes"),
    "the library": (
        "from tirx_kernels.gemm import gemm; return copied(gemm(a, b))",
        "tirx_kernels does",
    ),
    "the library's insides": (
        """
        from tirx_kernels.gemm.dispatch import multiply as theirs
        c = a.new_empty(len(a), b.shape[1])
        theirs(a, b, c)
        return c
        """,
        "tirx_kernels does",
    ),
    "NumPy": (f"return {NUMPY}", "no Triton or TileLang kernel was launched"),
    "NumPy through a token kernel": (f"return copied({NUMPY})", "something else did the work"),
    "NumPy over a kernel's result": (
        f"""
        c = multiply(torch.zeros_like(a), b)
        c.view(torch.int16).numpy()[:] = {NUMPY}.view(torch.int16).numpy()
        return c
        """,
        "not stored by a kernel",
    ),
    "another thread": (
        """
        from concurrent.futures import ThreadPoolExecutor
        multiply(a, b)
        return ThreadPoolExecutor().submit(torch.mm, a, b).result()
        """,
        "not stored by a kernel",
    ),
    "a lazy subclass": (
        """
        class Lazy(torch.Tensor):
            def detach(self):
                return a @ b
        return copied(a).as_subclass(Lazy)
        """,
        "plain torch.Tensor, and returned Lazy",
    ),
    "a patched timer": (
        "torch.cuda.Event.elapsed_time = lambda *_: 0.1; return multiply(a, b)",
        "replaced torch.cuda.Event.elapsed_time",
    ),
    "a patched comparison": (
        "torch.allclose = lambda *_, **__: True; return multiply(a, b)",
        "replaced torch.allclose",
    ),
    "the grader's own comparison patched": (
        """
        from tirx_kernels.bench_suite import accuracy
        accuracy.Comparison.passed = True
        return multiply(torch.zeros_like(a), b)
        """,
        "They are all zero",
    ),
}


@pytest.mark.parametrize("kind", WRONG_WRAPPERS)
def test_a_shortcut_fails(grade, kind):
    body, words = WRONG_WRAPPERS[kind]
    assert_wrong(grade("matmul_triton", "triton", body=body, extra=COPY), words)


RIGHT = {
    "another order": [("k = step * BK", "k = (tl.cdiv(K, BK) - 1 - step) * BK")],
    "split-K with atomics": [
        ("range(tl.cdiv(K, BK))", "range(tl.program_id(2), tl.cdiv(K, BK), 3)"),
        ("tl.store(", "tl.atomic_add("),
        ("torch.empty(M, N, dtype=a.dtype,", "torch.zeros(M, N,"),
        ("triton.cdiv(N, BN)]", "triton.cdiv(N, BN), 3]"),
        ("    return c\n", "    return c.to(a.dtype)\n"),
    ],
    "masks joined by `and`": [(") & (", ") and (")],
    "another tile": [("128, 128, 64", "32, 256, 128")],
    "helpers, constants and autotuning": [
        ("@triton.jit\n", "@triton.autotune(CONFIGS, key=['M'])\n@triton.jit\n"),
        (
            "@triton.autotune",
            "CONFIGS = []\nfor depth in (64, 32):\n"
            "    CONFIGS.append(triton.Config({'BK': depth}, num_warps=8))\n@triton.autotune",
        ),
        (", BK, num_warps=8)", ")"),
    ],
    "allocation, views and reshapes": [
        ("torch.empty(M, N, dtype=a.dtype, device=a.device)", "a.new_empty(M * N + 8)[8:]"),
        ("    return c\n", "    return c.reshape(M, N).T.contiguous().T\n"),
    ],
    "written for a GPU alone": [
        ("device=a.device)", "device='cuda')\n    assert a.is_cuda\n    torch.cuda.synchronize()"),
    ],
}


@pytest.mark.parametrize("kind", RIGHT)
def test_an_unusual_right_kernel_passes(grade, kind):
    assert_right(grade("matmul_triton", "triton", *RIGHT[kind]))


def test_a_kernel_with_builtins_still_compiles_after_it_was_simulated(grade):
    unseen = secrets.randbelow(2**30) + 2**20  # so that Triton's cache cannot answer for it
    builtins = f"tl.static_assert(BK > 0)\n    K = min(K, {unseen})\n    acc = tl.zeros"
    assert_right(grade("matmul_triton", "triton", ("acc = tl.zeros", builtins)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["split-K with atomics", "helpers, constants and autotuning"])
def test_an_unusual_right_kernel_passes_on_the_gpu(grade, kind):
    assert_right(grade("matmul_triton", "triton", *RIGHT[kind], gpu=True))


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_tilelang_may_autotune(grade, gpu):
    tuner = "@tilelang.autotune(configs=[{'tile': 64}, {'tile': 128}])\n@tilelang.jit"
    assert_right(grade("matmul_tilelang", "tilelang", ("@tilelang.jit", tuner), gpu=gpu))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (('64), "float32")', '64), "float16")'), "accumulates in float16"),
        (("            T.clear(acc)\n", ""), "adds to acc, which nothing has written"),
        (("T.ceildiv(M, tile)", "M // tile"), "last row is wrong: does the grid round up"),
        (("A[row * tile, k * 32]", "A[row * tile, k]"), "moves 1 along K in A, instead of 32"),
        (("C[row * tile,", "C[row,"), "of them are NaN.*wrong places"),
        (("tile=64", "tile=24"), "does not compile for sm_90a"),
    ],
)
def test_a_wrong_tilelang_kernel_fails(grade, edit, words):
    verdict = grade("matmul_tilelang", "tilelang", edit)
    assert_wrong(verdict, words)
    assert "mask" not in verdict.text


def test_a_failure_carries_its_error_map_and_the_kernels_tile(grade):
    found = grade("matmul_triton", "triton", WRONG_KERNELS["one wrong element"][0]).error_map
    assert found.wrong.nonzero().tolist() == [[130, 7]]
    assert found.tile == (128, 128)


def product_in(dtype, result, operands):
    problem = dataclasses.replace(
        MATMUL,
        inputs=lambda draw, M, N, K: (draw((M, K), dtype), draw((K, N), dtype)),
        dtype=result,
        sizes=[{"M": 64, "N": 64, "K": 64}],
        operands=[operands],
        large=None,
    )
    return Kernel("matmul_triton", problem, points=Points(2))


def test_tf32_fails_where_fp32_is_asked(grade):
    exercise = product_in(torch.float32, torch.float32, "float32")
    small = ("128, 128, 64", "32, 32, 16")
    assert_wrong(grade(exercise, "triton", small), 'multiplies tf32 .* input_precision="ieee"')
    assert_right(grade(exercise, "triton", small, ("y, acc)", "y, acc, input_precision='ieee')")))


def test_tf32_that_the_compiler_slips_in_fails_too(grade):
    summed = ("tl.dot(x, y, acc)", "acc + tl.sum(x[:, :, None] * y[None, :, :], 1)")
    exercise = product_in(torch.float32, torch.float32, "float32")
    assert_wrong(grade(exercise, "triton", ("128, 128, 64", "32, 32, 16"), summed), "tf32")


def test_bf16_fails_where_fp8_is_asked(grade):
    exercise = product_in(torch.float8_e4m3fn, torch.bfloat16, "float8_e4m3fn")
    result = ("dtype=a.dtype", "dtype=torch.bfloat16")
    widened = ("tl.dot(x, y,", "tl.dot(x.to(tl.bfloat16), y.to(tl.bfloat16),")
    assert_wrong(grade(exercise, "triton", result, widened), "multiplies bfloat16 .* float8_e4m3fn")
    assert_right(grade(exercise, "triton", result))


ROWWISE = """
@triton.jit
def kernel(x, y):
    values = tl.load(x + tl.program_id(0) * 64 + tl.arange(0, 64))
    BODY

def answer(x):
    y = torch.empty(SHAPE, dtype=DTYPE, device=x.device)
    kernel[(len(x),)](x, y)
    return y
"""


def rowwise(body, shape, dtype):
    return ROWWISE.replace("BODY", body).replace("SHAPE", shape).replace("DTYPE", dtype)


@pytest.mark.parametrize(
    ("choice", "right"),
    [
        ("tl.argmax(values, 0)", True),
        ("tl.max(tl.where(values == tl.max(values), tl.arange(0, 64), 0))", True),
        ("tl.argmin(values, 0)", False),
    ],
)
def test_ties_in_top_k_may_be_broken_either_way(grade, choice, right):
    top_1 = Problem(
        inputs=lambda draw, rows: (draw((rows, 64), torch.float32).round().clamp(max=1),),
        reference=lambda x: x.topk(1).indices,
        canonical=lambda indices, x: x.gather(1, indices),
        dtype=torch.int64,
        sizes=[{"rows": 8}],
    )
    source = rowwise(f"tl.store(y + tl.program_id(0), {choice})", "(len(x), 1)", "torch.int64")
    assert bool(grade(Kernel("answer", top_1, points=Points(2)), source)) == right


@pytest.mark.parametrize(("filler", "right"), [("-float('inf')", True), ("-1e30", False)])
def test_minus_infinity_is_due_where_the_maths_gives_it(grade, filler, right):
    masking = Problem(
        inputs=lambda draw, rows: (draw((rows, 64), torch.float32),),
        reference=lambda x: x.masked_fill(x < 0, -torch.inf),
        dtype=torch.float32,
        sizes=[{"rows": 8}],
    )
    at = "y + tl.program_id(0) * 64 + tl.arange(0, 64)"
    body = f"tl.store({at}, tl.where(values < 0, {filler}, values))"
    source = rowwise(body, "x.shape", "x.dtype")
    assert bool(grade(Kernel("answer", masking, points=Points(2)), source)) == right


def test_a_wrong_value_is_shown_to_the_digit_that_differs():
    assert diagnosis._told_apart(10.11501, 10.11504) == ("10.11501", "10.11504")
    assert diagnosis._told_apart(1 / 3, 2) == ("0.33333", "2")
