"""Judge lab 6's bookkeeping, where many answers are right: routes, offsets and orders."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grader.exercises import lab6_maths as maths

TIE = 1e-5  # logits this close may round to the same probability
WEIGHT_ERROR = 2e-5  # relative: a GPU's exp and its division are approximate
FRESH = -1  # what the grader's unwritten memory holds, as an int32
SHOWN = 12


def with_number(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """The last input stands for the int that is its length."""
    return function(*inputs[:-1], len(inputs[-1]))


def _misshapen(name: str, x: Tensor, dtype: torch.dtype, shape: list[int]) -> str | None:
    if (x.dtype, list(x.shape)) == (dtype, shape):
        return None
    return f"`{name}` is {x.dtype} {list(x.shape)}, and should be {dtype} {shape}"


def _first(mask: Tensor) -> int | None:
    """The first row with a true element."""
    rows = mask.reshape(len(mask), -1).any(1).nonzero()
    return int(rows[0]) if len(rows) else None


def _listed(values: Tensor) -> str:
    shown = ", ".join(f"{value:.6g}" for value in values[:SHOWN].tolist())
    return f"[{shown}{', …' if len(values) > SHOWN else ''}]"


def route(ids: Tensor, weights: Tensor, logits: Tensor, k: Tensor) -> str | None:
    shape = [len(logits), len(k)]
    return (
        _misshapen("ids", ids, torch.int32, shape)
        or _misshapen("weights", weights, torch.float32, shape)
        or _choice(ids.long(), logits.double())
        or _weights(weights.double(), ids.long(), logits.double())
    )


def _choice(ids: Tensor, logits: Tensor) -> str | None:
    k, experts = ids.shape[1], logits.shape[1]
    far = logits.abs().max() > 80  # fp32 holds exp(88)
    overflow = " Is each row's largest logit subtracted before the exp?" if far else ""
    best = logits.topk(k)
    tied = (best.values.diff() == 0).any()
    ties = " Some logits are equal: is a winner struck out by its index, not value?" if tied else ""
    if (t := _first(ids == FRESH)) is not None:
        return f"token {t}'s ids are {_listed(ids[t])}, and -1 is fresh memory: are all k stored?"
    if (t := _first((ids < 0) | (ids >= experts))) is not None:
        return f"token {t} picks {_listed(ids[t])} of {experts} experts." + (
            ties or " Which logit makes a column past the last expert lose to all the others?"
        )
    if (t := _first(ids.sort().values.diff() == 0)) is not None:
        return f"token {t} picks {_listed(ids[t])}, so one expert twice." + (
            overflow or ties or " Is each winner struck out before the next round?"
        )
    if (t := _first(logits.gather(1, ids) < best.values[:, -1:] - TIE)) is not None:
        return (
            f"token {t} picks {_listed(ids[t])}, but its {k} largest logits are those of "
            f"{_listed(best.indices[t])}.{overflow or ties}"
        )
    return None


def _weights(weights: Tensor, ids: Tensor, logits: Tensor) -> str | None:
    def near(guess: Tensor) -> Tensor:
        return torch.isclose(weights, guess, rtol=WEIGHT_ERROR, atol=0)

    chosen, right = logits.gather(1, ids), logits.softmax(-1).gather(1, ids)
    if (t := _first(~near(right))) is None:
        return None
    raised = (logits - logits.amax(-1, keepdim=True)).exp().gather(1, ids)
    padding = 2 ** (logits.shape[1] - 1).bit_length() - logits.shape[1]
    guesses = {
        "They add up to 1, but the softmax is over all E experts, not the k.": chosen.softmax(-1),
        "Those are the logits, not their softmax.": chosen,
        "They are not divided by the row's total.": raised,
        "The columns past the last expert have weight: a logit of 0 is not nothing.": (
            torch.nn.functional.pad(logits, (0, padding)).softmax(-1).gather(1, ids)
        ),
    }
    cause = next((text for text, guess in guesses.items() if near(guess).all()), "")
    if not weights.isfinite().all():
        cause = "Is each row's largest logit subtracted before the exp, and is every weight stored?"
    found = f"token {t}'s weights are {_listed(weights[t])}, and should be {_listed(right[t])}."
    return f"{found} {cause}".rstrip()


def offsets(result: Tensor, ids: Tensor, experts: Tensor) -> str | None:
    right = maths.offsets_of(ids, len(experts))
    if complaint := _misshapen("offsets", result, torch.int32, [len(right)]):
        return complaint
    if (e := _first(result != right)) is None:
        return None
    found = f"offsets[{e}] is {int(result[e])}, and should be {int(right[e])}."
    counts, extra = right.diff(), result - right
    if torch.equal(result[:-1], right[1:]):
        return f"{found} Those are the experts' ends: expert e starts where the one before it ends."
    if (result[result != right] == FRESH).all():
        return f"{found} -1 is fresh memory: store all E + 1 entries, the first and the last too."
    if torch.equal(result[1:], counts) or torch.equal(result[:-1], counts):
        return f"{found} Those are the counts, not their running sum."
    if torch.equal(result.diff(), counts - 1):
        return f"{found} Every count is 1 short, and fresh memory is -1 here: do they start at 0?"
    if extra[1] > 0 and (extra[1:] == extra[1]).all():
        return (
            f"{found} Expert 0 has {int(extra[1])} picks too many. A masked load gives 0 for the "
            "picks past the end: are they counted?"
        )
    if 0 <= result[-1] < right[-1]:
        return (
            f"{found} Only {int(result[-1])} of {ids.numel()} picks were counted. Does the grid "
            "cover them all? If a count is loaded, raised and stored, picks that collide are lost."
        )
    return f"{found} The experts' counts are {_listed(counts)}."


def order(result: Tensor, ids: Tensor, offsets: Tensor) -> str | None:
    experts, picks = ids.flatten(), torch.arange(ids.numel(), device=ids.device)
    if complaint := _misshapen("order", result, torch.int32, [len(picks)]):
        return complaint
    if (row := _first(result == FRESH)) is not None:
        return (
            f"{int((result == FRESH).sum())} of {len(picks)} rows were never stored, such as "
            f"row {row}. Did several picks get the same row? Reading a cursor and moving it on "
            "must be one atomic operation, and each cursor starts at its expert's offset."
        )
    if (pick := _first(~torch.isin(picks, result))) is not None:
        tokens = torch.equal(result.sort().values.long(), picks // ids.shape[1])
        return f"pick {pick} has no row." + (
            " These are tokens: token t's pick j has the number t * k + j."
            if tokens
            else " Each must stand in `order` once. Do the picks past the end move a cursor?"
        )
    owners = experts.sort().values
    if (row := _first(experts[result] != owners)) is None:
        return None
    e, inverse = int(owners[row]), torch.equal(experts[result.argsort()], owners)
    return (
        f"row {row} is among expert {e}'s, {int(offsets[e])} to {int(offsets[e + 1]) - 1}, "
        f"but holds pick {int(result[row])}, of expert {int(experts[result[row]])}."
        + (" That is each pick's row; `order` is its inverse, each row's pick." if inverse else "")
    )
