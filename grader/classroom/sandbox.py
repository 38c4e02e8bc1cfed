"""Run student code under bubblewrap: no network, and no files but the software and its own."""

import functools
import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tirx_kernels
from grader import catalogue

SYSTEM = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/sys",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
TOOLS = ("gcc", "g++", "nvcc")
# Others may hold the instructor's tokens and passwords.
PASSED_ON = re.compile(
    r"(LD_LIBRARY_|LIBRARY_|C|PYTHON)?PATH|LANG|LC_\w+|CC|CXX|PYTHONHOME|CONDA_PREFIX"
    r"|(CUDA|NVIDIA|NVCC|TRITON)_\w+"
)


def environment(scratch: Path) -> dict[str, str]:
    """Compilers' caches are the student's own too: a shared one could be poisoned."""
    kept = {name: value for name, value in os.environ.items() if PASSED_ON.fullmatch(name)}
    own = dict.fromkeys(("HOME", "TMPDIR", "TRITON_HOME"), str(scratch))
    own |= {"TRITON_CACHE_DIR": str(scratch / "triton"), "CUDA_CACHE_PATH": str(scratch / "cuda")}
    return kept | own | {"PYTHONUSERBASE": site.getuserbase(), "USER": "student"}


def _software() -> list[Path]:
    packages = [catalogue.PACKAGE, Path(tirx_kernels.__file__).parent]
    found = [sys.prefix, sys.base_prefix, *sys.path[1:], os.environ.get("CUDA_HOME", "")]
    found += os.environ.get("LD_LIBRARY_PATH", "").split(":")
    tools = [Path(path).resolve() for path in map(shutil.which, TOOLS) if path]
    found += [str(tool.parents[1]) for tool in tools if len(tool.parents) > 2]
    paths = {form for path in found if path for form in (Path(path), Path(path).resolve())}
    too_wide = {*Path.home().parents, Path.home(), Path.cwd(), Path("/tmp"), catalogue.CHECKOUT}
    wanted = {*map(Path, SYSTEM), *packages} | (paths - too_wide)
    wanted = {path for path in wanted if path.is_absolute() and path.exists()}
    return sorted(path for path in wanted if not wanted.intersection(path.parents))


@functools.cache
def _tmpfs() -> list[str]:
    usage = subprocess.run(["bwrap", "--help"], capture_output=True, text=True, check=False).stdout
    return ["--size", str(2**28), "--tmpfs"] if "--size" in usage else ["--tmpfs"]


def command(scratch: Path, own_files: Path | None, secrets: Sequence[Path], gpu: bool) -> list[str]:
    """`secrets` are covered up should they lie within the software's folders."""
    words = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += ["--proc", "/proc", "--dev", "/dev", *_tmpfs(), "/dev/shm", *_tmpfs(), "/tmp"]
    for device in (*Path("/dev").glob("nvidia*"), Path("/dev/dxg")) if gpu else ():
        words += ["--dev-bind-try", str(device), str(device)]
    covers = []
    for path in _software():
        words += ["--ro-bind", str(path), str(path)]
        for secret in sorted(secret.resolve() for secret in secrets if secret.exists()):
            if path.resolve() in secret.parents:
                place = path / secret.relative_to(path.resolve())
                words += ["--tmpfs"] if secret.is_dir() else ["--ro-bind", "/dev/null"]
                words.append(str(place))
                covers += [str(place)] if secret.is_dir() else []
    words += ["--bind", str(scratch), str(scratch), "--chdir", str(scratch)]
    words += ["--ro-bind", str(own_files), str(own_files)] if own_files else []
    outermost = [c for c in covers if not any(Path(o) in Path(c).parents for o in covers)]
    return [
        *words,
        *(word for c in (*outermost, "/dev", "/") for word in ("--remount-ro", c)),
        "--",
    ]
