"""What the runner tests and times for this family. Results must have the reference's very bits."""

import math
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from tirx_kernels import quant
from tirx_kernels.bench_suite.drawing import any_size, some
from tirx_kernels.bench_suite.spec import Benchmark, Case, Copy, Draw, Operator
from tirx_kernels.quant import reference, storage
from tirx_kernels.quant.storage import E4M3, FORMATS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The battery compares integers exactly.
BITS = {
    E4M3: torch.int8,
    torch.bfloat16: torch.int16,
    torch.float16: torch.int16,
    torch.float32: torch.int32,
}
TARGET = 0.90  # of a large copy's bandwidth
LARGE = (16384, 7168)

Shape = Sequence[int]

# Ways to lay out a tensor of shape `s`, given `make(*shape)` for a contiguous one.
LAYOUTS: dict[str, Callable[[Callable[..., Tensor], Shape], Tensor]] = {
    "dense": lambda make, s: make(*s),
    "sliced": lambda make, s: make(*s[:-1], s[-1] + 24)[..., 8:-16],
    "heads": lambda make, s: make(*s[:-2], s[-2] * 3 // 2, s[-1])[..., : s[-2], :],  # q of qkv
    "misaligned": lambda make, s: make(math.prod(s) + 1)[1:].view(*s),
    "reversed": lambda make, s: make(*s[::-1]).permute(*range(len(s))[::-1]),  # no axes merge
}


def stored_bytes(shape: Shape, format: str, layout: str) -> int:
    kind = FORMATS[format]
    scales = math.prod(shape[:-2]) * math.prod(storage.count_blocks(shape, format))
    scale_bytes = 1 if layout == "packed" else kind.scales.itemsize
    return math.prod(shape) // kind.per_byte + scales * scale_bytes


def draw_positive(draw: Draw, shape: Shape) -> Tensor:
    return draw((*shape, 1), torch.float32).exp()[..., 0]


def _name(format: str, layout: str, outer: str, shape: Shape, dtype: str, lay: str) -> str:
    words = (format, layout, outer, "x".join(map(str, shape)), dtype, lay)
    return " ".join(word for word in words if word not in ("", "linear", "dense"))


def _outer_shape(outer: str, shape: Shape) -> Shape:
    return {"global": (), "per matrix": shape[:-2], "per token": shape[:-1]}[outer]


def forth(
    format: str, *shape: int, layout: str = "linear", outer: str = "", dtype: str = "bf16",
    lay: str = "dense", **more: Any,
) -> Case:  # fmt: skip
    """A quantiser's call. `outer` is NVFP4's: "global", "per matrix" or "per token"."""
    kind, per_token = FORMATS[format], outer == "per token"

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = LAYOUTS[lay](lambda *sizes: draw(sizes, DTYPES[dtype]), shape)
        given = outer and not per_token
        return (x, 100 * draw_positive(draw, _outer_shape(outer, shape))) if given else (x,)

    options: dict[str, object] = {"layout": layout}
    if format == "nvfp4":
        options["per_token"] = per_token
    elif format.startswith("mx"):
        options["format"] = format
    else:
        options = {"block": kind.block, "ue8m0": layout != "linear", "packed": layout == "packed"}
    dtypes = [BITS.get(t, t) for t in (kind.codes, kind.scales, torch.float32)][: 2 + per_token]
    size = math.prod(shape)
    moved = size * DTYPES[dtype].itemsize + stored_bytes(shape, format, layout)
    name = _name(format, layout, outer, shape, dtype, lay)
    return Case(name, inputs, 2 * size, moved, options, dtypes=dtypes, **more)


def back(
    format: str, *shape: int, layout: str = "linear", outer: str = "", dtype: str = "bf16",
    lay: str = "dense", **more: Any,
) -> Case:  # fmt: skip
    """An inverse's call, on random codes and scales. `shape` is the result's."""
    kind = FORMATS[format]
    scale_type = torch.int32 if layout == "packed" else kind.scales

    def draw_scales(draw: Draw, sizes: Shape) -> Tensor:
        if scale_type.is_floating_point:
            return draw_positive(draw, sizes).to(scale_type)
        exponents = draw((*sizes, scale_type.itemsize), torch.float32) * 2 + 124
        return exponents.to(torch.uint8).view(scale_type)[..., 0]

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        def codes(*sizes: int) -> Tensor:  # the low byte of a random bf16 is any pair of e2m1
            if kind.codes == E4M3:
                return draw(sizes, E4M3)
            return draw(sizes, torch.bfloat16).view(torch.int16).to(torch.uint8)

        sizes, scales_lay = storage.scales_shape(shape, format, layout), LAYOUTS[lay]
        return (
            LAYOUTS[lay](codes, (*shape[:-1], shape[-1] // kind.per_byte)),
            scales_lay(lambda *each: draw_scales(draw, each), sizes),
            *([draw_positive(draw, _outer_shape(outer, shape))] if outer else []),
        )

    options: dict[str, object] = {"dtype": DTYPES[dtype]}
    if format.startswith("fp8"):
        options["block"] = kind.block
    size, keywords = math.prod(shape), ["token_scales"] if outer == "per token" else []
    moved = size * DTYPES[dtype].itemsize + stored_bytes(shape, format, layout)
    name = "from " + _name(format, layout, outer, shape, dtype, lay)
    return Case(name, inputs, size, moved, options, keywords, [BITS[DTYPES[dtype]]], **more)


def scan(*shape: int, dtype: str = "bf16", lay: str = "dense", **more: Any) -> Case:
    def inputs(draw: Draw) -> tuple[Tensor]:
        return (LAYOUTS[lay](lambda *sizes: draw(sizes, DTYPES[dtype]), shape),)

    name, size = _name("", "", "", shape, dtype, lay), math.prod(shape)
    return Case(name, inputs, size, size * DTYPES[dtype].itemsize, dtypes=[torch.int32], **more)


def drawn_shape(rng: Random, step: int = 1) -> Shape:
    """Many short rows, or a few long ones."""
    rows, widths = rng.choice(((140, (2, 38, 128)), (9, (520, 1031, 2048)), (2, (16402,))))
    lead, width = rng.choice(((), (), (2,), (2, 1))), rng.choice(widths)
    return *lead, any_size(rng, rows), width // step * step


def drawn_form(rng: Random) -> dict[str, Any]:
    return some(rng, dtype=("fp16", "fp32"), lay=("sliced", "misaligned", "reversed"))


def _drawn(name: str, rng: Random) -> Case:
    """A case of the operator with this name."""
    if name == "nvfp4_global_scale":
        return scan(*drawn_shape(rng), **drawn_form(rng))
    format = rng.choice([each for each in FORMATS if each.startswith(name.split("_")[1])])
    layouts = {
        "fp8_1x128": ("ue8m0", "packed"),
        "fp8_128x128": ("ue8m0", "packed"),
        "fp8_128x1": ["ue8m0"],
    }
    how = some(rng, layout=layouts.get(format, ["128x4"]))
    if format == "nvfp4":
        how |= some(rng, outer=("global", "per matrix", "per token"))
    make = back if name.startswith("de") else forth
    return make(format, *drawn_shape(rng, FORMATS[format].per_byte), **how, **drawn_form(rng))


def _bits(results: list[Tensor], *inputs: Tensor, **options: object) -> list[Tensor]:
    return [x.view(BITS.get(x.dtype, x.dtype)) for x in results]


def _operator(name: str, tests: Sequence[Case], large: Sequence[Case]) -> Operator:
    return Operator(
        name=name,
        family="quant",
        function=getattr(quant, name),
        reference=getattr(reference, name),
        canonical=_bits,
        peers={"copy": Copy()},
        tests=tests,
        drawn=lambda rng: _drawn(name, rng),
        benchmarks=[Benchmark("256 MiB or more", large, TARGET)],
    )


QUANT_FP8_BLOCK = _operator(
    "quant_fp8_block",
    tests=(
        forth("fp8_1x128", 2, 5, 520, thorough=True),
        forth("fp8_1x128", 2, 2, 3, 643, layout="packed", dtype="fp32", lay="reversed"),
        forth("fp8_128x128", 2, 130, 72, layout="ue8m0", dtype="fp16", lay="misaligned"),
        forth("fp8_128x1", 130, 136, lay="sliced"),
        forth("fp8_1x128", 0, 520),
        forth("fp8_128x128", 1100, 1000, layout="packed", gpu_only=True),
    ),
    large=[forth(format, *LARGE) for format in ("fp8_1x128", "fp8_128x128", "fp8_128x1")],
)
QUANT_MX = _operator(
    "quant_mx",
    tests=(
        forth("mxfp8", 2, 3, 7, 37, dtype="fp32", lay="reversed"),
        forth("mxfp4", 2, 131, 72, layout="128x4", lay="sliced"),
        forth("mxfp8", 3, 0),
        forth("mxfp8", 4113, 4096, layout="128x4", thorough=True, gpu_only=True),
    ),
    large=[forth("mxfp8", *LARGE, layout="128x4"), forth("mxfp4", *LARGE)],
)
QUANT_NVFP4 = _operator(
    "quant_nvfp4",
    tests=(
        forth("nvfp4", 3, 5, 520, outer="per matrix"),
        forth("nvfp4", 131, 38, layout="128x4", dtype="fp16", lay="misaligned"),
        forth("nvfp4", 2, 3, 1000, outer="per token"),
        forth("nvfp4", 2, 2096, outer="per token"),
        forth("nvfp4", 1, 16402, layout="128x4", outer="per token", dtype="fp32"),
        forth("nvfp4", 4113, 4096, layout="128x4", outer="global", thorough=True, gpu_only=True),
        forth("nvfp4", 515, 7168, outer="per token", thorough=True, gpu_only=True),
    ),
    large=[
        forth("nvfp4", *LARGE, outer="global"),
        forth("nvfp4", *LARGE, layout="128x4", outer="global"),
        forth("nvfp4", *LARGE, outer="per token"),
    ],
)
NVFP4_GLOBAL_SCALE = _operator(
    "nvfp4_global_scale",
    tests=(
        scan(2, 270, 520, lay="sliced", sms=1),
        scan(0, 520),
        scan(4113, 4096, thorough=True, gpu_only=True),
    ),
    large=[scan(32768, 7168)],
)
DEQUANT_FP8_BLOCK = _operator(
    "dequant_fp8_block",
    tests=(
        back("fp8_1x128", 2, 2, 3, 643, layout="packed", dtype="fp32", lay="reversed"),
        back("fp8_128x128", 2, 130, 72, dtype="fp16", lay="misaligned"),
        back("fp8_128x1", 130, 40, lay="sliced"),
        back("fp8_1x128", 4113, 4096, thorough=True, gpu_only=True),
    ),
    large=[back(format, *LARGE) for format in ("fp8_1x128", "fp8_128x128", "fp8_128x1")],
)
DEQUANT_MX = _operator(
    "dequant_mx",
    tests=(
        back("mxfp8", 2, 3, 7, 37, dtype="fp32", lay="reversed"),
        back("mxfp4", 2, 131, 72, layout="128x4", lay="sliced"),
        back("mxfp8", 0, 64),
        back("mxfp8", 4113, 4096, layout="128x4", thorough=True, gpu_only=True),
    ),
    large=[back("mxfp8", *LARGE, layout="128x4"), back("mxfp4", *LARGE)],
)
DEQUANT_NVFP4 = _operator(
    "dequant_nvfp4",
    tests=(
        back("nvfp4", 3, 5, 520, outer="per matrix"),
        back("nvfp4", 131, 38, layout="128x4", outer="per token", dtype="fp32", lay="misaligned"),
        back("nvfp4", 4113, 4096, layout="128x4", outer="global", thorough=True, gpu_only=True),
    ),
    large=[
        back("nvfp4", *LARGE, outer="global"),
        back("nvfp4", *LARGE, layout="128x4", outer="global"),
    ],
)

OPERATORS = (
    *(QUANT_FP8_BLOCK, QUANT_MX, QUANT_NVFP4, NVFP4_GLOBAL_SCALE),
    *(DEQUANT_FP8_BLOCK, DEQUANT_MX, DEQUANT_NVFP4),
)
