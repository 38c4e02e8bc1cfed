"""A file as people really save it gives the same program as a clean one."""

import json
import random
import subprocess
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
from typer.testing import CliRunner

from grader import catalogue, cli, history, reading
from grader.errors import Failed, NotStarted, UsageError
from grader.submission import Submission

CELLS = [
    "import math",
    "SCALE = 2",
    "def helper(x):\n    return SCALE * x",
    "def answer(x):\n    return math.floor(helper(x))",
]


NEVER = "1 / 0"  # stands for a plot or a benchmark, which the grader must not run


def notebook(cells):
    stored = [c if isinstance(c, dict) else {"cell_type": "code", "source": c} for c in cells]
    return json.dumps({"cells": stored}, indent=1, ensure_ascii=False)


def scale(*cells):
    """The notebook, with these cells in place of `SCALE = 2`."""
    return notebook([CELLS[0], *cells, *CELLS[2:]])


def then(*cells):
    return notebook([*CELLS, *cells])


def extract(tmp_path, content, name="work.ipynb"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Submission(reading.read(path)).extract("answer")


def answer_of(program):
    namespace = {}
    exec(program.text, namespace)
    return namespace["answer"](1.75)


SAVED = {
    "clean": notebook(CELLS),
    "lines as a list": notebook([cell.splitlines(keepends=True) for cell in CELLS]),
    "one cell": notebook(["\n".join(CELLS)]),
    "cells moved": notebook(CELLS[::-1]),
    "a constant moved below its use": notebook(
        ["SCALE = BASE + 1", *CELLS[2:], CELLS[0], "BASE = 1"]
    ),
    "magics": notebook(["!pip install x\n%matplotlib inline", "%%bash\nls -l", "math?", *CELLS]),
    "a magic beside the answer": notebook([*CELLS[:3], "\n\n%env A=1\n" + CELLS[3]]),
    "%%time": notebook([*CELLS[:3], "%%time\n" + CELLS[3]]),
    "other cells that would fail": notebook(
        [*CELLS, "x = 1 / 0", "def broken(:", "plot(answer(x))"]
    ),
    "nbformat 3": json.dumps(
        {"worksheets": [{"cells": [{"cell_type": "code", "input": c} for c in CELLS]}]}
    ),
    "BOM and CRLF": "\ufeff"
    + notebook([c.replace("\n", "\r\n") for c in CELLS]).replace("\n", "\r\n"),
    "UTF-16": notebook(CELLS).encode("utf-16"),
    "non-ASCII": notebook([c.replace("helper", "größe") + "  # 注释" for c in CELLS]),
    "semicolons": notebook(["import math; é = 1 / 0; SCALE = 2", *CELLS[2:]]),
    "a constant built in steps": notebook(
        [CELLS[0], "t = {}\nt['s'] = 1\nSCALE = t['s']\nSCALE += 1", *CELLS[2:]]
    ),
    "large outputs": then(
        {"cell_type": "code", "source": "", "outputs": [{"data": {"image/png": "A" * 2**22}}]}
    ),
    "raw and markdown cells": then(
        *({"cell_type": kind, "source": "SCALE = 9"} for kind in ("raw", "markdown"))
    ),
    "a form above %%capture": scale("#@title Scale\n%%capture\n%%time\nSCALE = 2  #@param"),
    "%time": scale("%time SCALE = (1 +\n1)"),
    "a cell under another magic": then("%%timeit\nSCALE = 9", "%%bash\nSCALE=9"),
    "a magic in a block": scale("if True:\n    !echo it's (\n    %pip x \\\n y\n    SCALE = 2"),
    "what only looks like a magic": scale(
        'files = !ls\nSCALE = (5\n% 3\n!= 0) + len("""\n%\n""") - 2'
    ),
    "over 500 magics": scale("%env A=1\n" * 600 + "SCALE = 2"),
    "an indented cell": scale("\n    SCALE = 2"),
    "pasted prompts": scale(">>> SCALE = 2"),
    "an import under try": notebook(
        [f"try:\n    import math\n    {NEVER}\nexcept ImportError:\n    !pip x", *CELLS[1:]]
    ),
    "an import under if": notebook(["if on_colab:\n    import math", *CELLS[1:]]),
    "an optional import": scale("try:\n    from absent import SCALE\nexcept:\n    SCALE = 2"),
    "a constant that a block may change": scale("SCALE = 2", "if False:\n    SCALE = 9"),
    "a constant chosen by the host": scale(
        "SCALE = 9 if 'google.colab' in str(get_ipython()) else 2"
    ),
    "a table filled by a loop": scale(
        f"i = y = {NEVER}", "t = []\nfor i in (1, 1):\n    y = i\n    t.append(y)\nSCALE = sum(t)"
    ),
    "a sum made by a loop": scale("SCALE = 0\nfor i in (1, 1):\n    SCALE += i"),
    "imports that only Colab has": notebook(
        [
            "from google.colab import drive\ndrive.mount('/content/drive')",
            "import math, absent\nimport math.absent\nfrom absent import *",
            *CELLS[1:],
        ]
    ),
    "a star import": notebook(["from math import *", *CELLS[1:3], CELLS[3].replace("math.", "")]),
    "a guarded set-up cell": notebook(
        [
            "%pip install -q x\nimport importlib.util\n"
            "if not importlib.util.find_spec('absent'):\n    raise SystemExit('install it')\n"
            "import math",
            *CELLS[1:],
        ]
    ),
    "no set-up cell": notebook(CELLS[1:]),
    "a module's name reused below": then("math = 4096", "for math in (): pass"),
    "a module's name reused above": scale("math = 4096", CELLS[1]),
    "a builtin's name reused": notebook(
        [*CELLS[:3], "int = [].count(1)", "def answer(x):\n    return int(helper(x))"]
    ),
    "a constant reused by a loop": then(f"for SCALE in (8, 9):\n    {NEVER}"),
    "a constant changed after the check": then("check(answer)", "SCALE = 9"),
    "a constant changed and checked again": notebook(
        [CELLS[0], "SCALE = 9", *CELLS[2:], "check(answer)", CELLS[1], "v = check(answer)"]
    ),
    "a helper mended below the check": notebook(
        [*CELLS[:2], "def helper(x):\n    return 0", CELLS[3], "check(answer)", CELLS[2]]
    ),
    "a helper's name reused by the next exercise": then(
        "check(answer)", "def helper(): pass\ndef other():\n    helper()", "check(other)"
    ),
    "a helper's name reused for its result": then("helper = helper(1)", "helper = 2 * 3"),
    "the exercise's name reused": then(
        "answer = check(answer)", "answer = answer(1)", "answer = 4", "del answer"
    ),
    "the exercise given by another name": notebook(
        [*CELLS[:3], "def answer(x): pass", CELLS[3].replace("answer", "v2"), "answer = v2"]
    ),
    "the exercise wrapped": notebook(
        [*CELLS[:3], "def answer(x): return 1", "g = answer\nanswer = lambda x: g(x) + 2"]
    ),
    "a broken cell that mentions names": then("print(answer(SCALE)\nhelper(", "SCALE == 3 )"),
    "a broken cell that assigns": then("import math\nSCALE = 9\nplot("),
    "a broken first try": notebook(["def answer(x)\n    return", "SCALE = (", *CELLS]),
    "a main guard that tests": then(f"if __name__ == '__main__':\n    SCALE = 9\n    {NEVER}"),
    "a main guard that defines": scale(
        f"if __name__ == '__main__':\n\tif True:\n\t\tSCALE = 2\n\t{NEVER}"
    ),
    "await elsewhere": scale("await job()\nSCALE = 2\nasync with x as y:\n    pass"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_notebook_reads_as_the_clean_one(tmp_path, form):
    assert answer_of(extract(tmp_path, SAVED[form])) == 3


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(CELLS),
        "".join(f"# %%\n{cell}\n\n" for cell in [*CELLS, "def broken(:", "%timeit answer(1)"]),
        "".join(f"# In[ ]:\n\n\n{cell}\n\n" for cell in CELLS[:3])
        + f"get_ipython().run_cell_magic('time', '', {CELLS[3]!r})",
        "\n\n".join(["def broken(:", *CELLS[:2], "x = [1,", *CELLS[2:], "print 'done'"]),
        "\n".join(["import math", "x = (", "import os", *CELLS[1:], "def broken(:"]),
        "\n\n".join([*CELLS, '"""$\\underbrace{x}$\n\ndef answer(x):\n\nSCALE = 9"""', "!ls"]),
        "\n".join(CELLS[2:])
        + "\nimport math\nif 1:\n    get_ipython().system('ls')\n    SCALE = 2",
        "# Commented out IPython magic to ensure Python compatibility.\n"
        + "if False:\n#     %cd x\nelse:\n    SCALE = 2\n\n"
        + "\n\n".join([CELLS[0], *CELLS[2:]]),
        ("# café\r\n" + "\r\n".join(CELLS)).encode("cp1252"),
    ],
)
def test_a_script_reads_as_the_notebook(tmp_path, text):
    assert answer_of(extract(tmp_path, text, "work.py")) == 3


def test_the_last_definition_counts_with_a_notice(tmp_path):
    program = extract(tmp_path, notebook(["def answer(x):\n    return 0", *CELLS]))
    assert answer_of(program) == 3
    assert program.notices == ["`answer` is defined 2 times; the last one counts (cell 5, line 1)."]


def test_a_syntax_error_fails_what_needs_that_cell(tmp_path):
    with pytest.raises(Failed, match="syntax error at cell 3, line 2"):
        extract(tmp_path, notebook([*CELLS[:2], "def helper(x):\n    return (", CELLS[3]]))


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("def helper(x):\n\xa0\xa0\xa0\xa0return x", "line 2.*a non-breaking space"),
        ("def\xa0helper(x):\n    return x", "line 1.*a non-breaking space"),
        ("def helper(x):\n    return \u201cx\u201d", "line 2.*a smart quote"),
        ("\u200bdef helper(x):\n    return x", "line 1.*zero width space"),
        ("def helper(x)\uff1a\n    return x", "line 1.*fullwidth colon"),
        ("def helper(x):\n    y = x\n\treturn y", "line 3.*both tabs and spaces"),
        ("def helper(x):\n\ty = x\n    return y", "line 3.*both tabs and spaces"),
        ("def helper(x):\n    y = x\nreturn y", "line 3.*outside function"),
        ("<<<<<<< local\ndef helper(x): pass\n=======\n>>>>>>> remote", "line 1.*merge conflict"),
        ("SCALE = await job()", "line 1 works only in a notebook"),
    ],
)
def test_a_needed_cell_that_cannot_run_is_named_with_its_cause(tmp_path, cell, words):
    with pytest.raises(Failed, match=f"cell 5, {words}"):
        extract(tmp_path, then(cell))


