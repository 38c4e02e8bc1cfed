"""The pieces from which a warp-specialised TileLang kernel is put together.

Make them inside `T.Kernel`. Each method emits its instructions where the call stands.
"""

from tirx_kernels.tirx_lite.epilogue import Epilogue
from tirx_kernels.tirx_lite.flags import Flags
from tirx_kernels.tirx_lite.outbox import Outbox
from tirx_kernels.tirx_lite.ring import Ring
from tirx_kernels.tirx_lite.roles import HAND_SYNCHRONISED, WARP, WARPGROUP, PairedRoles, Roles
from tirx_kernels.tirx_lite.scheduler import TileScheduler, place_in_bands
from tirx_kernels.tirx_lite.threads import PER_THREAD, per_thread
from tirx_kernels.tirx_lite.turns import Turns

__all__ = [
    "HAND_SYNCHRONISED",
    "PER_THREAD",
    "WARP",
    "WARPGROUP",
    "Epilogue",
    "Flags",
    "Outbox",
    "PairedRoles",
    "Ring",
    "Roles",
    "TileScheduler",
    "Turns",
    "per_thread",
    "place_in_bands",
]
