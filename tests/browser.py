"""A JupyterLab of the tests' own on localhost, and what a student does in it."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright
from playwright.sync_api import TimeoutError as BrowserTimeout

from grader import catalogue

PATIENCE = 300  # seconds for any one step; only a failing test waits that long
WINDOW = (1366, 768)  # a small laptop's

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise the cells that are out of sight are not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
}
_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port=0",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",  # the default one asks PyPI for a list
]
_NUMBERED = re.compile(r"\[\d+\]")  # the prompt of a cell that has run
_NEXT = "xpath=following-sibling::*[1]"
_BLEMISHES = r"""() => {
    const found = [];
    const all = selector => document.querySelectorAll(`.jp-Notebook :is(${selector})`);
    const note = (fault, text) => found.push(`${fault}: ${text.trim().slice(0, 120)}`);
    for (const maths of all("mjx-merror, mjx-mtext[style*='red']"))
        note("broken maths", maths.closest("mjx-container").parentElement.textContent);
    for (const text of all(".jp-MarkdownOutput")) {
        const prose = text.cloneNode(true);
        prose.querySelectorAll("code, mjx-container").forEach(part => part.remove());
        for (const [markup] of prose.textContent.matchAll(/.{0,40}([$\\`]|\*\*).{0,40}/g))
            note("markup shown as text", markup);
    }
    for (const box of all(".jp-MarkdownOutput, .jp-MarkdownOutput pre, .jp-OutputArea-output"))
        if (box.scrollWidth > box.clientWidth + 1) note("wider than the page", box.textContent);
    for (const output of all("[data-mime-type='application/vnd.jupyter.stderr']"))
        note("a warning", output.textContent);
    return found;
}"""


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    folder: Path


@contextmanager
def chromium(executable: str) -> Iterator[Browser]:
    expect.set_options(timeout=PATIENCE * 1000)
    # No name resolves, so nothing but the server's own address can be reached by one.
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic", offline]
        ) as browser,
    ):
        yield browser


@contextmanager
def jupyterlab(home: Path) -> Iterator[Server]:
    """Serve `home / "work"`. The user's own settings, kernels and history are left alone."""
    (folder := home / "work").mkdir()
    for plugin, values in _SETTINGS.items():
        path = home / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex(16)
    search = filter(None, [str(catalogue.CHECKOUT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "JUPYTER_TOKEN": token,
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
        "IPYTHONDIR": str(home / "ipython"),
        "PYTHONPATH": os.pathsep.join(search),
    }
    with (home / "server.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *_OPTIONS],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield Server(_address(process, home), token, folder)
    finally:
        _stop(process)


def _address(process: subprocess.Popen[bytes], home: Path) -> str:
    """Wait for the file in which a server that is listening says where."""
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(FileNotFoundError, json.JSONDecodeError):
            announced = json.loads((home / f"runtime/jpserver-{process.pid}.json").read_text())
            return f"http://127.0.0.1:{announced['port']}"
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'server.log').read_text()}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the server and its descendants. A kernel has a session of its own, so go by parentage."""
    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    process.kill()
    process.wait()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()


@contextmanager
def opened(browser: Browser, server: Server, notebook: Path) -> Iterator[Page]:
    """A tab with a copy of `notebook` in it, once every cell is drawn."""
    shutil.copy(notebook, server.folder)
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    with browser.new_context(viewport={"width": WINDOW[0], "height": WINDOW[1]}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.goto(f"{server.url}/lab/tree/{notebook.name}?reset&token={server.token}")
        texts = sum(cell["cell_type"] == "markdown" for cell in cells)
        expect(page.locator(".jp-MarkdownOutput:not(:empty)")).to_have_count(texts)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        yield page


def code_cell(page: Page, text: str) -> Locator:
    """The one code cell whose source has `text` in it."""
    return page.locator(".jp-CodeCell", has=page.locator(".cm-content", has_text=text))


def output_below(cell: Locator) -> Locator:
    return cell.locator(_NEXT).locator(".jp-OutputArea")


def _start_run_all(page: Page) -> None:
    """A kernel that is only just up can miss the command, so repeat it until the kernel works."""
    status = page.locator("#jp-main-statusbar")
    first = page.locator(".jp-CodeCell .jp-InputPrompt").first.filter(has_text=_NUMBERED)
    expect(status).to_contain_text("| Idle")
    for _ in range(3):
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        with suppress(BrowserTimeout):
            return first.or_(status.filter(has_text="| Busy")).first.wait_for(timeout=20_000)
    raise AssertionError(f"Run All did not start: {status.inner_text()}")


def run_all(page: Page) -> None:
    _start_run_all(page)
    prompts = page.locator(".jp-CodeCell .jp-InputPrompt")
    tracebacks = page.locator(".jp-OutputArea-output", has_text="Traceback (most recent call last)")
    finished = prompts.last.filter(has_text=_NUMBERED)
    expect(finished.or_(tracebacks).first).to_be_attached()
    assert tracebacks.all_inner_texts() == []


def retype(cell: Locator, old: str, new: str) -> None:
    """Replace the line of `cell` that has `old` in it, keeping its indentation."""
    cell.scroll_into_view_if_needed()
    cell.locator(".cm-line", has_text=old).click()
    keyboard = cell.page.keyboard
    keyboard.press("End")
    keyboard.press("Shift+Home")
    keyboard.type(new)
    expect(cell.locator(".cm-line", has_text=new)).to_have_text(new)


def run_with_next(cell: Locator) -> Locator:
    """Press Shift+Enter in an answer and in the check below it. Return the check's new output."""
    below = cell.locator(_NEXT)
    before = below.locator(".jp-InputPrompt").inner_text()
    cell.page.keyboard.press("Shift+Enter")
    expect(below).to_contain_class("jp-mod-active")
    cell.page.keyboard.press("Shift+Enter")
    expect(below.locator(".jp-InputPrompt")).to_have_text(
        re.compile(rf"^(?!{re.escape(before)})\[\d+\]")
    )
    return output_below(cell)


def blemishes(page: Page) -> list[str]:
    """What is drawn wrongly: maths, markup, anything too wide, and warnings."""
    return page.evaluate(_BLEMISHES)
