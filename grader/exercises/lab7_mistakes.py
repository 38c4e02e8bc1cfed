"""Name the mistake behind a wrong product in lab 7, by making each usual one and comparing."""

from collections.abc import Mapping

import torch
from torch import Tensor

from grader import diagnosis
from grader.exercises import lab7_maths as maths

MATCH = 2.0**-7  # a few roundings to bf16, as a relative error
CORNER = 256  # rows and columns: enough to tell the mistakes apart
FAINT_SCALE = 110  # smaller bytes are tried only after ordinary ones have passed


def _miss(result: Tensor, guess: Tensor) -> float:
    return float(((result.double() - guess).norm() / guess.norm()).nan_to_num(torch.inf))


def _closest(result: Tensor, truth: Tensor, guesses: Mapping[str, Tensor]) -> str | None:
    text = min(guesses, key=lambda text: _miss(result, guesses[text]))
    return text if _miss(result, guesses[text]) < min(MATCH, _miss(result, truth) / 2) else None


def matmul_fp8(result: Tensor, *inputs: Tensor) -> str | None:
    a, b, sa, sb = (x.double() for x in inputs)

    def scaled(of_a: Tensor, of_b: Tensor) -> Tensor:
        return maths.matmul_fp8(a[:CORNER], b[:CORNER], of_a.expand_as(sa)[:CORNER], of_b)

    guesses = {
        "This is the product of the bare codes: no scale is applied.": scaled(sa**0, sb**0),
        "The scales of A are not applied.": scaled(sa**0, sb),
        "The scales of B are not applied.": scaled(sa, sb**0),
        "The product is divided by the scales. A value is its code times its scale.": scaled(
            1 / sa, 1 / sb
        ),
        "Every tile takes the first row of `b_scales`: row n of B has the row n // 128.": scaled(
            sa, sb[:1].expand_as(sb)
        ),
        "The running sum is multiplied by each step's scales, so earlier steps are scaled again "
        "and again. Start each step's product from zero, scale it, and then add it.": scaled(
            *(s.flip(1).cumprod(1).flip(1) for s in (sa, sb))
        ),
    }
    for which, column in (("first", 0), ("last", -1)):
        guesses[
            f"All of K has the scales of its {which} block. They change with k, so they cannot "
            "come out of the sum: scale each step's product before adding it."
        ] = scaled(sa[:, column, None], sb[:, column, None].expand_as(sb))
    return _closest(result[:CORNER, :CORNER], scaled(sa, sb), guesses)


def gemv_mxfp4(result: Tensor, codes: Tensor, scales: Tensor, x: Tensor) -> str | None:
    if not result.isfinite().all() and x.abs().max() > torch.finfo(torch.float16).max:
        return (
            "Something overflowed. Here x is too large for fp16, and x times 2^126 is too large "
            "for fp32: share that factor between x and the result."
        )
    if scales.max() < FAINT_SCALE:
        return (
            "With scales this small, something underflowed. A code read as an fp32 is 2^126 times "
            "too small: make up a part of that before the scale is applied."
        )
    codes, scales, x = codes[:CORNER], scales[:CORNER], x.double()
    nibbles = maths.unpack(codes)
    values, factors = maths.decode(nibbles), maths.spread(maths.powers(scales), 1, maths.MX_BLOCK)
    right = values * factors
    weights = {
        "The halves of each byte are swapped: the low four bits belong to the even k.": (
            maths.dequantise_mxfp4(codes << 4 | codes >> 4, scales)
        ),
        "No weight is negative: bit 3 of a code is its sign.": right.abs(),
        "The scales are not applied.": values,
        "A scale is used as a number. It is an exponent, and stands for 2^(byte − 127).": (
            values * maths.spread(scales, 1, maths.MX_BLOCK)
        ),
        "The codes are read as integers. They are floats: 0, 0.5, 1, 1.5, 2, 3, 4 and 6.": (
            maths.decode(nibbles, tuple(map(float, range(8)))) * factors
        ),
        "Codes 0 and 1 are decoded as 0.5 and 0.75. With an exponent field of 0 there is no "
        "leading 1: they are the subnormals 0 and 0.5.": (
            maths.decode(nibbles, (0.5, 0.75, *maths.E2M1[2:])) * factors
        ),
    }
    for name, bias in (("fp16", 15), ("fp32", 127)):
        weights[
            f"The result is 2^{bias - 1} times too small: {name}'s exponent has the bias {bias}, "
            "and e2m1's has 1."
        ] = right.double() * 2.0 ** (1 - bias)
    guesses = {text: w.double() @ x for text, w in weights.items()}
    return _closest(result[:CORNER], right.double() @ x, guesses)


def matmul_split(result: Tensor, a: Tensor, b: Tensor) -> str | None:
    result, a, b = result[:CORNER, :CORNER], a[:CORNER].double(), b[:, :CORNER].double()
    truth, of_a, of_b = a @ b, maths.split(a), maths.split(b)
    if _miss(result, truth) > MATCH:
        return diagnosis.partial_sum(result, a, b)
    # The error is a sum of the terms that were left out, and the terms are nearly orthogonal.
    error = truth - result
    terms = {(i, j): of_a[i] @ of_b[j] for i in range(3) for j in range(3 - i)}
    shares = {pair: (error * term).sum() / term.square().sum() for pair, term in terms.items()}
    for diagonal in (1, 2):  # a large missing term hides the small ones
        pairs = [(i, diagonal - i) for i in range(diagonal + 1)]
        missing = [f"A{i} B{j}" for i, j in pairs if 0.8 < shares[i, j] < 1.2]
        if diagonal == 1 and len(missing) == len(pairs):
            return (
                "This is the product of the first parts alone, with bf16's error. Is each further "
                "part taken from what the earlier ones left over, in fp32?"
            )
        if missing:
            return f"The result lacks {' and '.join(missing)}: every term with i + j ≤ 2 counts."
    if shares[0, 0] > _miss(result, truth) / 2:
        return (
            "The results lean toward zero, because a tensor core cuts off where an fp32 addition "
            "would round. Sum each step's products from zero, and add that to the total with `+`."
        )
    return None
