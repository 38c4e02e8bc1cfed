"""Which tile of the output a Triton program takes."""

from typing import no_type_check

import triton
import triton.language as tl


@triton.jit
@no_type_check
def locate(tile, tile_rows, tile_cols, BAND: tl.constexpr):
    """(tile row, tile column), down a band of rows and then right: neighbours share B in L2."""
    top = tile // (BAND * tile_cols) * BAND
    height = tl.minimum(BAND, tile_rows - top)
    place = tile - top * tile_cols
    return top + place % height, place // height
