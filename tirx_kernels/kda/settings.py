"""What every delta-rule call is made of: its tensors, and the options that are none."""

from typing import NamedTuple

from torch import Tensor

CHUNK = 32  # tokens: a scan can keep three chunks in flight, and one warp can solve a chunk


class Inputs(NamedTuple):
    """A call's tensors, or their gradients. `w` is gdn2's, whose b is `beta` here."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    w: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    initial_state: Tensor | None


class Settings(NamedTuple):
    scale: float
    lower_bound: float | None
    normalize_qk: bool
    beta_is_logit: bool
