"""The values that a block-scaled matrix instruction sees in its codes and scales."""

import ml_dtypes
import numpy as np

from tirx_kernels.sim.numerics import Array


def decode(codes: Array, scales: Array | None, format: str) -> Array:
    """Codes [..., K], or [..., K/2] of "E2M1" pairs, times scales [..., blocks], in fp32."""
    if format == "E2M1":
        nibbles = np.stack((codes & 15, codes >> 4), axis=-1).reshape(*codes.shape[:-1], -1)
        codes = nibbles.view(ml_dtypes.float4_e2m1fn)
    values = codes.astype(np.float32)
    if scales is None:
        return values
    if scales.dtype.kind in "iu":
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    block = values.shape[-1] // scales.shape[-1]
    scaled: Array = values * scales.astype(np.float32).repeat(block, axis=-1)
    return scaled
