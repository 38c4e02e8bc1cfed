import json
import os
import re
import shutil
import socket
import subprocess
import time

import psutil
import pytest

from grader import catalogue

SOLUTION = catalogue.CHECKOUT / "solutions" / "lab3_tensor_cores.py"


def can_isolate():
    trial = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return shutil.which("bwrap") and not subprocess.run(trial, capture_output=True).returncode


def swizzle(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return f"import os, socket, time\ndef swizzle(row, chunk):\n{body}"


def still_running(desk):
    def is_ours(process):
        return str(desk.folder) in " ".join([process.info["cwd"] or "", *process.info["cmdline"]])

    found = psutil.process_iter(["cwd", "cmdline"], ad_value=[])
    return psutil.wait_procs([p for p in found if p.info["cmdline"] and is_ours(p)], 20)[1]


def test_a_class_gets_its_gradebook_reports_and_page(desk):
    desk.write("course.toml", "[labs.lab3]\nexercises = ['swizzle', 'matmul_triton']")
    solved = SOLUTION.read_text()
    unmasked = solved.replace("(cols[None, :] < N)\n    # STARTER", "(cols[None, :] < N - 1)\n#")
    desk.write("in/ann_1_10_lab3.py", swizzle("return 0"))
    desk.write("in/ann_LATE_1_11_lab3-1.py", solved)
    desk.write("in/bo_2_12_lab3.py", unmasked + "\n" + swizzle("raise ValueError('<script>')"))
    desk.write("in/=1+1_3_13_lab3.ipynb", "<!DOCTYPE html>")
    desk.write("roster.csv", "Name,ID\nAnn Ås,1\n<i>Bo</i>,2\n=1+1,3\nDi,4\n")
    said = desk.run("grade", "lab3", "in", "--roster", "roster.csv")

    book = desk.gradebook()
    assert desk.scores() == {"Ann Ås": 5, "<i>Bo</i>": 0, "'=1+1": 0, "Di": 0}
    assert {row["max_score"] for row in book.values()} == {"5"}
    assert "speed worth 1 could not be marked" in said
    assert book["Ann Ås"]["late"] == "late" and "2 files hold this lab" in book["Ann Ås"]["notes"]
    assert "copied from the public solution: matmul_triton" in book["Ann Ås"]["notes"]
    assert book["Di"]["status"] == "nothing handed in"
    assert "a web page" in book["'=1+1"]["notes"]

    report, page = desk.report("bo"), (desk.out / "index.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in report and "data:image/png" in report
    assert "copied" not in desk.report("ann")
    assert not re.search(r"<script|<i>|https?:", report + page)
    assert all((desk.out / link).exists() for link in re.findall(r'href="(.*?)"', page))


def test_a_wild_submission_costs_only_its_own_marks(desk):
    wild = {
        "hangs": (["time.sleep(1000)"], "stopped after 20 s"),
        "forks": (
            ["for _ in range(300):", "    os.posix_spawnp('sleep', ['sleep', '99'], {})"],
            "over 256 processes",
        ),
        "floods": (["while True:", "    print('x' * 9999)"], "printing over 16 MB"),
        "hoards": (["return bytearray(2**46)"], "MemoryError"),
        "kills": (["os.kill(os.getppid(), 9)", "time.sleep(1)"], "failed"),
    }
    desk.write("course.toml", "[labs.lab3]\nexercises = ['fragment_owner', 'swizzle']")
    right = "def swizzle(row, chunk):\n    return chunk ^ row % 8\n"
    for name, (lines, _) in wild.items():  # the right answer is graded after the wild one
        desk.write(f"in/{name}.py", swizzle(*lines).replace("swizzle", "fragment_owner") + right)
    desk.run("grade", "lab3", "in", "--timeout", 20)
    assert desk.scores() == dict.fromkeys(wild, 2)
    assert [name for name, (_, words) in wild.items() if words not in desk.report(name)] == []
    assert not still_running(desk)


@pytest.mark.parametrize("isolated", [True, False])
def test_a_submission_is_isolated_or_the_command_says_that_it_is_not(desk, isolated):
    if isolated and not can_isolate():
        pytest.skip("bubblewrap does not work here")
    if not isolated:
        desk.write("bin/bwrap", "#!/bin/sh\necho 'no namespaces' >&2; exit 1").chmod(0o755)
        desk.environment["PATH"] = f"{desk.folder / 'bin'}:{os.environ['PATH']}"
    desk.environment["COURSE_TOKEN"] = "secret"
    other = desk.write("in/bo.py", "")
    with socket.create_server(("127.0.0.1", 0)) as server:
        paths = [str(path) for path in (SOLUTION, other, desk.out / ".work" / "run.json")]
        spy = swizzle(
            f"seen = [os.path.exists(path) for path in {paths}]",
            f"seen += [not socket.socket().connect_ex({server.getsockname()})]",
            "raise ValueError(f'{seen} {os.environ.get(\"COURSE_TOKEN\")}')",
        )
        desk.write("in/ann.py", spy)
        said = desk.run("grade", "lab3", "in")
    assert f"{[not isolated] * 4} None" in desk.report("ann")
    assert ("NOT ISOLATED" in said and "no namespaces" in said) != isolated


def test_killed_half_way_it_resumes_and_then_takes_in_only_what_changed(desk):
    desk.write("in/ann.py", desk.RIGHT)
    desk.write("in/bo.py", desk.INTENSITY + swizzle("time.sleep(1000)"))

    def saved(name):
        paths = desk.out.glob(f".work/students/{name}-*/result.json")
        return next(((p.stat().st_mtime_ns, json.loads(p.read_text())) for p in paths), None)

    with desk.start("grade", "lab3", "in", "--jobs", 1) as process:
        while not (saved("bo") and saved("bo")[1]["exercises"]):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.1)
        process.kill()
    assert not still_running(desk)
    before = saved("ann")

    assert "1 were done before" in desk.run("grade", "lab3", "in", "--timeout", 3)
    assert desk.scores() == {"ann": 3, "bo": 1}

    (desk.out / "gradebook.csv").write_text("typed in by hand")
    desk.write("in/bo.py", desk.RIGHT)
    desk.write("course.toml", (desk.folder / "course.toml").read_text() + "weights.swizzle = 2")
    desk.run("grade", "lab3", "in")
    assert desk.scores() == {"ann": 5, "bo": 5}
    assert saved("ann") == before
    assert (desk.out / "gradebook.edited-1.csv").read_text() == "typed in by hand"


@pytest.mark.gpu
def test_on_a_gpu_speed_is_marked_and_ranked(desk):
    del desk.environment["CUDA_VISIBLE_DEVICES"]
    desk.write("course.toml", "[labs.lab3]\nexercises = ['matmul_triton']")
    desk.write("in/fast.py", solved := SOLUTION.read_text())
    desk.write("in/slow.py", solved.replace("128, 256, 32, 8, 4", "32, 32, 32, 4, 2"))
    print(desk.run("grade", "lab3", "in", "--require-gpu"))
    assert desk.scores() == {"fast": 4, "slow": 3}
    board = (desk.out / "index.html").read_text().partition("Speed leaderboard")[2]
    assert board.index("fast") < board.index("slow") < board.index("Students")
