"""One look for every picture.

Each has its own white ground, so that it reads in a dark theme too, and Okabe and Ito's colours,
which colour-blind readers can tell apart.
"""

import functools
import io
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, YELLOW, GREY = "#56B4E9", "#D55E00", "#F0E442", "#8C8C8C"
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY)
INK, FAINT = "#1A1A1A", "#E8E8E8"

_SETTINGS = {
    "figure.dpi": 100,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # labels may be a student's, and are text
}

Arguments = ParamSpec("Arguments")


class Picture(Figure):
    """A figure that a notebook shows by itself, without pyplot."""

    def _repr_png_(self) -> bytes:
        # A tight box cuts off no label. The margin parts a title from the output above it.
        frame: dict[str, Any] = {"bbox_inches": "tight", "pad_inches": 0.12}
        self.savefig(png := io.BytesIO(), format="png", facecolor="white", dpi=self.dpi, **frame)
        return png.getvalue()


def styled(draw: Callable[Arguments, Picture]) -> Callable[Arguments, Picture]:
    @functools.wraps(draw)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Picture:
        with matplotlib.style.context(["default", _SETTINGS]):
            return draw(*args, **kwargs)

    return wrapper


def canvas(width: float, height: float, columns: int = 1, **options: Any) -> tuple[Picture, Any]:
    picture = Picture(figsize=(width, height), facecolor="white")
    return picture, picture.subplots(1, columns, **options)


def tint(colour: str, strength: float = 0.45) -> tuple[float, float, float]:
    """Pale enough to write on."""
    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(colour))
    return red, green, blue


def cell_grid(axes: Axes, rows: int, cols: int) -> None:
    """White lines between the cells of an image, and no frame."""
    axes.hlines([row - 0.5 for row in range(1, rows)], -0.5, cols - 0.5, "white", lw=1)
    axes.vlines([col - 0.5 for col in range(1, cols)], -0.5, rows - 0.5, "white", lw=1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
