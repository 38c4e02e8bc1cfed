"""Figures that were measured on a GPU, for lessons that run without one.

Running a lesson on a GPU with TIRX_RECORD=DIR writes them there; TIRX_RECORDED=DIR reads another
folder than the one that ships.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from grader import judge
from grader.errors import UsageError
from tirx_kernels.bench_suite import results

SHIPPED = Path(__file__).parent / "recorded"


def measured(
    name: str, experiment: Callable[[], Any], oldest_gpu: int = 75, newest_gpu: int | None = None
) -> Any:
    """What `experiment()` returns on this GPU or, without one that suits, what it once returned."""
    gpu = judge.find_gpu()
    if gpu and oldest_gpu <= gpu.capability <= (newest_gpu or gpu.capability):
        values = json.loads(json.dumps(experiment()))  # the same types as a recording has
        print(f"Measured now, on {gpu.name}.")
        if folder := os.environ.get("TIRX_RECORD"):
            stored = {"format": results.FORMAT, **results.provenance(), "values": values}
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, f"{name}.json").write_text(json.dumps(stored, indent=1) + "\n")
        return values
    reason = f"{gpu.name} cannot run this" if gpu else "No GPU here"
    path = Path(os.environ.get("TIRX_RECORDED") or SHIPPED, f"{name}.json")
    if not path.exists():
        raise UsageError(f"{reason}, and there is no recording named {name!r}")
    stored = results.load(path)
    print(f"{reason}: these figures were recorded on {stored['gpu']}.")
    return stored["values"]
