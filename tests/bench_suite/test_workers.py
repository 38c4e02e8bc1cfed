"""One case's mishap, or a stop, costs no other case its result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from typer.testing import CliRunner

from tirx_kernels import runner, toolchain
from tirx_kernels.bench_suite import benchmark, changes, jobs, results, workers
from tirx_kernels.bench_suite.battery import Failure

ENV = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
UNRULY = """
import ctypes, time, torch
from tirx_kernels.bench_suite.spec import Case, Operator

def unruly(x, does):
    if does == "crashes":
        ctypes.string_at(0)
    time.sleep(600 * (does == "hangs"))
    return x + (does == "errs")

CASES = [
    Case(does, lambda draw: (draw((4,), torch.float32),), 0, 0, {{"does": does}}) for does in {}
]
OPERATORS = (Operator("unruly", "", unruly, lambda x, does: x, {{}}, CASES, []),)
"""


def start(folder, cases, *options):
    (folder / "unruly.py").write_text(UNRULY.format(cases))
    words = [
        "test",
        "unruly.py",
        "--simulate",
        "--arch",
        "sm_80",
        "--jobs",
        "2",
        "--json",
        "out.json",
    ]
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "tirx_kernels", *words, *options],
        cwd=folder, env=ENV, text=True, stdout=subprocess.PIPE,
    )  # fmt: skip


def test_a_crash_and_a_hang_fail_alone(tmp_path):
    with start(tmp_path, ["hangs", "crashes", "works"], "--timeout", "15") as process:
        output, _ = process.communicate()
    assert process.returncode == 1 and "1 passed, 2 failed" in output
    hangs, crashes, works = json.loads((tmp_path / "out.json").read_text())["tests"]
    assert "did not finish in 15 s" in hangs["message"] and "--case hangs" in hangs["repeat"]
    assert "crashed" in crashes["message"] and works["status"] == "passed"


def test_a_stopped_run_keeps_its_results_and_leaves_no_process(tmp_path):
    with start(tmp_path, ["hangs", "errs"]) as process:
        assert "unruly errs" in process.stdout.readline()  # while the other still hangs
        children = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(60) == 130
    kept = json.loads((tmp_path / "out.json").read_text())
    assert kept["planned"] == 2 and [row["case"] for row in kept["tests"]] == ["errs"]
    _, left = psutil.wait_procs(children, 5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


def test_a_spoilt_cuda_context_retires_its_process(monkeypatch):
    def fault():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    task = jobs.Inspect("softmax", jobs.find("softmax").tests[0].name, None)
    monkeypatch.setattr(jobs.Inspect, "run", lambda _: [])
    assert workers._attempt(task) == ([], True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    assert workers._attempt(task) == ([], False)


@pytest.mark.parametrize("stage", ["compiling", "timing"])
def test_bench_goes_on_past_a_failure_and_claims_no_target_for_its_row(
    stage, monkeypatch, tmp_path
):
    """The GPU is a mock, which replays the recorded times."""
    _, recorded = changes.recorded()
    first, *others = (case.name for case in jobs.find("softmax").benchmarks[0].cases)

    def fail_at(now, name):
        if (now, name) == (stage, first):
            raise Failure("it is wrong")
        return []

    def measure(operator, case):
        return fail_at("timing", case.name) or recorded[operator.name, case.name]

    monkeypatch.setattr(jobs.Warm, "run", lambda job: fail_at("compiling", job.case_name))
    monkeypatch.setattr(benchmark, "measure", measure)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(results, "provenance", lambda: {"gpu": "A mock"})
    monkeypatch.setattr(runner, "_room", lambda jobs: 1)
    hopper = toolchain.architecture("sm_90a")
    monkeypatch.setattr("tirx_kernels.launch.targets.gpu_architecture", lambda _: hopper)
    path = tmp_path / "run.json"
    result = CliRunner().invoke(runner.app, ["bench", "softmax", "layernorm", "--json", str(path)])
    assert result.exit_code == 1 and "it is wrong" in result.output
    run = results.load(path)
    row = next(row for row in run["benchmarks"] if row["operator"] == "softmax")
    assert [case["case"] for case in row["cases"]] == others and row["target"] is None
    assert run["benchmarks"][0]["target"] and [each["case"] for each in run["failures"]] == [first]
