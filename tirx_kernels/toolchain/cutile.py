"""Compile a cuTile kernel. Optional: `make cutile` installs what it needs.

cuTile's compiler, tileiras, needs CUDA 13.2 or later while torch pins 13.0, so it is kept in a
folder of its own inside the environment.
"""

import importlib
import io
import os
import shutil
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tirx_kernels.toolchain import assembly
from tirx_kernels.toolchain.architectures import architecture


def _search_path() -> str:
    own = Path(sys.prefix, "cutile", "nvidia", "cu13", "bin")
    return f"{own}{os.pathsep}{os.environ.get('PATH', '')}"


def missing() -> str | None:
    """Why cuTile kernels cannot be compiled here, or None if they can."""
    installed = {dist.metadata["Name"].replace("_", "-") for dist in metadata.distributions()}
    if "cuda-tile" not in installed:
        return "cuda-tile is not installed; in a clone, `make cutile` adds it (550 MB)"
    if "nvidia-cuda-tileiras" not in installed and not shutil.which(
        "tileiras", path=_search_path()
    ):
        return "cuda-tile is installed without its compiler, tileiras; `make cutile` adds it"
    return None


def sass(kernel: Any, parameters: Sequence[Any], arch: str) -> str:
    """The machine code of `kernel`, given cuTile's constraint for each of its parameters."""
    compilation = importlib.import_module("cuda.tile.compilation")
    convention = compilation.CallingConvention.cutile_python_v1()
    signature, cubin = compilation.KernelSignature(parameters, convention), io.BytesIO()
    code = f"sm_{architecture(arch).capability}"
    with patch.dict(os.environ, PATH=_search_path()):
        compilation.export_kernel(kernel, [signature], cubin, gpu_code=code, output_format="cubin")
    return assembly.disassemble(cubin.getvalue())
