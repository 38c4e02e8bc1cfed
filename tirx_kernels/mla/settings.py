"""What tells the calls of the forward kernel apart, beside their tensors."""

from typing import NamedTuple


class Settings(NamedTuple):
    scale: float
    out_scale: float = 1.0
    dense: bool = False  # the indices name whole pages, not rows
    causal: bool = False  # each new token sees one key fewer than the next
    counted: int = 0  # slots of the first cache that the second one's lengths include
