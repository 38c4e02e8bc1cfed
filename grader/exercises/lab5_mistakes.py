"""Name the mistake behind a wrong result in lab 5, by making each usual one and comparing."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from grader.exercises import lab5_maths as maths

BLOCKS = (16, 32, 64, 128, 256)  # of keys
MOST_SCORES = 2**22  # more than this would take too long to try
MATCH = 2.0**-7  # a few roundings to bf16, as a relative error
EXP_RANGE = 80  # fp32 holds exp(88)

Guesses = Iterator[tuple[str, Tensor]]


def closest(result: Tensor, truth: Tensor, guesses: Iterable[tuple[str, Tensor]]) -> str | None:
    def miss(guess: Tensor) -> float:
        return float(((result - guess).norm() / guess.norm()).nan_to_num(math.inf))

    misses = [(miss(guess), text) for text, guess in guesses]
    least, text = min(misses, key=lambda pair: round(pair[0], 6))  # the first of equals
    return text if least < min(MATCH, miss(truth) / 2) else None


def _in_steps(s: Tensor, v: Tensor, block: int, shrink_total: bool, shrink_acc: bool) -> Tensor:
    peak = torch.full_like(s[..., :1], -math.inf)
    total, acc = torch.zeros_like(peak), torch.zeros_like(peak)
    for part, values in zip(s.split(block, -1), v.split(block, -2), strict=True):
        old, peak = peak, peak.maximum(part.amax(-1, keepdim=True))
        p, shrink = (part - peak).exp(), (old - peak).exp()
        total = (total * shrink if shrink_total else total) + p.sum(-1, keepdim=True)
        acc = (acc * shrink if shrink_acc else acc) + p @ values
    return acc / total


def _softmax_slips(s: Tensor, v: Tensor) -> Guesses:
    """`s` holds the right scores, masked."""
    factors = {
        "The scores are not scaled: where is the factor 1/√D?": math.sqrt(v.shape[-1]),
        "The scores are too small by a factor of ln 2: `exp2` needs log2(e) in the scale.": (
            math.log(2)
        ),
        "The scores are too large by a factor of log2(e), which goes with `exp2`, not `exp`.": (
            1 / math.log(2)
        ),
    }
    for text, factor in factors.items():
        yield text, maths.weights(s * factor) @ v
    yield (
        "The weights do not add up to 1: is the accumulator divided by the total at the end?",
        (s - s.amax(-1, keepdim=True)).exp() @ v,
    )
    stale = {
        "the accumulator is not": (True, False),
        "the total is not": (False, True),
        "neither the total nor the accumulator is": (False, False),
    }
    for block, (what, flags) in itertools.product(BLOCKS, stale.items()):
        if block < s.shape[-1]:
            yield (
                f"This is what comes out if {what} rescaled when a row's maximum rises: the "
                "earlier steps' weights are still relative to the old maximum.",
                _in_steps(s, v, block, *flags),
            )
    for block in BLOCKS:
        if extra := -s.shape[-1] % block:
            yield (
                f"The {extra} keys past the end take part in the softmax. A masked load makes "
                "them 0, and a score of 0 still has weight: set their scores to -inf.",
                maths.weights(pad(s, (0, extra))) @ pad(v, (0, 0, 0, extra)),
            )
            if whole := s.shape[-1] // block * block:
                yield (
                    f"Only the first {whole} of {s.shape[-1]} keys count: is the last, partial "
                    "step taken?",
                    maths.weights(s[..., :whole]) @ v[..., :whole, :],
                )


def _head_slips(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Guesses:
    heads = torch.arange(q.shape[1], device=q.device)
    for rule, chosen in {"h % Hkv": heads % k.shape[1], "0": heads * 0}.items():
        yield (
            f"Query head h reads KV head {rule}. Neighbouring query heads form a group, of "
            f"{len(heads) // k.shape[1]} here, and the group's number is the KV head.",
            maths.weights(maths.scores(q, k[:, chosen]), visible) @ v[:, chosen],
        )


def _mask_slips(s: Tensor, v: Tensor) -> Guesses:
    shift = s.shape[-1] - s.shape[-2]
    diagonals = {
        "The mask is aligned top-left, j ≤ i. The queries are the last Lq tokens, so query i "
        f"stands at position i + {shift} here.": 0,
        "Each query misses its own key: the diagonal is visible.": shift - 1,
        "Each query sees one key of its future: look at the comparison in the mask.": shift + 1,
        "Every query sees every key: there is no causal mask.": s.shape[-1],
    }
    for text, diagonal in diagonals.items():
        yield text, maths.weights(s, torch.ones_like(s, dtype=torch.bool).tril(diagonal)) @ v


def attention(result: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> str | None:
    if math.prod(q.shape[:3]) * k.shape[1] > MOST_SCORES:
        return None
    visible = maths.causal_mask(q, k) if causal else None
    result, q, k, v = (x.double().transpose(1, 2) for x in (result, q, k, v))
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    s = maths.scores(q, keys)
    if s.abs().max() > EXP_RANGE and not result.isfinite().all():
        return (
            f"Some are NaN or infinite, with scores near {float(s.mean()):.0f}, whose exp is "
            "outside fp32's range. Is each row's own maximum subtracted, in the scores' own units, "
            "and does it start at -inf?"
        )
    masked = s if visible is None else s.masked_fill(~visible, -math.inf)
    guesses = itertools.chain(
        _mask_slips(s, values) if causal else (),
        _softmax_slips(masked, values),
        _head_slips(q, k, v, visible),
    )
    return closest(result, maths.weights(masked) @ values, guesses)


def merge(result: Tensor, o: Tensor, lse: Tensor) -> str | None:
    o, lse = o.double(), lse.double()
    if not result.isfinite().all():
        too_far = lse[lse.isfinite()].abs().max() > EXP_RANGE
        return "exp(lse) is outside fp32's range: subtract the largest first." if too_far else None
    extra = 2 ** math.ceil(math.log2(len(o))) - len(o)
    guesses = {
        "That is the plain mean, but the parts do not weigh the same.": o.mean(0),
        "The weights do not add up to 1.": ((lse - lse.amax(0)).exp()[..., None] * o).sum(0),
        "`lse` is a natural logarithm, and was taken for base 2.": maths.merge(
            o, lse * math.log(2)
        ),
        "The parts past S have weight: an lse of 0 is a total of 1. What is an empty part's?": (
            maths.merge(pad(o, (0, 0, 0, 0, 0, extra)), pad(lse, (0, 0, 0, extra)))
        ),
    }
    return closest(result, maths.merge(o, lse), guesses.items())


def padded(result: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> str | None:
    sees = maths.padded_mask(q, starts).any(-1)
    broken = result.isnan().any(-1)
    if abs(score := float(maths.scores(q.double(), k.double()).mean())) > EXP_RANGE:
        return (
            f"The scores lie near {score:.0f}, whose exp is outside fp32's range. Does `peak` "
            "stay at -inf until a row sees a key, and is it then that row's own maximum?"
        )
    if broken[sees].any():
        return (
            f"{int(broken[sees].sum())} rows that do see keys are NaN. Follow such a row through "
            "a step in which all of its keys are masked."
        )
    if broken.any():
        return "Only rows that see no key are NaN. What is their total at the end?"
    if result[~sees].any():
        return (
            "Rows that see no key must be 0. If a finite score stands for a masked one, it is "
            "such a row's maximum, and all its keys get a weight of 1."
        )
    if not result[sees].any(-1).all():
        return (
            "Some rows that do see keys are 0. Was their total NaN, and hidden by the test before "
            "the division? Follow such a row through a step in which all of its keys are masked."
        )
    return None


def decode(
    result: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor
) -> str | None:
    if result.isnan().any():
        return (
            "Some are NaN. Unused rows of the cache hold NaN, and 0 × NaN is NaN: are the loads "
            "of V masked too, and do all go through the table? And does an empty range give 0/0?"
        )
    b = int(lengths.argmax())
    k, v = (maths.gather(cache, table[b], int(lengths[b])) for cache in (k_cache, v_cache))
    return attention(result[b, None, None], q[b, None, None], k, v) or (
        "If one split gives the right result: do the ranges cover every key, each once? Then look "
        "at what the parts hand over: each o divided by its own total, and lse as a natural "
        "logarithm."
    )


def dq(result: Tensor, *inputs: Tensor) -> str | None:
    p, dp, delta, keys = maths.dq_terms(*(x.double() for x in inputs))
    lse = inputs[-1].double()[..., None]
    if lse.min() < -EXP_RANGE and not result.isfinite().all():
        return (
            "Some are NaN or infinite. A key past the end scores 0, so with a very negative lse "
            "its P overflows, and inf × 0 is NaN: is P masked?"
        )
    if p.shape[-1] == 1:
        return "With one key, dP and Δ are the same sum, and dS is 0. Are both formed in fp32?"
    ds = p * (dp - delta)
    guesses = {
        "The result is √D times too large: the scale belongs to dQ too.": (
            ds * math.sqrt(keys.shape[-1])
        ),
        "The result is log2(e) times too large: that factor is only for `exp2`.": ds / math.log(2),
        "Δ is missing: dS is P ∘ (dP − Δ).": p * dp,
        "`lse` is a natural logarithm, and is subtracted from scores in base 2.": (
            ds * (lse * (1 - math.log(2))).exp()
        ),
    }
    products = ((text, guess @ keys) for text, guess in guesses.items())
    return closest(result.transpose(1, 2), ds @ keys, products)
