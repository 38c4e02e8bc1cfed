"""Linear attention: a state of fixed size in place of a cache that grows."""

from tirx_kernels.kda.decode import delta_decode
from tirx_kernels.kda.operator import delta_bwd, gdn, gdn2, kda
from tirx_kernels.kda.selective import selective_state_update

__all__ = ["delta_bwd", "delta_decode", "gdn", "gdn2", "kda", "selective_state_update"]
