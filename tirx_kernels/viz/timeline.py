"""What each role of a block, and each slot of its ring, does over modelled time."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from tirx_kernels.sim.observations import Event
from tirx_kernels.viz.style import (
    BLUE,
    FAINT,
    GREEN,
    GREY,
    INK,
    ORANGE,
    RED,
    SKY,
    Picture,
    canvas,
    styled,
    tint,
)

LOOKS: dict[str, dict[str, Any]] = {
    "load": {"fc": tint(SKY), "ec": BLUE, "hatch": "///", "label": "load in flight"},
    "multiply": {"fc": GREEN, "ec": "white", "label": "multiply"},
    "store": {"fc": tint(ORANGE), "ec": ORANGE, "hatch": "...", "label": "store"},
    "wait": {"fc": FAINT, "ec": GREY, "label": "wait"},
    "stuck": {"fc": tint(RED, 0.25), "ec": RED, "lw": 2, "label": "wait that never ends"},
}
STUCK_SHARE = 0.45  # of the time before a hang: room to say what each role waits for
END_SHARE = 0.02  # of a whole run: room after the last bar, which would otherwise look cut off
CHARACTERS = 115  # of small print, across the picture


def busy(events: Sequence[Event]) -> float:
    """The share of the modelled time in which some product is running."""
    covered, reached = 0.0, 0.0
    for start, end in sorted((e.start, e.end) for e in events if e.kind == "multiply"):
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return covered / _end(events) if covered else 0.0


@styled
def timeline(events: Sequence[Event], title: str = "", cycles: float | None = None) -> Picture:
    """Draw `record.events`: a row for each role, then one for each slot.

    The `error.record.events` of a deadlock show what each role waits for. `cycles` fixes the width
    of the time axis, to compare two pictures or to see the start of a long run.
    """
    if not events:
        raise ValueError(
            "there are no events to draw: only a kernel with hand-written barriers or "
            "asynchronous copies has any"
        )
    hung = any(math.isinf(event.end) for event in events)
    width = cycles or max(1, _end(events)) * (1 + (STUCK_SHARE if hung else END_SHARE))
    rows = _rows(events)
    picture, axes = canvas(10, 0.36 * len(rows) + 1.6)
    drawn = set()
    for y, row in enumerate(rows.values()):
        for event in row:
            if event.kind == "arrive":
                axes.plot(event.start, y - 0.38, "v", color=INK, ms=4, clip_on=event.start > 0)
                drawn.add("arrive")
            elif math.isinf(event.end):
                _bar(axes, y, event.start, width, "stuck", f"{_name(event)}, for ever", width)
                drawn.add("stuck")
            elif event.end > event.start:
                _bar(axes, y, event.start, event.end, event.kind, _label(event, row), width)
                drawn.add(event.kind)
    keys: list[Any] = [Patch(**look) for kind, look in LOOKS.items() if kind in drawn]
    if "arrive" in drawn:
        keys.append(Line2D([], [], ls="", marker="v", color=INK, ms=4, label="arrive"))
    picture.legend(handles=keys, loc="outside lower center", ncols=max(1, len(keys)), fontsize=9)
    axes.axhline(len({event.role for event in events}) - 0.5, color=GREY, lw=0.6)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(0, width), ylim=(len(rows) - 0.5, -0.6))
    axes.set_xlabel("modelled cycles, first block (not a measurement)")
    outcome = "deadlock" if hung else f"multiplying {busy(events):.0%} of the time"
    axes.set_title(f"{title}: {outcome}" if title else outcome)
    return picture


def _rows(events: Sequence[Event]) -> dict[str, list[Event]]:
    """A product shows twice: in the role that issued it and in the slot that it reads."""
    rows: dict[str, list[Event]] = {}
    for role in sorted({event.role for event in events}):
        rows[role] = [e for e in events if e.role == role and e.kind not in ("load", "store")]
    in_slots = [event for event in events if event.kind in ("load", "multiply")]
    for slot in sorted({event.stage or 0 for event in in_slots}):
        rows[f"slot {slot}"] = [event for event in in_slots if (event.stage or 0) == slot]
    if stores := [event for event in events if event.kind == "store"]:
        rows["stores"] = stores
    return rows


def _end(events: Sequence[Event]) -> float:
    return max(event.start if math.isinf(event.end) else event.end for event in events)


def _name(event: Event) -> str:
    return str(event.target) + ("" if event.stage is None else f"[{event.stage}]")


def _label(event: Event, row: Sequence[Event]) -> str:
    """An asynchronous product is drawn over the waits that its role spends meanwhile."""
    if event.kind == "multiply":
        return str(event.stage or 0)
    products = (other for other in row if other.kind == "multiply")
    covered = any(other.start < event.end and event.start < other.end for other in products)
    return _name(event) if event.kind == "wait" and not covered else ""


def _bar(axes: Axes, y: int, start: float, end: float, kind: str, text: str, width: float) -> None:
    axes.barh(
        y,
        end - start,
        0.62,
        start,
        zorder=1.5 if kind == "multiply" else 1,
        **{"lw": 0.6, **LOOKS[kind]},
    )
    end = min(end, width)
    if text and (end - start) / width * CHARACTERS >= len(text) + 0.5:
        colour = "white" if kind == "multiply" else INK
        axes.text((start + end) / 2, y, text, ha="center", va="center", size=8, color=colour)
