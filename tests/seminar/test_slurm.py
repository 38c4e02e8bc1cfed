"""Stand-ins for Slurm's commands run a job at once. TIRX_REAL_SLURM=1 uses the real ones."""

import json
import os
import sys

import pytest

SBATCH = f"""#!{sys.executable}
import json, os, subprocess, sys
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
print(json.dumps(options), file=open("requests.jsonl", "a"))
if options.get("--partition") == "absent":
    sys.exit("sbatch: error: invalid partition specified: absent")
script = sys.stdin.read()
for task in range(int(options["--array"].partition("-")[2]) + 1):
    log = open(os.path.join(options["--chdir"], f"{{task}}.log"), "w")
    environment = os.environ | {{"SLURM_ARRAY_TASK_ID": str(task)}}
    subprocess.run(["sh", "-c", script], env=environment, stdout=log, stderr=log)
print("77;cluster")
"""
REAL = bool(os.environ.get("TIRX_REAL_SLURM"))
SBATCH_OPTIONS = "--sbatch=--gres=none --mem=1G" if REAL else "--slurm"


@pytest.fixture
def requests(desk):
    """What was asked of the stand-in."""
    if REAL:
        return list
    for name, text in {"sbatch": SBATCH, "squeue": "#!/bin/sh\n"}.items():
        desk.write(f"bin/{name}", text).chmod(0o755)
    desk.environment["PATH"] = f"{desk.folder / 'bin'}:{os.environ['PATH']}"
    return lambda: list(map(json.loads, (desk.folder / "requests.jsonl").read_text().splitlines()))


def test_a_check_brings_back_its_verdict(desk, requests):
    name = "it's $(touch run) `my` work.py"
    desk.write(name, desk.INTENSITY)
    desk.environment["PYTHONIOENCODING"] = "ascii"
    options = "--course", "course.toml", "--json", "out.json", SBATCH_OPTIONS
    said = desk.run("check", "lab3", name, *options, code=1)
    assert "Score: 1 of 3" in said and name in said
    assert json.loads((desk.folder / "out.json").read_text())["score"] == 1
    assert not [*desk.folder.glob(".tirx-job*"), *desk.folder.glob("run")]
    assert all((r["--time"], r["--gres"]) == ("15", "gpu:1") for r in requests())


def test_a_refused_job_says_why(desk, requests):
    said = desk.run("check", "lab3", "--solution", "--sbatch=--partition=absent", code=2)
    assert "invalid partition" in said


def test_a_class_is_spread_over_an_array(desk, requests):
    for number in range(8):
        desk.write(f"in/idle{number}.py", "pass")
    desk.write("in/zoe.py", desk.RIGHT)
    desk.run("grade", "lab3", "in", SBATCH_OPTIONS)
    assert desk.scores() == {f"idle{number}": 0 for number in range(8)} | {"zoe": 3}
    assert REAL or [request["--array"] for request in requests()] == ["0-0", "0-1"]
