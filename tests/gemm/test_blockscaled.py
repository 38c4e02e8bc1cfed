"""What `gemm_blockscaled` promises beyond the battery."""

import pytest
import torch

from tirx_kernels import sim, toolchain
from tirx_kernels.bench_suite import battery
from tirx_kernels.bench_suite.spec import empty_draw, random_draw
from tirx_kernels.gemm import gemm_blockscaled
from tirx_kernels.gemm.blockscaled import reference, tilings
from tirx_kernels.gemm.blockscaled.cases import FORMATS, OPERATORS, case
from tirx_kernels.gemm.blockscaled.operands import E4M3, MXFP8, NVFP4

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def small(formats="nvfp4"):
    return case(4, 6, 48, formats).inputs(random_draw("cpu", 0))[:4]


@pytest.mark.parametrize("formats", FORMATS)
def test_blackwell_multiplies_with_its_block_scaled_instruction(formats):
    chosen = case(256, 256, 512, formats)
    with toolchain.compiling("sm_100a") as kernels:
        chosen.bind(gemm_blockscaled)(*chosen.inputs(empty_draw))
    products = [line for line in kernels[0].ptx.splitlines() if "tcgen05.mma" in line]
    assert products
    assert all("block_scale" in line for line in products)
    assert kernels[0].fits


@pytest.mark.parametrize("formats", [*FORMATS, "mxfp8 mxfp4"])
def test_the_block_scaled_instruction_is_fed_the_right_codes_and_scales(formats):
    chosen = case(130, 40, 160, formats, "128x4")
    assert battery.check(OPERATORS[0], chosen, toolchain.architecture("sm_100a"), "cpu") <= 1


@pytest.mark.parametrize(
    ("rows", "k", "arch", "names"),
    [
        (16, 64, "sm_80", ["blockscaled_skinny"]),
        (16, 48, "sm_90a", ["blockscaled_portable"]),
        (64, 64, "sm_90a", ["arrange_scales", "blockscaled_hopper"]),
        (64, 64, "sm_80", ["blockscaled_portable"]),
    ],
)
def test_a_shape_gets_its_kernel(rows, k, arch, names):
    with sim.simulate(arch) as records:
        gemm_blockscaled(*case(rows, 8, k).inputs(random_draw("cpu", 0))[:4])
    assert [record.launch.name for record in records] == names


@pytest.mark.parametrize(
    "chosen",
    [
        case(72, 40, 96, layout="128x4"),
        case(33, 8, 4128, layout="slice"),
        case(72, 40, 96, "mxfp4", "slice", torch.float32),
        case(5, 7, 30, "mxfp8 mxfp4", "misaligned"),
    ],
    ids=lambda chosen: chosen.name,
)
def test_large_operands_are_decoded_once(chosen, monkeypatch):
    monkeypatch.setattr(tilings, "WIDEN_FROM", 2)
    with sim.simulate("sm_90a") as records:
        chosen.bind(gemm_blockscaled)(*chosen.inputs(random_draw("cpu", 0)))
    decoding = ["widen_both"] if "nvfp4" in chosen.name else ["dequantise"] * 2
    assert [record.launch.name for record in records][:-1][-len(decoding) :] == decoding
    assert battery.check(OPERATORS[0], chosen, toolchain.architecture("sm_90a"), "cpu") <= 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FORMATS)
def test_every_code_and_every_scale_decodes_exactly_nan_included(name, device):
    """A picks single elements of B. Row r of B has the scale byte r, and r as its first byte."""
    format, every = FORMATS[name], torch.arange(256)
    b = torch.zeros(512, 32 // format.per_byte, dtype=torch.uint8)
    one = 0x38 if format == NVFP4 else 127
    b_scales = torch.full((512, 32 // format.block), one, dtype=torch.uint8)
    b[:256, 0], b[256:, 0], b_scales[256:, 0] = every, 0x38 if format == MXFP8 else 0x02, every
    a = torch.zeros(2, b.shape[1], dtype=torch.uint8)
    a[0, 0], a[1, 0] = (0x38, 0x40) if format == MXFP8 else (0x02, 0x20)
    a_scales = b_scales[:2]
    if format == MXFP8:
        a, b = a.view(E4M3), b.view(E4M3)
    if format == NVFP4:
        a_scales, b_scales = a_scales.view(E4M3), b_scales.view(E4M3)
    expected = reference.gemm_blockscaled(a, b, a_scales, b_scales).float()
    assert expected.isnan().any()
    inputs = (x.to(device) for x in (a, b, a_scales, b_scales))
    with sim.simulate(sms=4) if device == "cpu" else torch.no_grad():
        got = gemm_blockscaled(*inputs, out_dtype=torch.float32).cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_pytorchs_own_narrow_types_are_accepted():
    a, b, a_scales, b_scales = small("mxfp4")
    codes = (x.view(torch.float4_e2m1fn_x2) for x in (a, b))
    scales = (x.view(torch.float8_e8m0fnu) for x in (a_scales, b_scales))
    assert torch.equal(gemm_blockscaled(*codes, *scales), gemm_blockscaled(*small("mxfp4")))


def test_out_may_share_memory_with_an_input():
    a, b, a_scales, b_scales = case(130, 8, 48).inputs(random_draw("cpu", 0))[:4]
    expected = gemm_blockscaled(a, b, a_scales, b_scales)
    out = b.new_empty(130 * 16).view(torch.bfloat16).view(130, 8)
    inside = out.view(torch.uint8).flatten()[: b.numel()].view(b.shape).copy_(b)
    assert torch.equal(gemm_blockscaled(a, inside, a_scales, b_scales, out=out), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.zeros(4, 24)}, TypeError, "a must be torch.uint8"),
        ({"a_scales": None}, TypeError, "a_scales must be a torch.Tensor"),
        ({"a_scales": torch.zeros(4, 3)}, TypeError, "a_scales must be torch.float8_e4m3fn"),
        ({"b_scales": torch.zeros(6, 4).to(E4M3)}, ValueError, r"b_scales .* \(6, 3\), or \(512,"),
        ({"b_scales": torch.zeros(6, 2).byte()}, TypeError, "mxfp4, which cannot meet a in nvfp4"),
        ({"b": torch.zeros(6, 23).byte()}, ValueError, "b must have 48 elements a row"),
        ({"b": torch.zeros(6, 24, device="meta").byte()}, ValueError, "b must be on cpu"),
        ({"alpha": torch.ones(2)}, ValueError, "alpha must have one element"),
        ({"alpha": torch.ones(()).double()}, TypeError, "alpha must be torch.float32"),
        ({"alpha": "1"}, TypeError, "alpha must be a number"),
        ({"alpha": torch.ones((), requires_grad=True)}, ValueError, "has no gradient"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype must be"),
        ({"out": torch.zeros(6, 4)}, ValueError, r"out must have shape \(4, 6\)"),
    ],
)
def test_bad_arguments_are_named_before_any_launch(change, error, message):
    arguments = dict(zip(("a", "b", "a_scales", "b_scales"), small(), strict=True))
    with sim.simulate() as records, pytest.raises(error, match=message):
        gemm_blockscaled(**arguments | change)
    assert not records
