import json

import nbformat
import pytest

from grader import catalogue, course, workbook
from grader.errors import UsageError

LESSON = """\
# %% [markdown]
# # A lab
#
# ## Tiles
# {text}

# %%
device = setup()


# %%
def swizzle(row, chunk):
    # BEGIN ANSWER
    return chunk ^ row % 8
    # END ANSWER
"""
LAB2, LAB3 = catalogue.find_labs("lab2") + catalogue.find_labs("lab3")


@pytest.fixture
def init(tmp_path):
    """init(text, labs) is `tirx-lab init` from a release whose lessons say `text`."""

    def run(text="One.", labs=(LAB3,), **fields):
        for lab in labs:
            (tmp_path / f"{lab.stem}.py").write_text(LESSON.format(text=text))
        chosen = course.Course(list(labs), **fields)
        return "\n".join(workbook.init(tmp_path / "work", chosen, tmp_path))

    run.notebook = tmp_path / "work" / "labs" / f"{LAB3.stem}.ipynb"
    return run


def work_in(path):
    path.write_text(text := path.read_text().replace("raise NotImplementedError", "return 1"))
    return text


def test_a_workbook_has_the_labs_without_answers(init):
    assert init().endswith("added.")
    nbformat.validate(nbformat.read(init.notebook, 4))
    assert "row % 8" not in init.notebook.read_text()
    assert init().endswith("up to date.")


def test_an_upgrade_adds_labs_and_replaces_only_untouched_ones(init):
    init()
    said = init("Two.", (LAB2, LAB3))
    assert "tiled_gemm.ipynb: added." in said
    assert "updated; you had not touched it. Changed: Tiles." in said
    assert "Two." in init.notebook.read_text()


def test_work_is_kept_and_the_new_version_stands_beside_it(init):
    init()
    mine = work_in(init.notebook)
    assert init().endswith("yours, and the lab has not changed.")
    assert "Changed: Tiles." in init("Two.")
    (fresh,) = init.notebook.parent.glob("updates/*")
    assert "Two." in fresh.read_text()
    also_mine = work_in(fresh)
    init("Two.")
    init("Three.")
    assert (init.notebook.read_text(), fresh.read_text()) == (mine, also_mine)


@pytest.mark.parametrize("content", ["{not JSON", "", "{}"])
def test_a_file_that_was_there_first_is_kept(init, content):
    init.notebook.parent.mkdir(parents=True)
    init.notebook.write_text(content)
    assert "yours is kept" in init()
    assert init.notebook.read_text() == content


def test_a_damaged_record_costs_no_work(init, tmp_path):
    init()
    mine = work_in(init.notebook)
    (tmp_path / "work" / workbook.RECORD).write_text("<<<<<<< HEAD")
    assert "yours is kept" in init("Two.")
    assert init.notebook.read_text() == mine


def test_a_file_is_no_folder(init, tmp_path):
    (tmp_path / "work").write_text("")
    with pytest.raises(UsageError, match="is a file"):
        init()


@pytest.mark.parametrize(
    ("install", "line"),
    [
        (None, "Upload the tirx-lab folder, then run:  %pip install ./tirx-lab"),
        ("git+https://example.org/a.git", "Run:  %pip install git+https://example.org/a.git"),
        ('a "b" @ c', """Run:  %pip install 'a "b" @ c'"""),
    ],
)
def test_the_set_up_cell_says_in_one_line_how_to_install(init, monkeypatch, install, line):
    init(install=install)
    cells = json.loads(init.notebook.read_text())["cells"]
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(SystemExit) as stop:
        exec("".join(cells[1]["source"]), {})
    assert str(stop.value) == line
