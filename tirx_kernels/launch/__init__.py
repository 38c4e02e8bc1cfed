"""Between an operator's public function and its kernels: registration, device and variant."""

from tirx_kernels.launch.arguments import check_matching, check_tensor, check_writable
from tirx_kernels.launch.registration import register, running_on
from tirx_kernels.launch.replay import Launcher, ceil_div, even_blocks, prepared, triton_launcher
from tirx_kernels.launch.targets import posing_as, supported_target, target

__all__ = [
    "Launcher",
    "ceil_div",
    "check_matching",
    "check_tensor",
    "check_writable",
    "even_blocks",
    "posing_as",
    "prepared",
    "register",
    "running_on",
    "supported_target",
    "target",
    "triton_launcher",
]
