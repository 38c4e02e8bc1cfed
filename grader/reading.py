"""From a notebook or a script, however it was saved, to its cells. Nothing is run or written."""

import ast
import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grader.errors import UsageError

MAX_BYTES = 50 * 2**20
MAX_CODE = 500_000  # characters; a solved lab has under 30,000
MAX_CELLS = 5_000
_IMPOSTORS = {  # by how the file begins, in lower case
    "%pdf": "a PDF, not a notebook; download the notebook as .ipynb",
    "pk\3\4": "a binary file (a zip or a Word document), not a notebook; give the .ipynb itself",
    "{\\rtf": "rich text (RTF), not a notebook; download the notebook as .ipynb",
    "<": "a web page (HTML), not a notebook; download the raw .ipynb",
    "version https://git-lfs": "a Git LFS pointer, not the notebook itself; run `git lfs pull`",
}
_CELL_MARKER = re.compile(r"# ?%%(\s|$)|# In\[[ \d]*\]:")  # jupytext and VS Code; nbconvert
_COLAB_NOTE = "# Commented out IPython magic to ensure Python compatibility."
_NBCONVERT_MAGIC = re.compile(r"([ \t]*)get_ipython\(\)\.(run_(?:cell|line)_magic|system)(\(.*\))$")


@dataclass(frozen=True)
class Cell:
    label: str  # as the student would look for it, such as "cell 7"
    source: str
    is_code: bool = True
    first_line: int = 1
    origin: Literal["notebook", "script", "history"] = "notebook"

    def place(self, line: int) -> str:
        return f"{self.label}, line {self.first_line + line - 1}"


def read(path: Path) -> list[Cell]:
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist, or is no ordinary file"
        raise UsageError(f"{path} {what}; give a notebook (.ipynb) or a script (.py)")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UsageError(
            f"{path} has {size / 2**20:.0f} MB, and the limit is {MAX_BYTES >> 20}; "
            "clear the outputs and save it again"
        )
    try:
        text = decode(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    start = text.lstrip()[:30].lower()
    if not start:
        raise UsageError(f"{path} is empty")
    if all(f"\n{marker}" in f"\n{text}" for marker in ("<<<<<<< ", "=======", ">>>>>>> ")):
        raise UsageError(f"{path} holds merge conflict markers (<<<<<<<); finish the merge first")
    for signature, what in _IMPOSTORS.items():
        if start.startswith(signature):
            raise UsageError(f"{path} is {what}")
    if "\0" in text:
        raise UsageError(f"{path} is a binary file, not a notebook")
    if start.startswith("{") or path.suffix.lower() == ".ipynb":
        _limit(path, text.count('"cell_type"'), MAX_CELLS, "cells")  # before the slow parsing
        cells = _notebook_cells(text, path)
    elif path.suffix.lower() in (".py", ".txt", ""):
        _limit(path, len(text), MAX_CODE, "characters of code")
        cells = script_cells(text, path.name)
    else:
        raise UsageError(f"{path} is neither a notebook (.ipynb) nor a script (.py)")
    _limit(path, sum(len(c.source) for c in cells if c.is_code), MAX_CODE, "characters of code")
    return cells


def _limit(path: Path, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise UsageError(
            f"{path} has {count:,} {things}, and the limit is {limit:,}; "
            "remove what the exercises do not need, such as pasted data"
        )


def decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")  # as older Windows editors save
    return _unix_lines(text)


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _notebook_cells(text: str, path: Path) -> list[Cell]:
    try:
        notebook = json.loads(text)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a notebook") from None
    except ValueError as error:
        if not text.lstrip().startswith("{"):
            raise UsageError(f"{path} is not JSON; if it is a script, name it .py") from None
        raise UsageError(
            f"{path} is damaged or truncated JSON ({error}); save or download it again"
        ) from None
    # Only the cells' text is read, so a notebook need not be valid in any other way.
    try:
        sheets = notebook.get("worksheets", [notebook])  # nbformat 3 has them, 4 does not
        stored = [cell for sheet in sheets for cell in sheet["cells"]]
        _limit(path, len(stored), MAX_CELLS, "cells")
        return [_cell(number, cell) for number, cell in enumerate(stored, start=1)]
    except (AttributeError, KeyError, TypeError):
        raise UsageError(f"{path} is JSON, but no notebook: it has no list of cells") from None


def _cell(number: int, cell: dict[str, Any]) -> Cell:
    source = "".join(cell.get("source") or cell.get("input") or "")
    source = _unix_lines(source).encode(errors="replace").decode()  # JSON may hold half a character
    return Cell(f"cell {number}", source, is_code=cell.get("cell_type", "code") == "code")


def script_cells(text: str, name: str) -> list[Cell]:
    """Undo an export as far as it can be undone: cut at its markers, and bring back its magics."""
    cells: list[Cell] = []
    lines: list[str] = []
    first = 1
    for number, (begins_cell, line) in enumerate([*_restored(text), (True, "")], start=1):
        if begins_cell and lines:
            cells.append(Cell(name, "\n".join(lines), True, first, "script"))
            lines, first = [], number
        lines.append(line)
    return cells


def _restored(text: str) -> Iterator[tuple[bool, str]]:
    """Each line as it stood in the notebook, and whether a cell begins there."""
    lines, from_colab = text.split("\n"), _COLAB_NOTE in text
    commented = folded = False
    for index, line in enumerate(lines):
        begins_cell = folded or bool(_CELL_MARKER.match(line))
        folded = False
        if line == _COLAB_NOTE:  # Colab comments out the whole of a cell under a cell magic
            begins_cell = True
            commented = any(re.match(r"# %%\w", near) for near in lines[index + 1 : index + 5])
            commented = commented and lines[index + 1].startswith(("# %%", "# #"))
        elif commented and line.startswith("#"):
            line = line[2:]
        elif commented:
            begins_cell, commented = True, False
        elif from_colab and re.match(r"#   +%", line):  # it may be all that its block holds
            line = line[2:]
        elif call := _NBCONVERT_MAGIC.match(line):  # nbconvert folds such a cell into one line
            line = call[1] + _magic(call[2], call[3])
            begins_cell |= (folded := line.startswith("%%"))
        yield begins_cell, line


def _magic(method: str, arguments: str) -> str:
    try:
        values = ast.literal_eval(arguments)
        if method == "run_cell_magic":
            return _unix_lines("%%{} {}\n{}".format(*values))
        return "%{} {}".format(*values).split("\n")[0] if method == "run_line_magic" else "!"
    except (SyntaxError, ValueError, TypeError, IndexError, RecursionError, MemoryError):
        return "!"