def test_a_syntax_error_in_a_plain_script_is_found_by_its_line(tmp_path):
    with pytest.raises(Failed, match=r"syntax error at work\.py, line 5"):
        extract(tmp_path, "\n\n".join(CELLS).replace("helper(x):", "helper(x)"), "work.py")


@pytest.mark.parametrize(
    ("form", "notice"),
    [
        ("no set-up cell", "No cell has `import math`, so it was supplied."),
        (
            "a constant changed after the check",
            "`SCALE` is taken from cell 2, line 1, and not from cell 6, line 1.",
        ),
    ],
)
def test_what_differs_from_running_every_cell_gets_a_notice(tmp_path, form, notice):
    assert extract(tmp_path, SAVED[form]).notices == [notice]


def test_a_module_that_a_cell_writes_can_be_imported(tmp_path):
    cells = [
        "%%writefile numbers_of_mine.py\nSCALE = (",
        "%%writefile numbers_of_mine.py\nSCALE = 1",
        "%%writefile -a numbers_of_mine.py\nSCALE += 1",
        "%%writefile /content/mine.py\nfrom numbers_of_mine import SCALE\n" + CELLS[2],
        "%%writefile unused.py\n(",
        "import math\nfrom mine import helper",
        CELLS[3],
    ]
    (program := tmp_path / "program.py").write_text(
        extract(tmp_path, notebook(cells)).text + "assert answer(1.75) == 3"
    )
    subprocess.run([sys.executable, "-S", program], check=True)
    with pytest.raises(Failed, match="syntax error at cell 1, line 2"):
        extract(tmp_path, notebook([cells[0], *cells[3:]]))


