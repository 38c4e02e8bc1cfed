"""Writing so that a kill, at any moment, leaves the old file or the new one."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from grader.errors import UsageError
from tirx_kernels.bench_suite import results


def write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write(path, json.dumps({"format": results.FORMAT} | content, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """What `write_json` wrote, or nothing if it has not."""
    try:
        return results.load(path)
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UsageError(str(error)) from None
