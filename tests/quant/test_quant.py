"""The parts of the contract that the battery's cases do not reach."""

import pytest
import torch

from tirx_kernels import quant, sim, toolchain
from tirx_kernels.bench_suite.guards import same_bits
from tirx_kernels.quant import reference

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


@pytest.mark.parametrize("device", DEVICES)
def test_the_128x4_layout_follows_its_formula_and_comes_back(device):
    linear = torch.randint(1, 127, (2, 37, 130), dtype=torch.uint8, device=device).mT
    r, c = torch.arange(130)[:, None], torch.arange(37)
    expected = linear.new_zeros(2, 256 * 40)
    expected[:, (r // 128 * 10 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = linear
    for module in (quant, reference):
        swizzled = module.swizzle_scales(linear.view(E4M3))
        assert swizzled.dtype == E4M3 and same_bits(swizzled, expected)
        assert torch.equal(module.unswizzle_scales(expected, 130, 37), linear)
        assert module.swizzle_scales(linear[:, :0]).shape == (2, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_the_swizzle_compiles_into_one_graph(device):
    def there_and_back(scales):
        return quant.unswizzle_scales(quant.swizzle_scales(scales), *scales.shape)

    linear = torch.randint(256, (5, 7), dtype=torch.uint8, device=device)
    compiled = torch.compile(there_and_back, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(linear), linear)


def test_scales_of_1x128_blocks_lie_as_tma_wants_them():
    codes, scales = quant.quant_fp8_block(torch.randn(2, 5, 600))
    assert codes.dtype == E4M3 and codes.is_contiguous()
    assert (scales.dtype, scales.shape, scales.stride()) == (torch.float32, (2, 5, 5), (40, 1, 8))
    _, packed = quant.quant_fp8_block(torch.full((5, 600), 448.0), ue8m0=True, packed=True)
    assert (packed.dtype, packed.stride()) == (torch.int32, (1, 8))
    assert packed.tolist() == [[0x7F7F7F7F, 0x7F]] * 5


def test_a_view_is_read_once_and_where_it_lies():
    x = torch.randn(2, 3, 6, 64)[:, :, :4].transpose(1, 2)
    with sim.simulate() as records:
        codes, scales = quant.quant_mx(x, "mxfp4")
    (record,) = records
    assert next(iter(record.launch.tensors.values())).data_ptr() == x.data_ptr()
    assert (record.bytes_read, record.bytes_written) == (x.nbytes, codes.nbytes + scales.nbytes)


def test_one_binary_serves_all_row_counts_on_a_card_without_e4m3():
    with toolchain.compiling("sm_80") as kernels:
        for tokens in (1, 16, 4113):
            quant.quant_fp8_block(torch.empty(tokens, 136, dtype=BF16))
    (ptx,) = {kernel.ptx for kernel in kernels}
    assert "ld.global.v4" in ptx and "div.full" not in ptx and "div.approx" not in ptx


def test_an_older_card_is_refused():
    with sim.simulate("sm_75") as records, pytest.raises(ValueError, match="needs sm_80 or newer"):
        quant.quant_mx(torch.ones(2, 32))
    assert not records


X, G = torch.ones(2, 3, 32, dtype=BF16), torch.ones(())
FP8, FP4, BYTES = X.to(E4M3), X[..., :16].byte(), X[..., :1].byte()
PAIR = BYTES.expand(2, 3, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quant.quant_mx([1.0]), TypeError, "x must be a torch.Tensor, got list"),
        (lambda: quant.quant_mx(X[0, 0]), ValueError, "x must have 2 or more dimensions"),
        (lambda: quant.quant_mx(X.double()), TypeError, "x must be .* got torch.float64"),
        (lambda: quant.quant_mx(X, "nvfp4"), ValueError, "format must be one of .* 'nvfp4'"),
        (lambda: quant.quant_mx(X, layout="8x4"), ValueError, "layout must be one of"),
        (lambda: quant.quant_mx(X[..., 1:], "mxfp4"), ValueError, "even number .* got 31"),
        (lambda: quant.quant_mx(X.clone().requires_grad_()), ValueError, "no gradient"),
        (lambda: quant.quant_fp8_block(X, 128), ValueError, "block must be one of"),
        (lambda: quant.quant_fp8_block(X, ue8m0=1), TypeError, "ue8m0 must be True or False"),
        (lambda: quant.quant_fp8_block(X, packed=True), ValueError, "packed needs ue8m0"),
        (
            lambda: quant.quant_fp8_block(X, (128, 1), ue8m0=True, packed=True),
            ValueError,
            "packed needs a block",
        ),
        (lambda: quant.quant_nvfp4(X, 2.0), TypeError, "global_scale must be a torch.Tensor"),
        (lambda: quant.quant_nvfp4(X, G.half()), TypeError, "global_scale must be torch.float32"),
        (lambda: quant.quant_nvfp4(X, G.expand(3)), ValueError, "global_scale must have one"),
        (lambda: quant.quant_nvfp4(X, G.to("meta")), ValueError, "global_scale must be on cpu"),
        (lambda: quant.quant_nvfp4(X, G, per_token=True), ValueError, "global_scale must be None"),
        (lambda: quant.nvfp4_global_scale(G), ValueError, "x must have 1 or more"),
        (lambda: quant.dequant_fp8_block(X, G), TypeError, "codes must be torch.float8_e4m3fn"),
        (lambda: quant.dequant_fp8_block(FP8, G), ValueError, r"scales must have shape \(2, 3, 1"),
        (lambda: quant.dequant_mx(FP8, BYTES.float()), TypeError, "scales must be torch.uint8"),
        (lambda: quant.dequant_mx(FP4, BYTES[0]), ValueError, r"shape \(2, 512\) .*128x4"),
        (lambda: quant.dequant_mx(FP4, BYTES.to("meta")), ValueError, "scales must be on cpu"),
        (lambda: quant.dequant_mx(FP4, BYTES, dtype=E4M3), ValueError, "dtype must be one of"),
        (lambda: quant.dequant_nvfp4(FP4, BYTES), ValueError, r"shape \(2, 3, 2\)"),
        (lambda: quant.dequant_nvfp4(FP4, PAIR, token_scales=G), ValueError, "token_scales must"),
        (lambda: quant.dequant_nvfp4(FP4, PAIR, G, token_scales=G), ValueError, "must be None"),
        (lambda: quant.swizzle_scales(X), TypeError, "scales must be torch.uint8"),
        (lambda: quant.unswizzle_scales(BYTES, 3, 1), ValueError, r"shape \(2, 3, 512\)"),
        (lambda: quant.unswizzle_scales(BYTES, -1, 1), ValueError, "rows must be at least 0"),
        (lambda: quant.unswizzle_scales(BYTES, 3, 1.0), TypeError, "columns must be an int"),
    ],
)
def test_bad_input_is_refused_before_any_launch(call, error, message):
    with sim.simulate() as records, pytest.raises(error, match=message):
        call()
    assert not records


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**19 + 128, 4096), (1, 2**31 + 4096)], ids=["tall", "wide"])
def test_more_than_2_to_the_31_elements(shape):
    x = torch.zeros(shape, dtype=BF16, device="cuda")
    corner = x[-128:, -4096:].normal_()
    assert quant.nvfp4_global_scale(x) == reference.nvfp4_global_scale(corner)
    expected = [
        reference.dequant_fp8_block(*reference.quant_fp8_block(corner)),
        reference.dequant_nvfp4(*reference.quant_nvfp4(corner)),
    ]
    fp8, fp4 = quant.quant_fp8_block(x), quant.quant_nvfp4(x)
    del x, corner
    assert torch.equal(quant.dequant_fp8_block(*fp8)[-128:, -4096:], expected[0])
    assert torch.equal(quant.dequant_nvfp4(*fp4)[-128:, -4096:], expected[1])
