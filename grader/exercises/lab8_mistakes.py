"""Name the mistake behind a wrong result in lab 8, by making each usual one and comparing."""

import math

import torch
from torch import Tensor

from grader.exercises import lab8_maths as maths
from grader.exercises.lab5_maths import scores, weights
from grader.exercises.lab5_mistakes import Guesses, closest
from grader.exercises.lab8_maths import BLOCK


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in tensors]


def _nan_where_empty(result: Tensor, empty: Tensor) -> str | None:
    spoilt = result.isnan().any(-1)
    if not spoilt.any() or (spoilt & ~empty).any():
        return None
    return "The NaNs are the queries that see no key. Their total is 0: do not divide by it."


def gathered(result: Tensor, q: Tensor, cache: Tensor, indices: Tensor) -> str | None:
    result, q, cache = _wide(result, q, cache)
    live = (indices >= 0) & (indices < len(cache))
    if result.isnan().any():
        return _nan_where_empty(result, ~live.any(1, keepdim=True)) or (
            "Rows that nobody picked hold NaN, and 0 · NaN is NaN. Is a skipped index sent to some "
            "other row, where its load should be masked?"
        )
    rows = cache[indices.long().where(live, 0)].where(live[..., None], 0)
    text = (
        "Skipped slots take a share of the weight. A row of zeros scores 0, not −∞: mask the "
        "scores as well as the load."
    )
    with_overhang = torch.nn.functional.pad(rows, (0, 0, 0, -rows.shape[1] % BLOCK))
    guesses = ((text, weights(scores(q, x)) @ x) for x in (rows, with_overhang))
    return closest(result, maths.gathered(q, cache, indices), guesses)


def block_sparse(result: Tensor, *inputs: Tensor) -> str | None:
    result, q, k, v, lists, counts = _wide(result, *inputs)
    if result.isnan().any():
        return _nan_where_empty(result, (counts == 0).repeat_interleave(BLOCK, 1))
    slots = torch.arange(lists.shape[2], device=lists.device).expand_as(lists)
    mistaken = {
        "These are the first blocks, not the listed ones: load each step's id.": (slots, counts),
        "Every head uses the lists of head 0.": (lists[:1].expand_as(lists), counts),
    }
    guesses = ((text, maths.block_sparse(q, k, v, *pair)) for text, pair in mistaken.items())
    return closest(result, maths.block_sparse(q, k, v, lists, counts), guesses)


def _recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, slip: str) -> Tensor:
    decay = (g if g.dim() == 3 else g[..., None]).exp()
    state, o = q.new_zeros(len(q), k.shape[2], v.shape[2]), torch.empty_like(v)
    for t in range(q.shape[1]):
        old = state * 0 if slip == "forgets" and t % BLOCK == 0 else state
        faded = (decay[:, t, None] if slip == "columns" else decay[:, t, :, None]) * old
        recalled = k[:, t, None] @ (old if slip == "unfaded" else faded) * (slip != "adds")
        state = faded + k[:, t, :, None] * beta[:, t, None, None] * (v[:, t, None] - recalled)
        o[:, t] = (q[:, t, None] @ (faded if slip == "early" else state))[:, 0]
    return o


SLIPS = {
    "adds": "Values are added, and nothing is erased: subtract what the state recalls for the key.",
    "unfaded": "The key reads the state before it has decayed. Decay comes first.",
    "early": "A token does not see its own write. Its query reads the state after the update.",
    "columns": "The decay scales the state's columns. It belongs to the key's channels, the rows.",
    "forgets": "Each chunk starts from a state of zeros: the state is not carried on.",
}


def delta_rule(result: Tensor, *inputs: Tensor) -> str | None:
    result, q, k, v, g, beta = _wide(result, *inputs)
    if not result.isfinite().all() and float(g.min()) < -1:
        return "The decay is strong here. Is every exponent at most 0, as in `decay_matrix`?"

    def guesses() -> Guesses:
        yield "Nothing decays.", maths.delta_rule(q, k, v, g * 0, beta)
        for slip, text in SLIPS.items():
            yield text, _recurrence(q, k, v, g, beta, slip)

    truth = maths.delta_rule(q, k, v, g, beta)
    found = closest(result, truth, guesses())
    first_is_right = (result - truth)[:, :BLOCK].norm() < truth[:, :BLOCK].norm() / 64
    if not found and first_is_right and g.dim() == 2 and g.shape[1] > BLOCK:
        return (
            "The first chunk is right, so look at the state: how it decays, how far each key "
            "decays before the chunk's end, and how the next chunk reads it."
        )
    return found


def decays(result: Tensor, g: Tensor) -> str | None:
    spoilt = ~result.isfinite()
    if spoilt.tril().any():
        return "Decays lie between 0 and 1, but something on the way to them overflows."
    if spoilt.any():
        return "Above the diagonal the exponential overflows, and ∞ · 0 is NaN. Select the zeros."
    if float(g.sum(-1).min()) < math.log(torch.finfo(g.dtype).tiny):
        return "Clamping a factor changes the product. Subtract the sums before the exponential."
    return None


def inverses(result: Tensor, *inputs: Tensor) -> str | None:
    result, k, g, beta = _wide(result, *inputs)
    a, ones = maths.overlaps(k, g, beta), torch.ones_like(beta)
    by_column = maths.overlaps(k, g, ones) * beta.unflatten(1, (-1, 1, BLOCK))
    mistaken = {
        "This is the inverse of I − A: the corner has a minus sign.": -a,
        "β scales the columns of A. It belongs to the token that writes, the row.": by_column,
        "A lacks its factor β.": maths.overlaps(k, g, ones),
        "A lacks its decays.": maths.overlaps(k, g * 0, beta),
    }
    guesses = ((text, maths.inverse_of(lower.tril(-1))) for text, lower in mistaken.items())
    return closest(result, maths.inverses(k, g, beta), guesses)
