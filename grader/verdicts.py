"""What grading found, and its form as JSON."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from torch import Tensor

from grader.declarations import Exercise

FORMAT = 1
CHECKS = ("correct", "technique", "speed")
Finding = Literal["passed", "failed", "not_measured"]


def total(points: Iterable[float]) -> float:
    """A course may weigh by tenths, and those do not add exactly."""
    return round(sum(points), 6)


@dataclass(frozen=True)
class ErrorMap:
    error: Tensor  # 2-D; NaN where the result is
    wrong: Tensor
    tile: tuple[int, ...]


@dataclass
class Verdict:
    """One exercise's three findings. True in an `if` when nothing failed."""

    lab: str
    exercise: Exercise = field(repr=False)
    started: bool = True
    checks: dict[str, Finding] = field(
        default_factory=lambda: dict.fromkeys(CHECKS, "not_measured")
    )
    messages: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    printed: str = field(default="", repr=False)
    error_map: ErrorMap | None = field(default=None, repr=False)

    def record(self, check: str, finding: Finding, message: str = "") -> None:
        self.checks[check] = finding
        if message:
            self.messages.append(message)

    @property
    def status(self) -> str:
        if not self.started:
            return "not_started"
        return (
            "passed"
            if self.checks["correct"] == "passed" and not self._worth("failed")
            else "failed"
        )

    def __bool__(self) -> bool:
        return self.status == "passed"

    def _ipython_display_(self) -> None:
        """`check` has shown the verdict already."""

    @property
    def points(self) -> dict[str, float]:
        return asdict(self.exercise.points)

    def _worth(self, finding: Finding) -> float:
        return total(self.points[check] for check in CHECKS if self.checks[check] == finding)

    @property
    def score(self) -> float:
        return self._worth("passed")

    @property
    def unmeasured(self) -> float:
        """Points that were neither earned nor lost. A wrong answer loses them all."""
        return self._worth("not_measured") if self.checks["correct"] == "passed" else 0

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.exercise.name,
            "lab": self.lab,
            "status": self.status,
            "checks": self.checks,
            "message": "\n".join(self.messages),
            "notices": self.notices,
            "score": self.score,
            "points": self.points,
            **self.details,
        }


@dataclass(frozen=True)
class Report:
    lab: str
    gpu: str | None
    seed: int
    verdicts: list[Verdict]

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "lab": self.lab,
            "device": "cuda" if self.gpu else "cpu",
            "gpu": self.gpu,
            "seed": self.seed,
            "score": total(verdict.score for verdict in self.verdicts),
            "max_score": total(sum(verdict.points.values()) for verdict in self.verdicts),
            "unmeasured_score": total(verdict.unmeasured for verdict in self.verdicts),
            "exercises": [verdict.as_json() for verdict in self.verdicts],
        }
