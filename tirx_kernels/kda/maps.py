"""The optional maps from a layer's raw outputs to q, k, g and β, applied as tiles are loaded."""

import math
from typing import no_type_check

import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-6)
LOG1P_TERMS = tl.constexpr(7)  # the next is below fp32's rounding
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
@no_type_check
def exp(x):
    """Two instructions: `tl.exp` spends three more on results below 2^-126."""
    return tl.exp2(x * LOG2_E)


@triton.jit
@no_type_check
def sigmoid(x):
    """For gates in each channel. It has half of `tl.sigmoid`'s instructions, and no division."""
    root = tl.rsqrt(1 + exp(-x))
    return root * root


@triton.jit
@no_type_check
def inverse_norm(x):
    """Of each row of a tile."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + EPSILON)


@triton.jit
@no_type_check
def softplus(x):
    """By ln(1 + e) = 2 atanh(e / (2 + e)): cheaper than `tl.log`, and a small e is not lost."""
    e = tl.exp(-tl.abs(x))
    z = e / (2 + e)
    series = tl.zeros_like(z)
    for n in tl.static_range(LOG1P_TERMS):
        series = series * (z * z) + 2 / (2 * (LOG1P_TERMS - n) - 1)
    return tl.maximum(x, 0.0) + z * series


@triton.jit
@no_type_check
def strength(raw, LOGITS: tl.constexpr):
    """β, b or w."""
    return tl.sigmoid(raw) if LOGITS else raw


@triton.jit
@no_type_check
def strength_slope(value, LOGITS: tl.constexpr):
    return value * (1 - value) if LOGITS else 1.0


@triton.jit
@no_type_check
def _rate_and_step(raw, A_log, dt_bias, head, channels):
    if dt_bias is not None:
        raw += tl.load(dt_bias + channels).to(tl.float32)
    return tl.exp(tl.load(A_log + head).to(tl.float32)), raw


@triton.jit
@no_type_check
def log_decay(raw, A_log, dt_bias, head, channels, lower_bound):
    """g. `head` indexes A_log, and `channels` dt_bias."""
    g = raw
    if A_log is not None:
        rate, step = _rate_and_step(raw, A_log, dt_bias, head, channels)
        g = -rate * softplus(step) if lower_bound is None else lower_bound * sigmoid(rate * step)
    return g


@triton.jit
@no_type_check
def through_log_decay(dg, raw, A_log, dt_bias, head, channels, lower_bound, share):
    """The gradient of the raw g [channels, tokens].

    Its sums for A_log go to the column of addresses `share`, and those for dt_bias right after.
    """
    rate, step = _rate_and_step(raw, A_log, dt_bias, head, channels)
    if lower_bound is None:
        by_raw, by_A_log = -rate * tl.sigmoid(step), -rate * softplus(step)
    else:
        by_raw = lower_bound * rate * tl.sigmoid(rate * step) * tl.sigmoid(-rate * step)
        by_A_log = by_raw * step
    tl.store(share, tl.sum(dg * by_A_log, 1, keep_dims=True))
    tl.store(share + dg.shape[0], tl.sum(dg * by_raw, 1, keep_dims=True))
    return dg * by_raw
