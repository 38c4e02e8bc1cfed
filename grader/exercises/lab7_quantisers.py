"""Judge lab 7's quantisers: first the scales, then whether each code is a nearest one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grader.exercises import lab7_maths as maths

DIVISION = 1e-6  # a GPU's is approximate
CAST = 2.0**-9  # of a value: an sm_89 casts to e4m3 by way of fp16, which can move a near tie


def _first(wrong: Tensor) -> tuple[int, ...]:
    return tuple(wrong.nonzero()[0].tolist())


def _close(got: Tensor, wanted: Tensor) -> Tensor:
    return torch.isclose(got.double(), wanted.double(), rtol=DIVISION, atol=0)


def _misfit(results: Sequence[Tensor], wanted: Sequence[Tensor]) -> str | None:
    for name, got, due in zip(("codes", "scales"), results, wanted, strict=True):
        if (got.dtype, got.shape) != (due.dtype, due.shape):
            return (
                f"the {name} are {got.dtype} {list(got.shape)}, and should be "
                f"{due.dtype} {list(due.shape)}"
            )
    return None


def _wrong(name: str, wrong: Tensor, got: Tensor, due: Tensor) -> str:
    at = _first(wrong)
    return (
        f"{int(wrong.sum()):,} of {wrong.numel():,} {name} are wrong; {list(at)} is "
        f"{float(got[at]):.5g}, and should be {float(due[at]):.5g}."
    )


def _not_nearest(got: Tensor, nearest: Tensor, scaled: Tensor, slack: float) -> Tensor:
    return ~((got - scaled).abs() <= (nearest - scaled).abs() + slack * scaled.abs())


def _scale_slip(scales: Tensor, due: Tensor, x: Tensor) -> str:
    peaks = maths.block_peaks(x, maths.BLOCK)
    signed = x.double().unflatten(1, (-1, maths.BLOCK)).amax(2)
    guesses = {
        "Only blocks of nearly nothing are wrong: without the floor of 1e-4, a block of zeros "
        "has the scale 0, and its codes are 0/0.": peaks / maths.E4M3_MAX,
        "The floor of 1e-4 is applied to the scale. It belongs on the peak, before the division.": (
            peaks / maths.E4M3_MAX
        ).clamp(min=maths.LEAST_PEAK),
        "They follow the largest value, not the largest magnitude, so a negative outlier "
        "saturates: is `tl.abs` missing?": signed / maths.E4M3_MAX,
        "They are the reciprocals. Store the factor that restores x from its code.": 1 / due,
        "They are the blocks' peaks, which leaves all codes within ±1 and most of e4m3's range "
        "unused: divide by 448.": peaks,
        "They lie in the order [K / 128, M]: which index is multiplied?": (
            due.T.reshape(due.shape)
        ),
        "They were rounded to bf16: convert x to fp32 before dividing.": due.bfloat16(),
    }
    shares = {text: float(_close(scales, guess).float().mean()) for text, guess in guesses.items()}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > 0.8 else "A scale is its own block's largest magnitude, over 448."


def verify_fp8(codes: Tensor, scales: Tensor, x: Tensor) -> str | None:
    nearest, due = wanted = maths.quantise_blocks(x)
    if misfit := _misfit((codes, scales), wanted):
        return misfit
    codes, scales = codes.double(), scales.double()
    if (wrong := ~_close(scales, due)).any():
        return f"{_wrong('scales', wrong, scales, due)} {_scale_slip(scales, due, x)}"
    scaled = x / maths.spread(scales, 1, maths.BLOCK)
    if not (wrong := _not_nearest(codes, nearest.double(), scaled, CAST)).any():
        return None
    if codes.isnan().any():
        cause = "Some are NaN, as fresh memory is here: are they stored?"
    elif (codes - scaled).norm() < 0.1 * scaled.norm():
        cause = "They are near, and not the nearest: round once, from fp32 straight to e4m3."
    else:
        cause = "The scales are right. Is each element divided by its own block's?"
    return f"{_wrong('codes', wrong, codes, nearest.double())} {cause}"


def verify_mxfp4(codes: Tensor, scales: Tensor, w: Tensor) -> str | None:
    packed, due = wanted = maths.quantise_mxfp4(w)
    if misfit := _misfit((codes, scales), wanted):
        return misfit
    peaks = maths.block_peaks(w, maths.MX_BLOCK)
    wrong = torch.where(peaks > 0, scales != due, scales == 255)  # zeros suit any scale but NaN
    if wrong.any():
        reach = float((peaks / maths.powers(scales))[_first(wrong)])
        if reach > maths.E2M1[-1]:
            cause = "the largest code is 6, so the block's largest weights are clipped"
        else:
            cause = "half of this scale would do, with steps twice as fine"
        return (
            f"{_wrong('scales', wrong, scales, due)} Divided by it, the block's largest "
            f"magnitude is {reach:.3g}: {cause}."
        )
    scaled = w / maths.spread(maths.powers(due), 1, maths.MX_BLOCK)
    got, nearest = (maths.decode(maths.unpack(part)) for part in (codes, packed))
    if not (wrong := _not_nearest(got, nearest, scaled, 0)).any():
        return None
    swapped = torch.equal(codes, packed << 4 | packed >> 4)
    cause = "The even k belongs in the low half of its byte." if swapped else "Take the nearest."
    return f"{_wrong('codes', wrong, got, nearest)} The scales are right. {cause}"
