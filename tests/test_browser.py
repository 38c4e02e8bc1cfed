"""A student's first hour with lab 3, in JupyterLab in a real browser.

Without playwright or Chromium this skips, or fails if TIRX_REQUIRE_BROWSER=1.
"""

import importlib.util
import os
import shutil

import pytest

from grader import catalogue

ANSWER = {
    "a = ...": "a = tl.load(a_ptr + rows[:, None] * K + depth[None, :], "
    "(rows[:, None] < M) & (depth[None, :] < K), 0.0)",
    "b = ...": "b = tl.load(b_ptr + depth[:, None] * N + cols[None, :], "
    "(depth[:, None] < K) & (cols[None, :] < N), 0.0)",
    "acc = ...": "acc = tl.dot(a, b, acc)",
    "c_inside = ...": "c_inside = (rows[:, None] < M) & (cols[None, :] < N)",
}


@pytest.fixture
def executable():
    """The browser that $CHROMIUM names, or else the one on PATH."""
    lacking = pytest.fail if os.environ.get("TIRX_REQUIRE_BROWSER") == "1" else pytest.skip
    for package in ("playwright", "jupyterlab"):
        if not importlib.util.find_spec(package):
            lacking(f"needs {package}: pip install {package}")
    chosen = os.environ.get("CHROMIUM")
    names = [chosen] if chosen else ["chromium", "chromium-browser", "google-chrome"]
    found = next(filter(None, map(shutil.which, names)), None)
    return found or lacking(f"needs Chromium: no {' or '.join(names)} on PATH; or set CHROMIUM")


def test_a_student_runs_lab_3_reads_a_hint_passes_and_sees_a_mistake(executable, tmp_path):
    from playwright.sync_api import expect

    from tests import browser

    notebook = catalogue.CHECKOUT / "labs/lab3_tensor_cores.ipynb"
    with (
        browser.jupyterlab(tmp_path) as server,
        browser.chromium(executable) as chromium,
        browser.opened(chromium, server, notebook) as page,
    ):
        browser.run_all(page)
        answer = browser.code_cell(page, "def matmul_kernel(")
        expect(browser.output_below(answer)).to_contain_text("○ matmul_triton: not started")
        expect(page.locator(".jp-MarkdownOutput mjx-container").first).to_be_visible()
        assert browser.blemishes(page) == []

        statement = page.locator(".jp-MarkdownOutput", has_text="Exercise 4 (fill in)")
        first, second = (statement.locator("details", has_text=f"Hint {n}") for n in (1, 2))
        expect(first.locator("p")).to_contain_text("row * width + col")
        expect(first.locator("p")).to_be_hidden()
        first.locator("summary").click()
        expect(first.locator("p")).to_be_visible()
        expect(second.locator("p")).to_be_hidden()

        for blank, line in ANSWER.items():
            browser.retype(answer, blank, line)
        output = browser.run_with_next(answer)
        verdict = output.inner_text()
        assert "✓ matmul_triton  (correct: passed · uses the technique: passed" in verdict
        assert output.locator("img").count() == 0

        browser.retype(answer, "acc = tl.dot(a, b, acc)", "acc = tl.dot(a, b)")
        output = browser.run_with_next(answer)
        verdict = output.inner_text()
        assert "✗ matmul_triton  (correct: failed" in verdict
        assert "The result equals the sum over the last" in " ".join(verdict.split())
        error_map = output.locator("img")
        expect(error_map).to_be_visible()
        assert error_map.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
        box = error_map.bounding_box()
        assert box["width"] > 100 and box["height"] > 100
