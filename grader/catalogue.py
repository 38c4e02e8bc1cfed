"""The labs, and where their files are."""

import importlib
import json
import pkgutil
import re
from pathlib import Path

from grader import exercises
from grader.declarations import Exercise, Lab
from grader.errors import UsageError
from grader.submission import Submission

PACKAGE = Path(__file__).parent
CHECKOUT = PACKAGE.parent if (PACKAGE.parent / "pyproject.toml").exists() else None
STARTERS = PACKAGE / "exercises" / "starters.json"


def labs() -> list[Lab]:
    names = sorted(module.name for module in pkgutil.iter_modules(exercises.__path__))
    modules = (importlib.import_module(f"grader.exercises.{name}") for name in names)
    return [module.LAB for module in modules if hasattr(module, "LAB")]


def find_labs(text: str) -> list[Lab]:
    """`lab3`, `3`, `lab03`, `Lab3`, or `all`."""
    wanted = re.sub(r"^(?:lab[ _-]?)?0*(\d+)$", r"lab\1", text.strip().lower())
    if found := [lab for lab in labs() if wanted in (lab.name, lab.stem, "all")]:
        return found
    known = ", ".join(lab.name for lab in labs())
    hint = "; the lab comes first, then the file" if text.endswith((".py", ".ipynb")) else ""
    raise UsageError(f"there is no lab {text!r}; choose {known} or all{hint}")


def find_exercise(name: str) -> tuple[Lab, Exercise]:
    for lab in labs():
        for exercise in lab.exercises:
            if exercise.name == name:
                return lab, exercise
    known = ", ".join(exercise.name for lab in labs() for exercise in lab.exercises)
    raise UsageError(f"no exercise is named {name!r}; there are {known}")


def is_answered(lab: Lab, submission: Submission) -> bool:
    """Whether it defines any of the lab's exercises, even those that a course leaves out."""
    return any(submission.definitions(e.name) for e in find_labs(lab.name)[0].exercises)


def lab_of(submission: Submission) -> Lab | None:
    return next((lab for lab in labs() if is_answered(lab, submission)), None)


def notebook_of(lab: Lab) -> Path:
    name = f"{lab.stem}.ipynb"
    folders = [Path("labs"), Path(), *([CHECKOUT / "labs"] if CHECKOUT else [])]
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    fresh = "" if CHECKOUT else ", or get the labs with `tirx-lab init DIR`"
    raise UsageError(f"{name} is not in ./labs or the current folder; name your file{fresh}")


def solution_of(lab: Lab, folder: Path | None) -> Path | None:
    folder = folder or (CHECKOUT / "solutions" if CHECKOUT else None)
    path = folder / f"{lab.stem}.py" if folder else None
    return path if path and path.exists() else None


def starter_of(lab: Lab, exercise: Exercise) -> str | None:
    """The code that the untouched notebook has for this exercise."""
    starter: str | None = (
        json.loads(STARTERS.read_text())["labs"].get(lab.name, {}).get(exercise.name)
    )
    return starter
