"""Programmatic dependent launch: a kernel is put on the SMs while the one before it still runs.

That hides about a microsecond at each seam, which counts in a chain of short kernels. Such a kernel
is launched with `launch_pdl`, and calls `await_previous` before it touches memory.
"""

from typing import no_type_check

import triton
import triton.language as tl
from torch import Tensor

from tirx_kernels import launch


def can_chain(x: Tensor) -> bool:
    return launch.target(x).capability >= 90


@triton.jit
@no_type_check
def await_previous(CHAINED: tl.constexpr):
    """Wait until the previous kernel has ended, and let the next one line up behind this."""
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
