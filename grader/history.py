"""The code that a function came with: the cells run so far, or else the function's file."""

import inspect
from pathlib import Path

from IPython import get_ipython

from grader import reading
from grader.errors import UsageError
from grader.reading import Cell


def cells_of(function: object) -> list[Cell]:
    if shell := get_ipython():
        history = shell.history_manager.input_hist_raw
        return [Cell(f"In [{n}]", source, origin="history") for n, source in enumerate(history)]
    if not inspect.isfunction(function):
        raise UsageError("outside a notebook, the function must be one that is defined in a file")
    return reading.read(Path(inspect.getfile(function)))