def test_in_a_running_notebook_the_latest_values_count(tmp_path, monkeypatch):
    config = Config({"HistoryManager": {"hist_file": ":memory:"}})
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell takes it
    shell = InteractiveShell(config=config, ipython_dir=str(tmp_path))
    monkeypatch.setattr(history, "get_ipython", lambda: shell)
    for cell in ["check = id", CELLS[0], "SCALE = 9", *CELLS[2:], "check(answer)", CELLS[1]]:
        shell.run_cell(cell, store_history=True)
    shell.restore_sys_module_state()
    assert answer_of(Submission(history.cells_of(None)).extract("answer")) == 3


def check(*args):
    return CliRunner().invoke(cli.main, ["check", *map(str, args)])


def test_an_error_in_one_cell_fails_only_its_exercise_and_the_file_is_left_alone(tmp_path):
    cells = [
        NEVER,
        "def tile_intensity(m, n):\n    return m * n / (m + n)",
        f"LANES = {NEVER}",
        "def fragment_owner(row, col):\n    return LANES",
        "def swizzle(row, col)\n    return col",
    ]
    (path := tmp_path / "work.ipynb").write_text(notebook(cells))
    only = [f"--only={name}" for name in ("tile_intensity", "fragment_owner", "swizzle")]
    check("lab3", path, *only, "--json", tmp_path / "out.json")
    passed, raised, broken = json.loads((tmp_path / "out.json").read_text())["exercises"]
    assert [e["status"] for e in (passed, raised, broken)] == ["passed", "failed", "failed"]
    assert "ZeroDivisionError" in str(raised) and "cell 3, line 1" in str(raised)
    assert "syntax error at cell 5, line 1" in str(broken)
    assert path.read_text() == notebook(cells)


