"""These tests run the command as an instructor does, in processes of its own."""

import csv
import os
import subprocess
import sys

import pytest

from grader import catalogue

QUESTIONS = "[labs.lab3]\nexercises = ['tile_intensity', 'swizzle']\n"


class Desk:
    """An instructor's folder, with a course of two questions, worth 1 and 2."""

    INTENSITY = "def tile_intensity(m, n):\n    return m * n / (m + n)\n"
    RIGHT = INTENSITY + "def swizzle(row, chunk):\n    return chunk ^ row % 8\n"

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "grades" / "lab3"
        search = filter(None, [str(catalogue.CHECKOUT), os.environ.get("PYTHONPATH")])
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
        self.environment["CUDA_VISIBLE_DEVICES"] = ""
        self.write("course.toml", QUESTIONS)

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def start(self, *args, cwd=None):
        return subprocess.Popen(
            [sys.executable, "-m", "grader", *map(str, args)], cwd=cwd or self.folder, text=True,
            env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip

    def run(self, *args, code=0, cwd=None):
        with self.start(*args, cwd=cwd) as process:
            said, _ = process.communicate()
        assert process.returncode == code, said
        return said

    def gradebook(self):
        with (self.out / "gradebook.csv").open(encoding="utf-8-sig", newline="") as file:
            return {row["student"]: row for row in csv.DictReader(file)}

    def scores(self):
        return {name: float(row["score"]) for name, row in self.gradebook().items()}

    def report(self, name):
        (path,) = self.out.glob(f"reports/{name}-*.html")
        return path.read_text(encoding="utf-8")


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)
