"""Every bf16 value, against the formats as ml_dtypes rounds to them."""

import contextlib
import math

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tirx_kernels import launch, quant, sim
from tirx_kernels.quant import formats, reference

E4M3, E2M1, F32 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, np.float32
EVERY = torch.arange(2**16).short().view(torch.bfloat16)
FINITE = EVERY[EVERY.isfinite()]


@pytest.fixture(
    params=["cpu sm_90a", "cpu sm_80"]
    + [pytest.param(where, marks=pytest.mark.gpu) for where in ("cuda own", "cuda sm_80")]
)
def device(request):
    """With the conversion instruction, and with the arithmetic that stands in for it."""
    device, arch = request.param.split()
    with contextlib.ExitStack() as stack:
        if arch != "own":
            stack.enter_context(sim.simulate(arch) if device == "cpu" else launch.posing_as(arch))
        stack.enter_context(np.errstate(all="ignore"))
        yield device


def cast(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype)


def ceil_log2(x):
    return np.ceil(np.log2(x.astype(np.float64))).clip(-127, 127)


def raw(x):
    return x.cpu().contiguous().view(torch.uint8).numpy()


@triton.jit
def encode_all(x, out, NATIVE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values, out = tl.load(x + index), out + 5 * index
    tl.store(out, formats.encode_e4m3(values, NATIVE))
    tl.store(out + 1, formats.encode_e2m1(values))
    tl.store(out + 2, formats.encode_ue8m0(tl.abs(values)))
    tl.store(out + 3, formats.mx_scale(tl.abs(values), formats.E4M3_MAX)[0])
    tl.store(out + 4, formats.mx_scale(tl.abs(values), formats.E2M1_MAX)[0])


def test_encoders_at_every_bf16_value_and_its_fp32_neighbours(device):
    bits = EVERY.float().view(torch.int32)[:, None] + torch.tensor([-1, 0, 1, 2], dtype=torch.int32)
    x = bits.view(torch.float32).flatten().nan_to_num(0, math.inf, -math.inf).to(device)
    out, block = x.new_empty((len(x), 5), dtype=torch.uint8), 2**16 if device == "cpu" else 512
    encode_all[(len(x) // block,)](x, out, formats.encodes_e4m3(launch.target(x)), block)
    values = x.cpu().numpy()
    expected = [cast(values, E4M3).view(np.uint8), cast(values, E2M1).view(np.uint8)]
    expected += [ceil_log2(abs(values) / F32(largest)) + 127 for largest in (1, 448, 6)]
    np.testing.assert_array_equal(raw(out), np.stack(expected, 1))


@triton.jit
def encode_words(x, out, EXACT: tl.constexpr, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    blocks, ones = (
        tl.reshape(values, (1, BLOCK // 16, 16)),
        tl.full((1, BLOCK // 16), 1, tl.float32),
    )
    pairs = tl.program_id(0) * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    tl.store(out + pairs, formats.encode_packed_e2m1(blocks, ones, EXACT))


@pytest.mark.parametrize("exact", [False, True])
def test_packed_e2m1_at_every_bf16_value_and_its_fp32_neighbours(device, exact):
    bits = EVERY.float().view(torch.int32)[:, None] + torch.tensor([-1, 0, 1, 2], dtype=torch.int32)
    x = bits.view(torch.float32).flatten().nan_to_num(0, math.inf, -math.inf).to(device)
    out, block = x.new_empty(len(x) // 2, dtype=torch.uint8), 2**16 if device == "cpu" else 1024
    encode_words[(len(x) // block,)](x, out, exact, block)
    codes = cast(x.cpu().numpy(), E2M1).view(np.uint8)
    np.testing.assert_array_equal(raw(out), codes[::2] + 16 * codes[1::2])


def by_ml_dtypes(x, format, g):
    """The bytes of the codes and scales of `x`, each of whose rows is one block."""
    x, one = x.float().numpy(), F32(1)
    amax = abs(x).max(1, keepdims=True)
    if format == "fp8":
        scales = np.maximum(amax, F32(1e-4)) / F32(448)
        scaled = x * (one / scales)
    elif format == "nvfp4":
        scales = cast(F32(g) * (amax * F32(1 / 6)), E4M3)
        scaled = x * np.where(scales == 0, F32(0), one / (scales.astype(F32) * (one / F32(g))))
    else:
        exponents = ceil_log2(amax / F32(448 if format == "mxfp8" else 6))
        scales, scaled = (exponents + 127).astype(np.uint8), x / (2**exponents).astype(F32)
    codes = cast(scaled, E2M1 if format.endswith("4") else E4M3).view(np.uint8)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if format.endswith("4") else codes
    return codes.ravel(), scales.view(np.uint8).ravel()


def blocks_of_every_value(width, largest, alone):
    """Beside the largest code, so at every tie; beside their neighbours; and a block of zeros."""

    def rows(values, width):
        return torch.nn.functional.pad(values, (0, -len(values) % width)).view(-1, width)

    in_range = rows(FINITE[FINITE.abs() <= largest], width - 1)
    parts = [torch.nn.functional.pad(in_range, (1, 0), value=largest), rows(FINITE, width)]
    if alone:  # too slow to simulate: every value is some block's amax
        parts.append(FINITE[:, None] * torch.linspace(-1, 1, width).bfloat16())
    blocks = torch.cat(parts)
    return torch.nn.functional.pad(blocks, (0, 0, 0, 64 - len(blocks) % 64))


@pytest.mark.parametrize(
    ("format", "width", "g"),
    [("fp8", 128, 1), ("mxfp8", 32, 1), ("mxfp4", 32, 1), ("nvfp4", 16, 1), ("nvfp4", 16, 0.37)],
)
def test_kernels_and_references_at_ties_saturation_subnormals_and_zeros(format, width, g, device):
    blocks = blocks_of_every_value(width, 6 if format.endswith("4") else 448, device == "cuda")
    x = blocks.view(-1, 1024).to(device)
    for module in (quant, reference):
        if format == "nvfp4":
            results = module.quant_nvfp4(x, torch.tensor(float(g), device=device))
        else:
            results = module.quant_fp8_block(x) if format == "fp8" else module.quant_mx(x, format)
        for result, expected in zip(results, by_ml_dtypes(blocks, format, g), strict=True):
            np.testing.assert_array_equal(raw(result).ravel(), expected)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_code_decodes_beside_every_scale(format, device):
    every = np.arange(256, dtype=np.uint8)
    if format == "mxfp8":
        codes, values = every, every.view(E4M3)
    else:
        values = np.tile(every[:16], 2)
        codes, values = values[::2] | values[1::2] << 4, values.view(E2M1)
    steps = every.view(E4M3 if format == "nvfp4" else ml_dtypes.float8_e8m0fnu)
    expected = steps.astype(F32)[:, None] * values.astype(F32)

    codes = torch.from_numpy(codes).to(device).expand(256, -1)
    codes = codes.view(torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2)
    n_blocks = len(values) // (16 if format == "nvfp4" else 32)
    scales = torch.from_numpy(every).to(device)[:, None].expand(-1, n_blocks)
    for module in (quant, reference):
        inverse = module.dequant_nvfp4 if format == "nvfp4" else module.dequant_mx
        np.testing.assert_array_equal(inverse(codes, scales, dtype=torch.float32).cpu(), expected)


ROUND_TRIPS = {
    "fp8": (lambda q, x: q.dequant_fp8_block(*q.quant_fp8_block(x)), 128, math.nan),
    "ue8m0": (lambda q, x: q.dequant_fp8_block(*q.quant_fp8_block(x, ue8m0=True)), 128, -math.inf),
    "mxfp8": (lambda q, x: q.dequant_mx(*q.quant_mx(x)), 32, -math.inf),
    "mxfp4": (lambda q, x: q.dequant_mx(*q.quant_mx(x, "mxfp4")), 32, -math.inf),
    "nvfp4": (lambda q, x: q.dequant_nvfp4(*q.quant_nvfp4(x)), 16, -448 * 6),
}


@pytest.mark.parametrize(("trip", "width", "infinity"), ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_nan_and_infinity_stay_within_their_block(trip, width, infinity, device):
    x = torch.zeros(2, 256, device=device)
    x[0, 3], x[1, 3] = math.nan, -math.inf
    expected = torch.zeros_like(x, dtype=torch.bfloat16)
    expected[0, :width], expected[1, 3] = math.nan, infinity
    if math.isnan(infinity):
        expected[1, :width] = math.nan
    for module in (quant, reference):
        torch.testing.assert_close(trip(module, x), expected, atol=0, rtol=0, equal_nan=True)


def test_zero_and_tiny_rows_never_give_nan(device):
    x = torch.zeros(3, 64, device=device)
    x[1, 0], x[2, 0] = 1e-37, 2688
    codes, scales, t = quant.quant_nvfp4(x, per_token=True)
    y = quant.dequant_nvfp4(codes, scales, token_scales=t, dtype=torch.float32)
    assert t[0] == 0 and t[2] == 1 and y[2, 0] == 2688 and y[0, 0] == 0 and not y[:, 1:].any()
    assert quant.nvfp4_global_scale(x[0]) == 1
    assert quant.nvfp4_global_scale(x[1]) == torch.finfo(torch.float32).max
    x[0, 5] = math.nan
    assert quant.nvfp4_global_scale(x).isnan()