def test_another_labs_notebook_is_named():
    result = check("lab3", catalogue.CHECKOUT / "labs" / "lab1_naive_gemm.ipynb")
    assert result.exit_code == 2
    assert "exercises of lab1, not of lab3" in result.output


def test_lines_map_back_to_the_students_cell(tmp_path):
    program = extract(tmp_path, notebook([*CELLS[:3], "%%time\n\n" + CELLS[3]]))
    line = program.text.count("\n")
    assert (
        program.locate(f"at /x/s.py:{line}", "/x/s.py")
        == "at cell 4, line 4: `return math.floor(helper(x))`"
    )


@pytest.mark.parametrize(("terms", "ending"), [(12, "+ argument`"), (40, "+ argument …`")])
def test_a_long_line_is_quoted_whole_or_cut_between_words(tmp_path, terms, ending):
    source = "def answer(argument):\n    return " + " + ".join(["argument"] * terms)
    quoted = extract(tmp_path, notebook([source])).locate("/x/s.py:2", "/x/s.py")
    assert quoted.endswith(ending) and len(quoted) < 200


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            json.dumps({"cells": [{"cell_type": "markdown", "source": CELLS[3]}]}),
            "cell 1, which is markdown",
        ),
        (notebook([{"cell_type": "raw", "source": CELLS[3]}]), "raw text"),
        (notebook(["%%timeit\n" + CELLS[3]]), "under a cell magic"),
        (notebook([CELLS[3].replace("answer", "mine")]), "if you renamed it"),
        (notebook([CELLS[3].replace("answer", "answer2")]), "renamed to `answer2`"),
        (notebook(["# def answer(x):\n#     pass"]), "commented out"),
    ],
)
def test_a_missing_function_gets_its_likely_cause(tmp_path, content, words):
    with pytest.raises(NotStarted, match=words):
        extract(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (notebook(CELLS)[:-20], "truncated JSON"),
        ("{\n<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> theirs\n}", "merge conflict"),
        ("<!DOCTYPE html><html>", "HTML"),
        ('{"cells":' + "[" * 100_000, "nested too deeply"),
        ('{"cells": 3}', "no notebook"),
        (b"PK\3\4\0\0", "binary file"),
        (b"%PDF-1.7\n\xe2\xe3\0", "a PDF"),
        ("{\\rtf1\\ansi", "rich text"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "git lfs pull"),
        (notebook(["x"] * 5001), "5,001 cells, and the limit is 5,000"),
        (notebook(["x\n" * 250_001]), "characters of code, and the limit is 500,000"),
        ("", "is empty"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_file_that_is_no_notebook_is_refused_by_cause(tmp_path, content, words):
    with pytest.raises(UsageError, match=words):
        extract(tmp_path, content)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.ipynb").open("wb") as file:
        file.truncate(51 * 2**20)
    with pytest.raises(UsageError, match="51 MB, and the limit is 50"):
        reading.read(tmp_path / "big.ipynb")


def read_or_refuse(tmp_path, content, name):
    try:
        program = extract(tmp_path, content, name)
    except (Failed, NotStarted, UsageError):
        return
    program.is_same_as(CELLS[3])
    program.locate("/x/s.py:1", "/x/s.py")
    compile(program.text, name, "exec")


SPLINTERS = [
    *"\"'\\()[]{}:;,=%!?#@\n\t\r\f\0\xa0\ufeff\u2028\ud800",
    *('"""', "    ", "\n\n", "\\\n", "%%time\n", "%%writefile a.py\n", "%time ", "\n# %%\n"),
    *("await ", "return ", "import a, b\n", "from a import *\n", "global x\n", "check(answer)\n"),
    "\nfrom __future__ import annotations\n",
    "\nget_ipython().run_cell_magic('time', '', ",
    "\n# Commented out IPython magic to ensure Python compatibility.\n",
]


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_any_file_gives_a_program_or_a_reason(tmp_path):
    rng = random.Random(0)
    forms = [form for form in SAVED.values() if len(form) < 2000 and form[:1] == "{"]
    samples = [stored for form in forms if (stored := json.loads(form).get("cells"))]

    def mutated(text):
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(SPLINTERS) + text[at + rng.choice([0, 0, 1, 9]) :]
        return text

    for _ in range(400):
        cells = ["".join(cell["source"]) for cell in rng.choice(samples)]
        cells = [mutated(cell) if rng.random() < 0.4 else cell for cell in cells]
        odd = rng.choice([None, 3, "x", [], [1], {}, {"source": 1}, {"source": [None]}])
        for name, text in [
            ("a.ipynb", json.dumps({"cells": [{"source": cell} for cell in cells]})),
            (
                "a.ipynb",
                json.dumps({rng.choice(["cells", "worksheets"]): rng.choice([odd, [odd]])}),
            ),
            ("a.ipynb", mutated(rng.choice(forms))),
            ("a.py", rng.choice(["\n", "\n\n", "\n# %%\n"]).join(cells)),
        ]:
            read_or_refuse(tmp_path, text.encode(errors="surrogatepass"), name)
        read_or_refuse(tmp_path, rng.randbytes(rng.randrange(40)), rng.choice(["a.py", "a.ipynb"]))
