"""Name the mistake behind a wrong product in lab 6, by making each usual one and comparing."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from grader import diagnosis
from grader.exercises import lab6_maths as maths

MATCH = 2.0**-6  # a few roundings to bf16, as a relative error
MOST_WEIGHTS = 2**23  # more than this would take too long to try


def _matches(result: Tensor, guess: Tensor, dim: int | None = None) -> Tensor:
    miss: Tensor = (result.double() - guess).norm(dim=dim) / guess.norm(dim=dim)
    return miss < MATCH


def _named(result: Tensor, guesses: dict[str, Tensor]) -> str | None:
    return next((text for text, guess in guesses.items() if _matches(result, guess)), None)


def _owner(row: int, offsets: Tensor) -> tuple[int, str]:
    e = int((offsets[1:] <= row).sum())
    span = f"{int(offsets[e])} to {int(offsets[e + 1]) - 1}"
    return e, f"Row {row} belongs to expert {e}, which has the rows {span}"


def _unstored(result: Tensor, offsets: Tensor) -> str | None:
    rows = result.isnan().all(-1).nonzero()
    if not len(rows):
        return None
    e, owner = _owner(int(rows[0]), offsets)
    idle = int((offsets[: e + 1].diff() == 0).sum())
    return (
        f"{owner}, and was never stored. Does the grid allow for a partial tile in every expert, "
        "and does an expert's second tile start BLOCK_M rows after its first?"
    ) + (
        f" {idle} expert(s) before it have no rows. Do they take no tile (in a kernel, // rounds "
        "towards zero), and does an expert whose tiles end at this one count as finished?"
        if idle
        else ""
    )


def grouped(result: Tensor, a: Tensor, w: Tensor, offsets: Tensor) -> str | None:
    if (cause := _unstored(result, offsets)) or w.numel() > MOST_WEIGHTS:
        return cause
    a, w = a.double(), w.double()
    wrong = (~_matches(result, maths.grouped(a, w, offsets), dim=-1)).nonzero()
    if not len(wrong):
        return None
    row = int(wrong[0])
    e, owner = _owner(row, offsets)
    if len(used := _matches(result[row], w @ a[row], dim=-1).nonzero()):
        return (
            f"{owner}, but was multiplied by the weights of expert {int(used[0])}. Is the expert's "
            "number right, and does the store stop at that expert's last row?"
        )
    if _matches(result[row], a[row] @ w[e].reshape(w.shape[2], -1)):
        return "An expert's weights are read as [K, N], and are stored [N, K]."
    if len(used := _matches(result[row], a @ w[e].T, dim=-1).nonzero()):
        return f"{owner}, but holds the product of row {int(used[0])}. Where does its tile begin?"
    rows = slice(row, int(offsets[e + 1]))
    return diagnosis.partial_sum(result[rows], a[rows], w[e].T)


def gradients(result: Tensor, dc: Tensor, a: Tensor, offsets: Tensor) -> str | None:
    idle = offsets.diff() == 0
    spoiled = (idle & (result != 0).flatten(1).any(1)).nonzero()
    if len(spoiled):
        e = int(spoiled[0])
        if result[e].isnan().any():
            return (
                f"Expert {e} has no rows, and its gradient was never stored. A sum of nothing is "
                "0, and somebody has to write that."
            )
        return f"Expert {e} has no rows, and yet it has a gradient. Whose rows did it read?"
    truth = maths.gradients(dc.double(), a.double(), offsets)
    wrong = (~idle & ~_matches(result.flatten(1), truth.flatten(1), dim=1)).nonzero()
    if not len(wrong):
        return None
    e = int(wrong[0])
    return (
        f"Expert {e}, with {int(offsets.diff()[e])} rows, is the first that is wrong. Do its steps "
        "take each of its rows once, and none of its neighbours'?"
    )


def hidden(result: Tensor, x: Tensor, w1: Tensor, order: Tensor, offsets: Tensor) -> str | None:
    if (cause := _unstored(result, offsets)) or w1.numel() > MOST_WEIGHTS:
        return cause
    x, w1, k = x.double(), w1.double(), len(order) // len(x)
    acts: dict[str, maths.Activation] = {
        "Gate and up are swapped: the gate is the first F rows of an expert's weights.": (
            lambda gate, up: maths.swiglu(up, gate)
        ),
        "That is sigmoid(gate) * up, and silu(gate) is gate * sigmoid(gate).": (
            lambda gate, up: gate.sigmoid() * up
        ),
        "Up equals the gate: its weights lie F rows further on.": lambda gate, _: silu(gate) * gate,
        "The activation is missing.": torch.mul,
    }
    guesses = {text: maths.hidden(x, w1, order, offsets, act) for text, act in acts.items()}
    picks = {
        "Pick p is read as token p % T. A token's picks are neighbours: it is p // k.": (
            order % len(x) * k
        ),
        "Row r is read as token r // k. The rows are sorted, so look r up in `order` first.": (
            torch.arange(len(order), device=order.device)
        ),
    }
    guesses |= {text: maths.hidden(x, w1, wrong, offsets) for text, wrong in picks.items()}
    halves = w1.view(2 * len(w1), -1, w1.shape[2])
    guesses["Expert e's weights are read at e * F * H, but each expert has 2 * F rows."] = (
        maths.hidden(x, torch.cat([halves[:-1], halves[1:]], 1)[: len(w1)], order, offsets)
    )
    return _named(result, guesses)


def layer(
    result: Tensor, x: Tensor, logits: Tensor, w1: Tensor, w2: Tensor, k: Tensor
) -> str | None:
    if not result.isfinite().all() and w2.abs().max() > torch.finfo(torch.float16).max:
        return "These results are too large for fp16. Keep each in bf16, and their sum in fp32."
    if result.isnan().any():
        return (
            "Some are NaN, as fresh memory is here. Is every pick's result stored before it is "
            "added? If you add with atomics, does the sum start at 0?"
        )
    if w1.numel() > MOST_WEIGHTS:
        return None
    ids, weights = maths.route(logits.double(), k)
    outputs = maths.outputs(x.double(), ids, w1.double(), w2.double())
    terms = weights[..., None] * outputs
    if _matches(result, terms.sum(1)):
        return (
            "They are near, but rounded too often. Is the sum over a token's picks kept in fp32 "
            "until the last is added?"
        )
    if len(k) > 1 and _matches(result[:, None], terms, dim=-1).any(1).all():
        return "Each token has the result of just one of its experts: the k must be added up."
    guesses = {
        "The results are added without their weights.": outputs.sum(1),
        "The weights are applied twice.": (weights[..., None] * terms).sum(1),
        "The weights are made to add up to 1.": terms.sum(1) / weights.sum(1, keepdim=True),
    }
    if cause := _named(result, guesses):
        return cause
    mixture = torch.linalg.pinv(outputs.mT) @ result.double()[..., None]
    if _matches(result, (mixture * outputs).sum(1)):
        return (
            "Each token has the right experts' results, with the wrong weights. `weights` is in "
            "the order of the picks, not of the sorted rows."
        )
    return (
        "If the earlier exercises pass, look at the way back: row r of the second product is the "
        "result of pick order[r], which belongs to token order[r] // k."
    )
