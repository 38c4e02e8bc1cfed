"""Is a result as close to the float64 truth as a right computation would be?

The yardstick is the reference run in fp32 and rounded to the result's type. A result may err by a
small multiple of what the yardstick does: over the whole, in every tile, and in every element.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 32
WHOLE_FACTOR, TILE_FACTOR, ELEMENT_FACTOR = 2.5, 4.0, 6.0
NOISE_TAIL = 16  # a running sum that strays far rounds coarsely, so its errors have a long tail
ROUNDING_RMS = 0.3  # at least, in units of the largest relative error of one rounding
FP32_ROUNDING = 2.0**-24


@dataclass(frozen=True)
class Comparison:
    wrong: Tensor  # a mask of the result's shape
    excess: float  # the worst error as a multiple of what is allowed, so 1 or less passes
    relative_error: float

    @property
    def passed(self) -> bool:
        return self.excess <= 1


class Expectation:
    """The truth, and how far from it each part of a result of type `dtype` may lie.

    With `uneven_rows`, an element is judged by its row where that errs more than its tile. A row
    of attention that leans on few keys does, so far that the yardstick would fail its own test.
    `uneven_columns` does the same for columns, as in the gradient of an expert with few tokens.
    With `long_tails`, errors are sums of a few products and not normal, so single elements may
    stray as far as noise does. Tiles and the whole are held to the same bounds as ever.
    """

    def __init__(
        self, truth: Tensor, yardstick: Tensor, dtype: torch.dtype, noise: float | Tensor = 0,
        uneven_rows: bool = False, uneven_columns: bool = False, long_tails: bool = False,
    ):  # fmt: skip
        self.truth, self.dtype = truth, dtype
        self.yardstick = yardstick.to(dtype)
        if not dtype.is_floating_point or not truth.numel():
            return
        self.finite = self.yardstick.double().isfinite()  # elsewhere it must match: -inf, say
        exact = torch.where(self.finite, truth, 0)
        slip = torch.where(self.finite, self.yardstick.double() - truth, 0)
        rounding = torch.finfo(dtype).eps / 2

        def typical(rms: Callable[[Tensor], Tensor]) -> Tensor:
            # A few elements may round luckily, and another order of summing may be worse.
            floor = rms(noise) if isinstance(noise, Tensor) else noise
            return torch.maximum(rms(slip), ROUNDING_RMS * rounding * rms(exact)).clamp(min=floor)

        self.whole, self.tiles = typical(_rms), typical(_tile_rms)
        nearby = torch.maximum(self.tiles, typical(_row_rms)) if uneven_rows else self.tiles
        if uneven_columns:
            nearby = torch.maximum(nearby, typical(lambda x: _row_rms(x.mT).mT))
        factor = NOISE_TAIL if long_tails else ELEMENT_FACTOR
        spread = (factor * nearby).clamp(min=NOISE_TAIL * noise)
        self.elements = 2 * rounding * exact.abs() + spread

    @classmethod
    def of(
        cls,
        reference: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        dtype: torch.dtype,
        noise: float = 0,
    ) -> "Expectation":
        def at(precision: torch.dtype) -> Tensor:
            return reference(*(x.to(precision) if x.is_floating_point() else x for x in inputs))

        return cls(at(torch.float64), at(torch.float32), dtype, noise)

    def compare(self, result: Tensor) -> Comparison:
        if not self.dtype.is_floating_point or not result.numel():
            wrong = result != self.truth
            return Comparison(wrong, math.inf if wrong.any() else 0.0, 0.0)
        got, special = result.double(), self.yardstick.double()
        matches = (got == special) | (got.isnan() & special.isnan())
        error = torch.where(self.finite, got - self.truth, torch.where(matches, 0, math.inf))
        error = error.abs().nan_to_num(nan=math.inf, posinf=math.inf)
        whole_factor = WHOLE_FACTOR if error.numel() >= TILE * TILE else TILE_FACTOR
        shares = [  # 0/0 is an exact zero where zero was due
            (error / self.elements).nan_to_num(nan=0, posinf=math.inf),
            (_tile_rms(error) / (TILE_FACTOR * self.tiles)).nan_to_num(nan=0, posinf=math.inf),
            (_rms(error) / (whole_factor * self.whole)).nan_to_num(nan=0, posinf=math.inf),
        ]
        wrong = next((share > 1 for share in shares if (share > 1).any()), shares[0] > 1)
        return Comparison(
            wrong.expand(result.shape),
            excess=max(float(share.max()) for share in shares),
            relative_error=float(_rms(error) / _rms(torch.where(self.finite, self.truth, 0))),
        )


def dot_noise(a: Tensor, b: Tensor, depth: int) -> float:
    """The error of adding `depth` products in fp32 one by one, the worst order that is right."""
    if not (a.numel() and b.numel()):
        return 0.0
    return 0.5 * FP32_ROUNDING * depth * float(_rms(a.double()) * _rms(b.double()))


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


def _row_rms(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True).sqrt()


def _tile_rms(x: Tensor) -> Tensor:
    """For each element, the root mean square of its tile. Tiles are even, so none is a sliver."""
    matrix = x.reshape(-1, x.shape[-1] if x.dim() else 1)
    means, owners = matrix.square(), []
    for axis, size in enumerate(matrix.shape):
        count = -(-size // TILE)
        owner = torch.arange(size, device=x.device) * count // size
        shape = list(means.shape)
        shape[axis] = count
        sizes = owner.bincount().unsqueeze(1 - axis)
        means = means.new_zeros(shape).index_add_(axis, owner, means) / sizes
        owners.append(owner)
    return means.sqrt()[owners[0]][:, owners[1]].reshape(x.shape)
