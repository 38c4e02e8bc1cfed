"""The parts of the grouped and scaled products' contract that the battery's cases do not reach."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tirx_kernels import sim, toolchain
from tirx_kernels.bench_suite import battery
from tirx_kernels.bench_suite.guards import Guarded
from tirx_kernels.bench_suite.spec import random_draw
from tirx_kernels.gemm import bmm_fp8, gemm_fp8, grouped_gemm
from tirx_kernels.gemm.grouped import cases_fp8, cases_grouped, reference, samples

(GROUPED,) = cases_grouped.OPERATORS
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ARCHS = ["sm_90a", "sm_80"]
E4M3 = torch.float8_e4m3fn


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def integers(*shape, device="cpu"):
    return torch.randint(-2, 3, shape, device=device, dtype=torch.int8).bfloat16()


def fp8_operands(m, n, k, device="cpu"):
    draw = random_draw(device, 0)
    (a, sa), (b, sb) = (
        samples.operand(draw, (m, k), "1x128"),
        samples.operand(draw, (n, k), "128x128"),
    )
    return a, b, sa, sb


def launched(call, arch="sm_90a"):
    """The kernels that a call launches. None of them is run."""
    names = []
    with toolchain.intercept(
        lambda launch, _: names.append(launch.name), toolchain.architecture(arch)
    ):
        call()
    return names


@settings(max_examples=8)
@given(
    st.sampled_from(list(cases_grouped.FORMS)),
    st.lists(st.sampled_from([0, 1, 64, 127, 128, 129]), min_size=1, max_size=3),
    st.integers(0, 130),
    st.sampled_from(ARCHS),
)
def test_drawn_groups(form, sizes, spare, arch):
    case = cases_grouped.case(form, sizes, 72, 72, spare=spare, sms=2)
    assert battery.check(GROUPED, case, toolchain.architecture(arch), "cpu") <= 1


def test_the_reference_means_what_the_manual_says():
    a, b = torch.arange(131.0)[:, None], torch.tensor([2.0, 3, 5]).view(3, 1, 1)
    result = reference.grouped_gemm(a, b, ends=int32(2, 2, 130))[:, 0]
    assert result[[0, 1, 2, 127, 128, 129, 130]].tolist() == [0, 2, 0, 0, 640, 645, 0]
    sums = reference.grouped_gemm(a, torch.ones(131, 1), k_ends=int32(2, 2, 130))
    assert sums.flatten().tolist() == [1, 0, 257]


@pytest.mark.parametrize("wrong", [0, 1])
def test_the_yardstick_notices_scales_from_a_neighbouring_block(wrong):
    case = cases_fp8.case(8, 256, 256)
    inputs = list(case.inputs(random_draw("cpu", 0)))
    expected = battery.expect(cases_fp8.GEMM_FP8, case, tuple(inputs))
    inputs[2 + wrong] = inputs[2 + wrong].roll(1, 0)
    with pytest.raises(battery.Failure):
        battery.require_close("it", [reference.gemm_fp8(*inputs).bfloat16()], expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("form", cases_grouped.FORMS)
def test_senseless_groups_stay_inside_the_tensors(form, arch, device):
    case = cases_grouped.case(form, (130, 5, 0), 72, 72)
    a, b, bounds = case.inputs(random_draw(device, 0))
    bounds.copy_(int32(2**31 - 1, -(2**31), 10**6).repeat(len(bounds))[: len(bounds)])
    shape = (3, 72, 72) if form == "k_ends" else (*a.shape[:-1], 72)
    out = Guarded(shape, torch.empty(shape).stride(), torch.bfloat16, a.device)
    with battery.running_as(toolchain.architecture(arch), case, device):
        grouped_gemm(a, b, **{form: bounds}, out=out.tensor)
    assert out.intact()


@pytest.mark.parametrize("arch", ARCHS)
def test_padding_past_the_last_group_costs_no_products(arch):
    a, b = integers(1024, 64), integers(2, 128, 64)
    with sim.simulate(arch) as records:
        grouped_gemm(a, b, ends=int32(128, 256))
    (record,) = records
    assert record.matrix_flops == 2 * 256 * 128 * 64


def test_scales_as_the_quantiser_lays_them_out_need_no_copy():
    a, b, sa, sb = fp8_operands(256, 256, 256)
    assert launched(lambda: gemm_fp8(a, b, sa, sb)) == ["grouped_hopper"]
    assert launched(lambda: gemm_fp8(a, b, sa.contiguous(), sb)) == ["relayout", "grouped_hopper"]
    assert launched(lambda: gemm_fp8(a, b, sa, sb), "sm_89") == ["grouped_portable"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_gradient_accumulates_in_place(device):
    a, b = integers(136, 72, device=device), integers(136, 72, device=device)
    ends, total = int32(100, 136).to(device), integers(2, 72, 72, device=device).float()
    expected = reference.grouped_gemm(a.float(), b.float(), k_ends=ends, c=total)
    assert grouped_gemm(a, b, k_ends=ends, c=total, out=total) is total
    assert torch.equal(total, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_the_result_may_overwrite_an_operand(device):
    a, b = integers(16, 64, device=device), integers(1, 64, 64, device=device)
    expected = (a.float() @ b[0].float().T).bfloat16()
    assert torch.equal(grouped_gemm(a, b, ends=int32(16).to(device), out=a), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_an_einsum_writes_through_a_permuted_view(device):
    x, w = integers(72, 2, 32, device=device), integers(2, 72, 32, device=device)
    one, out = torch.ones((), device=device), torch.empty(72, 2, 72, device=device)
    bmm_fp8(x.to(E4M3).transpose(0, 1), w.to(E4M3), one, one, out=out.transpose(0, 1))
    assert torch.equal(out, torch.einsum("bhr,hdr->bhd", x.float(), w.float()))


def test_scaled_products_refuse_a_gradient():
    a, b, sa, sb = fp8_operands(8, 8, 16)
    with pytest.raises(ValueError, match="has no gradient"):
        gemm_fp8(a, b, sa.requires_grad_(), sb)


A, B, ENDS = integers(8, 16), integers(2, 8, 16), int32(3, 3)
A8, B8, SA, SB = fp8_operands(8, 8, 256)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: grouped_gemm(A, B), ValueError, "exactly one of .* got none"),
        (lambda: grouped_gemm(A, B, ends=ENDS, ids=ENDS), ValueError, "got ids and ends"),
        (lambda: grouped_gemm(A, B, ends=ENDS.long()), TypeError, "ends must be torch.int32"),
        (lambda: grouped_gemm(A, B, ends=[3, 3]), TypeError, "ends must be a torch.Tensor"),
        (lambda: grouped_gemm(A, B, ids=ENDS), ValueError, r"ids must have shape \(8,\)"),
        (lambda: grouped_gemm(A, B.mT, ends=ENDS), ValueError, "b must be stored .N, K."),
        (lambda: grouped_gemm(A, B.half(), ends=ENDS), TypeError, "b must be torch.bfloat16"),
        (lambda: grouped_gemm(A, B, masked_m=ENDS), ValueError, "a must have 3 dimensions"),
        (lambda: grouped_gemm(A, A[:4], k_ends=ENDS), ValueError, "b's first axis"),
        (lambda: grouped_gemm(A, B[:0], ends=ENDS[:0], c=A), ValueError, "c must have shape"),
        (lambda: grouped_gemm(A8, B8[None], ends=ENDS[:1]), TypeError, "needs a_scales"),
        (
            lambda: grouped_gemm(A8, B8[None], ends=ENDS[:1], a_scales=SA),
            TypeError,
            "b_scales must",
        ),
        (lambda: gemm_fp8(A, B8, SA, SB), TypeError, "a must be torch.float8_e4m3fn"),
        (lambda: gemm_fp8(A8, B8, SA.T, SB), ValueError, r"a_scales must have shape \(8, 2\)"),
        (lambda: gemm_fp8(A8, B8, SA, SB.half()), TypeError, "b_scales must be torch.float32"),
        (lambda: gemm_fp8(A8, B8, SA, SB, out_dtype=E4M3), TypeError, "out_dtype must be"),
        (lambda: gemm_fp8(A8, B8, SA, SB, out=A), ValueError, r"out must have shape \(8, 8\)"),
        (lambda: bmm_fp8(A8[None], B8.expand(2, 8, 256), SA, SB), ValueError, "the batch of a"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_new_token_counts_cost_no_compile():
    sources = set()
    for tokens in (130, 144, 257):
        case = cases_grouped.case("ends", (tokens, 1), 64, 128, "fp8")
        with toolchain.compiling("sm_89") as kernels:
            case.bind(grouped_gemm)(*case.inputs(random_draw("cpu", 0)))
        sources |= {kernel.cubin for kernel in kernels}
    assert len(sources) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ARCHS)
def test_more_than_two_billion_elements(arch):
    rows = 2**31 // 1024 + 200
    a, b = integers(rows, 1024, device="cuda"), integers(2, 1024, 1024, device="cuda")
    with battery.running_as(toolchain.architecture(arch), cases_grouped.TESTS[1], "cuda"):
        result = grouped_gemm(a, b, ends=int32(rows - 200, rows).cuda())
    assert torch.equal(result[-200:], (a[-200:].double() @ b[1].double().T).bfloat16())
