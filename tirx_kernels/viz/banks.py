"""Where data lies among the banks of shared memory."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping

from tirx_kernels import sim
from tirx_kernels.viz.style import FAINT, INK, ORANGE, SKY, Picture, canvas, cell_grid, styled, tint

BANKS, WORD = 32, 4  # a word is the bytes that one bank delivers in a cycle
CHUNKS = 8  # of 16 bytes, four banks each, across the 32 banks


@styled
def swizzle_map(layouts: Mapping[str, Callable[[int, int], int]], chunk: int = 0) -> Picture:
    """Eight 128-byte rows under each `place(row, chunk)`, with one ldmatrix read marked."""
    picture, panels = canvas(4.6 * len(layouts), 3.6, len(layouts), squeeze=False)
    for axes, (name, place) in zip(panels[0], layouts.items(), strict=True):
        colours = [[tint(FAINT, 1)] * CHUNKS for _ in range(8)]
        for row in range(8):
            for each in range(CHUNKS):
                weight = "bold" if each == chunk else "normal"
                axes.text(place(row, each), row, each, ha="center", va="center", weight=weight)
            colours[row][place(row, chunk)] = tint(ORANGE, 0.8)
        axes.imshow(colours, aspect="auto")
        axes.set_xticks(range(CHUNKS), [f"{4 * i}-{4 * i + 3}" for i in range(CHUNKS)], size=8)
        axes.set(yticks=range(8), xlabel="banks", ylabel="row")
        turns = max(Counter(place(row, chunk) for row in range(8)).values())
        axes.set_title(f"{name}: reading chunk {chunk} takes {turns} turn{'s' * (turns > 1)}")
        cell_grid(axes, 8, CHUNKS)
    return picture


def _wavefronts(count: int) -> str:
    return f"{count} wavefront{'s' * (count != 1)}"


def _places(
    name: str, word: Callable[[int, int], int], shape: tuple[int, int]
) -> dict[int, tuple[int, int]]:
    """The element that each word holds."""
    held: dict[int, tuple[int, int]] = {}
    for element in itertools.product(range(shape[0]), range(shape[1])):
        if (place := word(*element)) < 0:
            raise ValueError(f"{name}: element {element} lies at word {place}, before the tile")
        if place in held:
            raise ValueError(
                f"{name}: elements {held[place]} and {element} both lie at word {place}"
            )
        held[place] = element
    return held


@styled
def bank_map(
    layouts: Mapping[str, Callable[[int, int], int]],
    shape: tuple[int, int] = (32, 32),
    column: int = 0,
    banks: int = BANKS,
) -> Picture:
    """A tile of 4-byte words under each `word(row, col)`, with the reading of one column marked.

    With few `banks` it is a scale model, in which each element has room for its label.
    """
    if not 0 <= column < shape[1]:
        raise ValueError(f"column must be from 0 to {shape[1] - 1}, got {column}")
    tiles = {name: _places(name, word, shape) for name, word in layouts.items()}
    lines, labelled = max(map(max, tiles.values())) // banks + 1, banks <= 8
    width = min(9, 3.7 * len(tiles) + 0.4)  # a laptop's notebook would shrink a wider one
    picture, panels = canvas(
        width, 4.2, len(tiles), squeeze=False, sharey=True, gridspec_kw={"wspace": 0.08}
    )
    for axes, (name, held) in zip(panels[0], tiles.items(), strict=True):
        colours = [[tint(INK, 0)] * banks for _ in range(lines)]
        for place, (row, col) in held.items():
            line, bank = divmod(place, banks)
            read = col == column
            colours[line][bank] = tint(ORANGE, 0.8) if read else tint(SKY, 0.45 - 0.25 * (row % 2))
            if labelled:
                weight = "bold" if read else "normal"
                axes.text(
                    bank, line, f"{row},{col}", ha="center", va="center", size=8, weight=weight
                )
            elif read:
                axes.plot(bank, line, "o", color=INK, ms=2.5)
        axes.imshow(colours, aspect="auto")
        queues = Counter(place % banks for place, (_, col) in held.items() if col == column)
        axes.set_title(f"{name}\ncolumn {column} takes {_wavefronts(max(queues.values()))}")
        axes.set(xticks=range(0, banks, 1 if labelled else 4), yticks=[], xlabel="bank")
        cell_grid(axes, lines, banks)
    panels[0, 0].set_ylabel(f"memory, {banks} words to a line")
    key = "cells are row,column; bold" if labelled else "dots"
    picture.supxlabel(f"{key}: the column that is read; white: unused", size=9)
    return picture


@styled
def bank_request(access: "sim.Access") -> Picture:
    """The costliest request of one shared access: the words that queue at each bank."""
    if access.space != "shared":
        raise ValueError(f"only shared memory has banks, and {access.buffer} is {access.space}")
    askers: dict[int, list[int]] = {}
    for lane, address in enumerate(access.worst):
        if address >= 0:
            for word in range(address // WORD, (address + access.width - 1) // WORD + 1):
                askers.setdefault(word, []).append(lane)
    queues = [sorted(word for word in askers if word % BANKS == bank) for bank in range(BANKS)]
    depth = max(1, *map(len, queues))
    picture, axes = canvas(9, 1.5 + min(0.3 * depth, 3.8))
    colours = [[tint(FAINT, 0.6)] * BANKS for _ in range(depth)]
    for bank, queue in enumerate(queues):
        for turn, word in enumerate(queue):
            first, *others = askers[word]
            colours[turn][bank] = tint(ORANGE, 0.7) if turn else tint(SKY, 0.6)
            label = f"{first}{'+' * bool(others)}"
            axes.text(bank, turn, label, ha="center", va="center", size=7 if depth > 16 else 8)
    axes.imshow(colours, aspect="auto", origin="lower")
    ticks = range(0, depth, 1 if depth <= 8 else 4)
    axes.set_yticks(ticks, [str(tick + 1) for tick in ticks], size=8)
    axes.set_xticks(range(BANKS), map(str, range(BANKS)), size=8)
    axes.set_xlabel("bank (each cell is a word, and names the lane that asks; +: and other lanes)")
    axes.set_ylabel("queue")
    cost = sim.wavefronts(access.worst, access.width, access.direction)
    axes.set_title(
        f"One warp's {access.direction} of {access.buffer}, {access.width} bytes a lane: "
        f"{_wavefronts(cost)} (simulated)\n{textwrap.shorten(access.text, 95, placeholder=' …')}"
    )
    cell_grid(axes, depth, BANKS)
    return picture
