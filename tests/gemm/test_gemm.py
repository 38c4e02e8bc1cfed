"""The parts of the contract that the battery's cases do not reach."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tirx_kernels import launch, sim, toolchain
from tirx_kernels.bench_suite import battery
from tirx_kernels.bench_suite.spec import empty_draw
from tirx_kernels.gemm import cases, gemm, tilings
from tirx_kernels.gemm.dispatch import order_of

GEMM = cases.OPERATORS[0]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def integers(*shape, device="cpu", dtype=torch.bfloat16):
    """Products of these are exact in fp32, whatever the order of the sum."""
    return torch.randint(-2, 3, shape, device=device, dtype=torch.int8).to(dtype)


def exact(a, b):
    return (a.double() @ b.double()).to(a.dtype)


sizes = st.one_of(st.integers(0, 150), st.integers(1, 36).map(lambda n: 8 * n))
layouts = st.sampled_from(["row", "row", "col", "col", *cases.LAYOUTS])


@given(sizes, sizes, sizes, layouts, layouts, st.sampled_from(["sm_90a", "sm_86"]))
def test_drawn_shapes_and_layouts(m, n, k, a_layout, b_layout, arch):
    case = cases.case(m, n, k, lay=f"{a_layout} {b_layout}", sms=3)
    assert battery.check(GEMM, case, toolchain.architecture(arch), "cpu") <= 1


def test_the_cases_reach_every_tiling():
    reached = set()
    for case in cases.TESTS:
        a, b = case.inputs(empty_draw)
        (m, k), n = a.shape, b.shape[1]
        for name in ("sm_90a", "sm_80") if m and n and not case.gpu_only else ():
            arch = toolchain.architecture(name)
            arch = dataclasses.replace(arch, sms=case.sms or arch.sms)
            orders = order_of(a), order_of(b), order_of(a.new_empty(m, n))
            reached.add(tilings.plan(m, n, k, a.itemsize, orders, arch).tiling)
    portable = [*tilings.PORTABLE[2], *tilings.PORTABLE[4], *tilings.PORTABLE_UNALIGNED]
    assert {
        *tilings.HOPPER_STEP_US,
        *portable,
        tilings.PORTABLE_WIDE,
        tilings.MICROTILES,
    } <= reached


@pytest.mark.parametrize(
    ("arch", "shape", "kernels"),
    [
        ("sm_90a", (72, 136, 40), ["gemm_hopper"]),
        ("sm_90a", (72, 136, 2048), ["gemm_hopper", "sum_splits"]),
        ("sm_90a", (72, 136, 41), ["gemm_portable"]),
        ("sm_100a", (72, 136, 40), ["gemm_portable"]),
    ],
)
def test_the_variant_follows_the_architecture_and_the_inputs(arch, shape, kernels):
    m, n, k = shape
    with sim.simulate(arch) as records:
        gemm(integers(m, k), integers(k, n))
    assert [record.name for record in records] == kernels
    assert records[0].matrix_flops >= 2 * m * n * k


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_a_new_token_count_is_no_new_kernel(arch):
    with toolchain.compiling(arch) as kernels:
        for tokens in (4096, 4001):
            x = torch.empty(tokens, 4096, dtype=torch.bfloat16)
            gemm(x, x.new_empty(4096, 4096))
    assert kernels[0].ptx == kernels[1].ptx
    assert kernels[0].fits and not kernels[0].spill_bytes
    wanted = (
        {"wgmma", "tma.load", "tma.store", "setmaxnreg"}
        if arch == "sm_90a"
        else {"mma", "cp.async"}
    )
    assert wanted <= set(kernels[0].instructions)


@pytest.mark.parametrize("device", DEVICES)
def test_out_may_be_column_major_or_an_input(device):
    a, b = integers(72, 72, device=device), integers(72, 72, device=device)
    expected = exact(a, b)
    out = torch.empty_like(a).T
    assert gemm(a, b, out=out) is out
    assert torch.equal(out, expected)
    assert torch.equal(gemm(a, b, out=a), expected)


def test_out_tells_autograd_that_it_changed():
    weight, out = torch.ones(8, 8, requires_grad=True), torch.ones(8, 8)
    loss = (weight * out).sum()
    gemm(torch.ones(8, 8), torch.ones(8, 8), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_works_under_compile_and_inference_mode():
    a, b = integers(24, 16), integers(16, 8)
    out = torch.zeros(24, 8, dtype=a.dtype)
    torch.library.opcheck(torch.ops.tirx.gemm_out.default, (a, b, out.clone()))
    torch.compile(lambda: gemm(a, b, out=out), fullgraph=True, backend="aot_eager")()
    assert torch.equal(out, exact(a, b))
    with torch.inference_mode():
        assert torch.equal(gemm(a, b, out=torch.empty_like(out)), out)


@pytest.mark.parametrize("device", DEVICES)
def test_a_weights_gradient_has_the_weights_layout(device):
    x, weight = integers(40, 24, device=device), integers(32, 24, device=device).requires_grad_()
    (grad,) = torch.autograd.grad(gemm(x, weight.T).sum(), weight)  # upstream has strides (0, 0)
    assert grad.is_contiguous()
    assert torch.equal(grad, x.sum(0).expand(32, 24))


def test_second_derivatives():
    a, b = (integers(5, 5, dtype=torch.float32).requires_grad_() for _ in range(2))

    def second(multiply):
        (first,) = torch.autograd.grad(multiply(a, b).square().sum(), a, create_graph=True)
        return torch.autograd.grad(first.sum(), b)[0]

    assert torch.equal(second(gemm), second(torch.mm))


@pytest.mark.parametrize("device", DEVICES)
def test_nan_around_a_slice_does_not_leak_in(device):
    field = torch.full((2, 96, 96), torch.nan, dtype=torch.bfloat16, device=device)
    a, b = field[0, 8:48, 8:32], field[1, 8:32, 8:80]
    a.copy_(integers(40, 24)), b.copy_(integers(24, 72))
    assert torch.equal(gemm(a, b), exact(a, b))


@pytest.mark.parametrize(
    ("arch", "dtype", "rows"),
    [("sm_90a", torch.bfloat16, 40), ("sm_80", torch.bfloat16, 40), ("sm_80", torch.float32, 20)],
)
def test_offsets_past_two_to_the_31(arch, dtype, rows):
    stride = 2**31 // (rows - 2) // 8 * 8
    a = torch.empty(rows * stride, dtype=dtype).as_strided(
        (rows, 16), (stride, 1)
    )  # mostly untouched
    a.copy_(integers(rows, 16))
    b = integers(16, 24, dtype=dtype)
    with sim.simulate(arch, sms=1):
        assert torch.equal(gemm(a, b), exact(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 1024), (torch.bfloat16, 1023), (torch.float32, 1024)]
)
def test_more_than_two_to_the_31_elements(dtype, width):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of free GPU memory")
    a = integers(2**21 + 4099, width, device="cuda", dtype=dtype)
    b = integers(width, width, device="cuda", dtype=dtype)
    c = gemm(a, b)
    for rows in (slice(300), slice(-5000, None)):
        assert torch.equal(c[rows], exact(a[rows], b))
    del a, c
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(512, 512, 512), (72, 136, 2048), (8, 512, 512), (33, 35, 37)])
def test_it_runs_on_the_current_stream(shape):
    m, n, k = shape
    a, b, source = (integers(*size, device="cuda") for size in ((m, k), (k, n), (m, k)))
    gemm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # on another stream, gemm would run before the copy
        c = gemm(a.copy_(source), b)
    torch.cuda.synchronize()
    assert torch.equal(c, exact(source, b))


@pytest.mark.gpu
def test_a_kernel_first_used_in_the_simulator_then_runs_on_the_gpu():
    a, b = integers(72, 40, dtype=torch.float16), integers(40, 136, dtype=torch.float16)
    assert torch.equal(gemm(a, b), gemm(a.cuda(), b.cuda()).cpu())
    with launch.posing_as("sm_86"):
        assert torch.equal(gemm(a.cuda(), b.cuda()).cpu(), exact(a, b))


M = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: gemm([[1.0]], M), TypeError, "a must be a torch.Tensor, got list"),
        (lambda: gemm(M, M[0]), ValueError, r"b must have 2 dimensions, got shape \(4,\)"),
        (
            lambda: gemm(M.double(), M),
            TypeError,
            "a must be torch.bfloat16 or .* got torch.float64",
        ),
        (lambda: gemm(M, M.half()), TypeError, "b must be torch.float32 like a, got torch.float16"),
        (lambda: gemm(M, M.to("meta")), ValueError, "b must be on cpu like a, got meta"),
        (lambda: gemm(M, M[:3]), ValueError, r"b must have 4 rows .* got shape \(3, 4\)"),
        (lambda: gemm(M.to_sparse(), M), TypeError, "a must be dense"),
        (lambda: gemm(M, M, out=M[:3]), ValueError, r"out must have shape \(4, 4\)"),
        (lambda: gemm(M, M, out=M[:1].expand(4, 4)), ValueError, "out must not overlap itself"),
        (lambda: gemm(M.clone().requires_grad_(), M, out=M.clone()), ValueError, "no gradient"),
    ],
)
def test_bad_arguments_are_named_before_any_launch(call, error, words):
    with sim.simulate() as records, pytest.raises(error, match=words):
        call()
    assert not records


def test_a_card_older_than_ampere_is_refused():
    with sim.simulate("sm_75"), pytest.raises(ValueError, match=r"needs sm_80 or newer.*T4"):
        gemm(M, M)


@pytest.mark.parametrize(("tiles", "blocks"), [(0, 0), (5, 5), (132, 132), (133, 67), (512, 128)])
def test_blocks_are_the_fewest_that_add_no_wave(tiles, blocks):
    assert launch.even_blocks(tiles, 132) == blocks
