"""Grade one student, in a process of their own, and save after every exercise."""

import base64
import contextlib
import tempfile
from pathlib import Path

from grader import catalogue, copies, exclusive, judge, reading
from grader.classroom import sandbox
from grader.classroom.store import Record, Store
from grader.declarations import Exercise, Lab
from grader.errors import Failed, NotStarted, UsageError
from grader.processes import NURSERY, Limits
from grader.submission import Submission

MAX_SHOWN_CODE = 20_000  # characters


def _started(lab: Lab, submission: Submission) -> int:
    defined = (e for e in lab.exercises if submission.definitions(e.name))
    return sum(not judge.is_untouched(lab, exercise, submission) for exercise in defined)


def choose_file(lab: Lab, store: Store, slug: str) -> Record:
    """A notebook before a script, then the most exercises started, then the newest."""
    ranked, notes, others = [], [], []
    described = store.student(slug)["files"]
    for name, facts in described.items():
        path = store.files_of(slug) / name
        try:
            submission = Submission(reading.read(path))
        except UsageError as error:
            if name.lower().endswith((".ipynb", ".py")):
                notes.append(f"{str(error).replace(str(path), facts['name'])}.")
            continue
        if catalogue.is_answered(lab, submission):
            count = _started(lab, submission)
            ranked.append((count > 0, name.lower().endswith(".ipynb"), count, facts["time"], name))
        elif other := catalogue.lab_of(submission):
            others.append(f"{facts['name']} holds the exercises of {other.name}, not {lab.name}.")
        elif name.lower().endswith((".ipynb", ".py")):  # its verdicts will say what is missing
            ranked.append((False, name.lower().endswith(".ipynb"), -1, facts["time"], name))
    if not ranked:
        return {"file": None, "notes": notes + others, "exercises": {}}
    *rest, (*_, best) = sorted(ranked, key=lambda rank: (rank[0], rank[2] >= 0, *rank[1:]))
    if rivals := [described[name]["name"] for *_, count, _, name in rest if count >= 0]:
        notes.append(
            f"{len(rivals) + 1} files hold this lab. {described[best]['name']} was graded, and not "
            f"{', '.join(rivals[:5])}."
        )
    return {"file": best, "notes": notes, "exercises": {}}


def mark(store: Store, slug: str, timing: bool, scratch: Path) -> None:
    run, card = store.read("run"), store.read("machine")
    lab = catalogue.find_labs(run["lab"])[0]
    if not (result := store.result(slug)):
        store.save_result(slug, result := choose_file(lab, store, slug))
    if not (names := store.pending(slug, timing)):
        return
    path, gpu = store.files_of(slug) / result["file"], card["gpu"] and judge.Gpu(**card["gpu"])
    submission = Submission(reading.read(path), path.parent)
    settings = judge.Settings(run["seed"], gpu, Limits(run["timeout"]), targets=card["targets"])
    with exclusive.gpu_to_itself() if timing else contextlib.nullcontext():
        tempfile.tempdir, NURSERY.environment = str(scratch), sandbox.environment(scratch)
        if card["isolated"]:
            secrets = list(map(Path, run["secrets"]))
            NURSERY.sandbox = sandbox.command(scratch, store.files_of(slug), secrets, bool(gpu))
        for exercise in (e for name in names for e in lab.exercises if e.name == name):
            attempt = judge.Attempt(lab, exercise, submission, settings)
            found = _judge(attempt, result["exercises"].get(exercise.name) if timing else None)
            result["exercises"][exercise.name] = found
            store.save_result(slug, result)


def _judge(attempt: judge.Attempt, examined: Record | None) -> Record:
    try:
        if examined:
            verdict = attempt.verdict
            verdict.checks, verdict.notices = examined["checks"], examined["notices"]
            verdict.messages = [examined["message"]] if examined["message"] else []
            attempt.time()
        else:
            attempt.examine()
    except UsageError:  # the installation has been tried, so it was the code that did this
        return stopped("the code killed the process that started it")
    finally:
        attempt.close()
    verdict = attempt.verdict
    record = {
        "started": verdict.started,
        "checks": verdict.checks,
        "message": "\n".join(verdict.messages),
        "notices": verdict.notices,
        "printed": verdict.printed,
        "timing": verdict.details.get("timing"),
        "awaits_timing": attempt.awaits_timing and not examined,
    }
    if found := verdict.error_map:
        from tirx_kernels import viz

        picture = viz.error_map(found.error.numpy(), found.wrong.numpy(), found.tile)
        record["error_map"] = base64.b64encode(picture._repr_png_()).decode()
    return record | (
        _code(attempt.lab, attempt.exercise, attempt.submission) if verdict.started else {}
    )


def _code(lab: Lab, exercise: Exercise, submission: Submission) -> Record:
    with contextlib.suppress(Failed, NotStarted, RecursionError):
        program = submission.extract(exercise.name)
        own = "\n\n".join(s.text for s in program.statements if not s.is_import)
        return {
            "code": own[:MAX_SHOWN_CODE],
            "likeness": copies.likeness(lab, exercise.name, program),
        }
    return {}


def stopped(reason: str) -> Record:
    """The record of an exercise that did not leave the grader time to write one."""
    checks = {"correct": "failed", "technique": "not_measured", "speed": "not_measured"}
    return {"started": True, "checks": checks, "message": reason, "notices": []}
