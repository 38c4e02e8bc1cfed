"""What a card allows, and what kernels reach."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from tirx_kernels.viz.style import (
    BLUE,
    FAINT,
    GREY,
    INK,
    ORANGE,
    PALETTE,
    RED,
    Picture,
    canvas,
    styled,
)

VENDORS = ("cuBLAS", "cuDNN", "PyTorch", "torch.compile", "Hugging Face")


@styled
def roofline(
    peaks: Mapping[str, float],
    terabytes_per_second: float,
    points: Mapping[str, tuple[float, float]],
    title: str = "",
) -> Picture:
    """`peaks` are in TFLOP/s; `points` are (FLOPs per byte, TFLOP/s)."""
    picture, axes = canvas(7.5, 4.2)
    ridges = [peak / terabytes_per_second for peak in peaks.values()]
    xs = [*ridges, *(x for x, _ in points.values())]
    span = np.array([min(xs) / 3, max(xs) * 6])
    for (name, peak), ridge, dashes in zip(peaks.items(), ridges, ("-", "--", ":"), strict=False):
        x = np.array([span[0], ridge, span[1]])
        axes.plot(x, np.minimum(x * terabytes_per_second, peak), dashes, color=INK, lw=1.3)
        label = f"{name}: {peak:g}, from {ridge:.0f} FLOP/byte"
        axes.annotate(
            label, (span[1], peak), (0, 7), textcoords="offset points", ha="right", size=9
        )
    for index, (name, point) in enumerate(points.items()):
        axes.plot(
            *point, "os^Dv<>P"[index % 8], color=PALETTE[index % 8], mec=INK, ms=8, label=name
        )
    axes.set(
        xscale="log", yscale="log", xlim=span, ylim=(None, 2.5 * max(peaks.values())), title=title
    )
    axes.set_xlabel(f"FLOPs per byte of device memory (the slope is {terabytes_per_second:g} TB/s)")
    axes.set_ylabel("TFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color=FAINT)
    if points:
        # Without a frame, its markers would pass for more points.
        axes.legend(loc="lower right", fontsize=9, frameon=True, framealpha=1)
    return picture


@styled
def ladder(rungs: Mapping[str, float], title: str = "", peer: str = "cuBLAS") -> Picture:
    """Speeds as multiples of the peer's. The library's bars are grey, and a vendor's orange."""
    picture, axes = canvas(8, 0.36 * len(rungs) + 1.2)
    _climb(axes, rungs, peer, 1.12 * max(1, *rungs.values()))
    picture.suptitle(title, size=11)
    return picture


@styled
def ladders(
    flights: Mapping[str, Mapping[str, float]], title: str = "", peer: str = "cuBLAS"
) -> Picture:
    """One ladder above another, each against the peer at the precision that names it."""
    heights = [len(rungs) + 0.5 for rungs in flights.values()]
    picture = Picture(
        figsize=(8, 0.33 * sum(heights) + 0.65 * len(flights) + 0.25), facecolor="white"
    )
    spacing = {"hspace": 0.1}  # so that an axis's label plainly belongs to the ladder above it
    panels = picture.subplots(
        len(flights), squeeze=False, height_ratios=heights, gridspec_kw=spacing
    )[:, 0]
    widest = 1.12 * max(1, *(speed for rungs in flights.values() for speed in rungs.values()))
    for axes, (name, rungs) in zip(panels, flights.items(), strict=True):
        _climb(axes, rungs, f"{peer} in {name}", widest)
    picture.suptitle(title, size=11)
    return picture


def _colour(rung: str) -> str:
    if rung.startswith("tirx_kernels"):
        return GREY
    return ORANGE if any(vendor in rung for vendor in VENDORS) else BLUE


def _climb(axes: Axes, rungs: Mapping[str, float], peer: str, widest: float) -> None:
    colours = [_colour(name) for name in rungs]
    bars = axes.barh(list(rungs), list(rungs.values()), color=colours, height=0.65)
    axes.bar_label(bars, fmt="{:.2f}", padding=3, bbox={"fc": "white", "ec": "none", "pad": 0.5})
    axes.axvline(1, color=INK, ls="--", lw=1, zorder=0)
    axes.set(xlim=(0, widest), xlabel=f"speed, with {peer} as 1")
    axes.invert_yaxis()


@styled
def benchmark(run: Mapping[str, Any]) -> Picture:
    """The JSON that `python -m tirx_kernels bench` writes."""
    lines: list[tuple[str, float, bool, float | None]] = []
    for row in run["benchmarks"]:
        lines.append((f"{row['operator']} {row['name']}", row["speed"], True, row["target"]))
        lines += [(case["case"], case["speed"], False, None) for case in row["cases"]]
    picture, axes = canvas(8.5, 0.27 * len(lines) + 1.2)
    names, speeds, is_mean, targets = zip(*lines, strict=True)
    bars = axes.barh(range(len(lines)), speeds, color=[BLUE if m else GREY for m in is_mean])
    box = {"fc": "white", "ec": "none", "pad": 0.5}
    axes.bar_label(bars, fmt="{:.2f}", padding=3, size=9, bbox=box)
    axes.set_yticks(range(len(lines)), names, size=9)
    for label, mean in zip(axes.get_yticklabels(), is_mean, strict=True):
        label.set_fontweight("bold" if mean else "normal")
    if marked := [(target, index) for index, target in enumerate(targets) if target]:
        axes.plot(*zip(*marked, strict=True), "D", color="white", mec=RED, ms=6, label="target")
        picture.legend(loc="outside lower right")
    axes.axvline(1, color=INK, ls="--", lw=1, zorder=0)
    axes.set(xlim=(0, 1.12 * max(1, *speeds)), ylim=(len(lines) - 0.4, -0.6), title=run["gpu"])
    axes.set_xlabel("speed, with the fastest peer as 1 (bold: geometric mean)")
    return picture
