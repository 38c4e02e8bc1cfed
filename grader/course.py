"""A course: which exercises count, for how much, and against which speeds. See docs/teaching.md."""

import dataclasses
import math
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grader import catalogue
from grader.declarations import Exercise, Kernel, Lab, Points
from grader.errors import UsageError
from grader.verdicts import CHECKS
from tirx_kernels.bench_suite import results

FILE, CALIBRATION = "course.toml", "calibration.json"
RELEASED = catalogue.PACKAGE / FILE  # only a release has one
MAX_BYTES, MAX_POINTS = 2**20, 10**4


@dataclass(frozen=True)
class Course:
    labs: list[Lab]  # with only the exercises that count, at their weighted points
    title: str = "TIRx Lab"
    install: str | None = None  # what students give to `pip install`
    path: Path | None = None
    ratios: dict[str, dict[str, float]] = field(default_factory=dict)  # by GPU and exercise

    def find_labs(self, text: str) -> list[Lab]:
        names = [lab.name for lab in catalogue.find_labs(text)]
        if found := [lab for lab in self.labs if lab.name in names]:
            return found
        own = ", ".join(lab.name for lab in self.labs)
        raise UsageError(f"{names[0]} is not part of this course; {self.path} has {own}")


def load(path: Path | None = None, look_here: bool = False) -> Course:
    """By default the release's course, or else every lab. Instructors' commands `look_here` first.

    A calibration beside the file is part of the course.
    """
    defaults = [Path(FILE)] * look_here + [RELEASED]
    beside = (path.parent if path else Path() if look_here else catalogue.PACKAGE) / CALIBRATION
    path = path or next(filter(Path.exists, defaults), None)
    ratios = read_calibration(beside)["ratios"] if beside.exists() else {}
    if path is None:
        return Course(catalogue.labs(), ratios=ratios)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"it is over {MAX_BYTES >> 20} MB")
        course = _course(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, which TOML must be; save it as that") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply") from None
    except (UsageError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{path}: {error}") from None
    return dataclasses.replace(course, path=path, ratios=ratios)


def read_calibration(path: Path) -> dict[str, Any]:
    try:
        stored = results.load(path)
        if all(ratio > 0 for card in stored["ratios"].values() for ratio in card.values()):
            return stored
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    except (AttributeError, KeyError, TypeError):
        pass
    raise UsageError(f"{path} is no calibration: it needs positive `ratios`, by GPU and exercise")


def _table(value: Any, where: str, keys: Iterable[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table, got {value!r}")
    _require_known(value, where, list(keys))
    return value


def _require_known(names: Iterable[object], where: str, known: list[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"{where} has no {unknown[0]!r}; there is {', '.join(known)}")


def _course(stored: dict[str, Any]) -> Course:
    _table(stored, "a course", ("title", "install", "labs"))
    for key in ("title", "install"):
        if not (isinstance(text := stored.get(key, "-"), str) and text and text.isprintable()):
            raise UsageError(f"{key} must be one line of text in quotes, got {text!r}")
    every = catalogue.labs()
    chosen = stored.get("labs", {lab.name: {} for lab in every})
    if not _table(chosen, "[labs]", (lab.name for lab in every)):
        raise UsageError("[labs] is empty; name one, as in [labs.lab3]")
    labs = [_lab(lab, chosen[lab.name]) for lab in every if lab.name in chosen]
    return Course(labs, stored.get("title", Course.title), stored.get("install"))


def _lab(lab: Lab, stored: Any) -> Lab:
    where, every = f"[labs.{lab.name}]", [exercise.name for exercise in lab.exercises]
    names = _table(stored, where, ("exercises", "weights")).get("exercises", every)
    if not (isinstance(names, list) and names):
        raise UsageError(f'{where} exercises must be a list such as ["{every[0]}"], got {names!r}')
    _require_known(names, lab.name, every)
    weights = _table(stored.get("weights", {}), f"{where} exercises, for its weights,", names)
    chosen = [_weighted(e, weights.get(e.name, 1)) for e in lab.exercises if e.name in names]
    return dataclasses.replace(lab, exercises=chosen)


def _weighted(exercise: Exercise, weight: Any) -> Exercise:
    """A number multiplies the usual points. A table sets those of the checks that it names."""
    where, points = f"the weight of {exercise.name}", dataclasses.asdict(exercise.points)
    if isinstance(weight, dict):
        possible = [check for check in CHECKS if points[check]]
        points |= {key: _number(x, where) for key, x in _table(weight, where, possible).items()}
    else:
        points = {key: round(x * _number(weight, where), 6) for key, x in points.items()}
    if not points["correct"]:
        raise UsageError(f"{where} leaves no points for `correct`; leave it out of `exercises`")
    return dataclasses.replace(exercise, points=Points(**points))


def _number(value: Any, where: str) -> float:
    if type(value) not in (int, float) or not (math.isfinite(value) and 0 <= value <= MAX_POINTS):
        raise UsageError(f"{where} must be a number from 0 to {MAX_POINTS}, got {value!r}")
    number: float = value
    return number


def timed(lab: Lab, capability: int | None) -> list[Kernel]:
    """The exercises whose speed counts, and can be measured on such a GPU."""
    kernels = (e for e in lab.exercises if isinstance(e, Kernel) and e.points.speed)
    return [kernel for kernel in kernels if capability and kernel.runs_on(capability)]
