"""Narrow number formats: their values, their scales, and what falls outside their range."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle
from numpy.typing import ArrayLike

from tirx_kernels.viz.style import (
    BLUE,
    FAINT,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALETTE,
    RED,
    SKY,
    Picture,
    canvas,
    styled,
    tint,
)

TYPES = {
    "fp16": np.float16,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
FP16_EXPONENTS = (-25, 16)  # under the first, a value rounds to zero; from the second, to infinity


@styled
def format_values() -> Picture:
    """Every value of e2m1, and the errors of rounding to each narrow format."""
    picture = Picture(figsize=(8.5, 5), facecolor="white")
    line, errors = picture.subplots(2, height_ratios=(1, 3.2))
    values = np.arange(8, dtype=np.uint8).view(TYPES["e2m1"]).astype(float)
    for field, (low, high) in enumerate([(0, 1), (1, 2), (2, 4), (4, 6.4)]):
        line.axvspan(low, high, color=tint(SKY if field else ORANGE, 0.2 + 0.2 * (field % 2)))
        label = f"E = {field}" if field else "subnormal"
        line.text((low + high) / 2, 0.8, label, ha="center", size=9)
    line.plot(values, [0.12] * 8, "o", color=INK)
    for code, value in enumerate(values):
        line.text(value + 0.04, 0.3, f"{code:03b}", size=9, family="monospace")
    line.set_xticks(values, [f"{value:g}" for value in values])
    line.set(yticks=[], ylim=(0, 1.1), title="e2m1: its eight magnitudes, with their bits")
    line.spines["left"].set_visible(False)

    octaves = np.arange(-27, 19)
    x = 2.0 ** (octaves[:, None] + np.linspace(0, 1, 4096, endpoint=False))
    for (name, dtype), colour in zip(TYPES.items(), PALETTE, strict=False):
        rounded = np.minimum(x, float(ml_dtypes.finfo(dtype).max)).astype(dtype).astype(float)
        error = np.sqrt(np.mean((rounded / x - 1) ** 2, axis=1))
        errors.plot(octaves + 0.5, 100 * error, color=colour, lw=2, label=name)
    errors.set(yscale="log", ylim=(0.008, 150), xlim=(-27, 19), ylabel="typical error (%)")
    errors.set(xlabel="log₂ of the value", title="Each format has a window")
    errors.yaxis.set_major_formatter("{x:g}")
    errors.grid(color=FAINT)
    errors.legend(loc="center", bbox_to_anchor=(0.6, 0.35), ncols=2, reverse=True)
    return picture


@styled
def lost_values(x: ArrayLike, restored: Mapping[str, ArrayLike]) -> Picture:
    """Which elements of the matrix `x` come back as zero, or over 10% off, from each scheme."""
    exact = np.asarray(x, float)
    picture, panels = canvas(9, 2.7, len(restored), sharey=True, squeeze=False)
    colours = {"within 10%": FAINT, "further off": ORANGE, "became zero": RED}
    for axes, (name, values) in zip(panels[0], restored.items(), strict=True):
        got = np.asarray(values, float)
        off = np.abs(got - exact) > 0.1 * np.abs(exact)
        shades = ListedColormap(list(colours.values()))
        kinds = off.astype(int) + (off & (got == 0))
        axes.imshow(kinds, shades, vmin=0, vmax=2, aspect="auto", interpolation="nearest")
        axes.set(title=f"{name}: {off.mean():.0%} spoilt", xlabel="k")
        axes.set_xticks(range(0, exact.shape[1], 128))
    panels[0, 0].set_ylabel("row")
    key = [Patch(color=colour, label=label) for label, colour in colours.items()]
    picture.legend(handles=key, loc="outside lower center", ncols=3)
    return picture


@styled
def scaled_product() -> Picture:
    """One tile of a product whose scales change along K."""
    picture, axes = canvas(8.5, 3.1)
    rows, steps = 4, (BLUE, ORANGE, GREEN)

    def box(x: float, y: float, high: float, colour: str, label: str) -> None:
        axes.add_patch(Rectangle((x, y), 1, high, fc=tint(colour), ec="white", lw=1.5))
        axes.text(x + 0.5, y + high / 2, label, ha="center", va="center", size=9)

    for step, colour in enumerate(steps):
        for row in range(rows):
            box(step, row / rows, 1 / rows, colour, f"sa[{row}, {step}]")
            label = f"× sa[{row}, {step}] sb[0, {step}]"
            left = 1.3 + 2 * step
            axes.add_patch(
                Rectangle((left, 1.6 + row / rows), 1.6, 1 / rows, fc=tint(colour), ec="white")
            )
            axes.text(left + 0.8, 1.6 + (row + 0.5) / rows, label, ha="center", va="center", size=9)
        box(3.9 + step, 0, 1, colour, f"sb[0, {step}]")
        axes.text(2.1 + 2 * step, 1.53, f"codes' product, step {step}", ha="center", size=9)
        axes.text(1.1 + 2 * step, 2.1, "+" if step else "=", ha="center", va="center", size=14)
    axes.text(1.5, -0.08, "A: a scale for 1 × 128", ha="center")
    axes.text(5.4, -0.08, "B: a scale for 128 × 128", ha="center")
    axes.add_patch(Rectangle((0, 1.6), 0.9, 1, fc=FAINT))
    axes.text(0.45, 2.1, "a tile\nof C", ha="center", va="center")
    axes.set(xlim=(-0.05, 6.95), ylim=(2.65, -0.3))
    axes.axis("off")
    return picture


@styled
def gradient_range(gradients: ArrayLike, scale: float) -> Picture:
    """The sizes of some gradients against what fp16 holds, as they are and times `scale`."""
    sizes = np.abs(np.asarray(gradients, float)).ravel()
    exponents, (low, high) = np.log2(sizes[sizes > 0]), FP16_EXPONENTS
    picture, axes = canvas(8, 2.9)
    bins = np.arange(-40, 22).tolist()
    for factor, colour in ((1, GREY), (scale, BLUE)):
        moved = exponents + np.log2(factor)
        label = f"× {factor:,.0f}: {np.mean(moved < low):.0%} become zero"
        axes.hist(moved, bins, color=colour, alpha=0.85, label=label)
    zones = {"zero": (-40, low), "subnormal": (low, -14), "normal": (-14, high), "inf": (high, 22)}
    for (name, span), colour in zip(zones.items(), (RED, ORANGE, "#FFFFFF", RED), strict=True):
        axes.axvspan(*span, color=tint(colour, 0.2), zorder=0, lw=0)
        axes.text(np.mean(span), 0.92, name, ha="center", transform=axes.get_xaxis_transform())
    axes.set(xlim=(-40, 22), yticks=[], xlabel="log₂ of the magnitude", title="Gradients in fp16")
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    axes.spines["left"].set_visible(False)
    picture.legend(loc="outside lower center", ncols=2)
    return picture


@styled
def training_run(losses: Mapping[str, Sequence[float]], scales: Sequence[float] = ()) -> Picture:
    """Each run's loss by step and, if given, one run's loss scale."""
    picture, panels = canvas(9 if scales else 6, 3.2, 1 + bool(scales), squeeze=False)
    axes = panels[0, 0]
    looks = zip(((GREY, 5), (RED, 2), (BLUE, 1.5)), losses.items(), strict=False)
    for (colour, width), (name, values) in looks:
        axes.plot(values, color=colour, lw=width, label=name, alpha=0.5 if width > 2 else 1)
    axes.set(yscale="log", xlabel="step", title="mean squared error")
    axes.legend(loc="upper right")
    if scales:
        panels[0, 1].step(range(len(scales)), np.log2(scales), color=BLUE, where="post")
        panels[0, 1].set(xlabel="step", title="log₂ of the loss scale")
    return picture


@styled
def split_terms(parts: int = 3, bits: int = 8) -> Picture:
    """The products of two split matrices, their sizes, and which of them are worth computing."""
    picture, axes = canvas(2.4 + 1.2 * parts, 0.7 + 0.65 * parts)
    for i, j in np.ndindex(parts, parts):
        colour = tint(BLUE, 0.6 / (1 + i + j)) if i + j < parts else "white"
        axes.add_patch(Rectangle((j, i), 1, 1, fc=colour, ec=GREY, lw=0.5, clip_on=False))
        size = f"$2^{{-{bits * (i + j)}}}$" if i + j else "1"
        ink = INK if i + j < parts else GREY
        axes.text(j + 0.5, i + 0.5, size, ha="center", va="center", color=ink, parse_math=True)
    middles = np.arange(parts) + 0.5
    axes.set_xticks(middles, [f"B{j}" for j in range(parts)])
    axes.set_yticks(middles, [f"A{i}" for i in range(parts)])
    axes.set(xlim=(0, parts), ylim=(parts, 0), title="The size of each product")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    key = [Patch(fc=tint(BLUE, 0.4), label="computed"), Patch(fc="w", ec=GREY, label="left out")]
    picture.legend(handles=key, loc="outside right center")
    return picture
