"""Say where a result is wrong and, when the pattern shows it, why."""

import itertools

import torch
from torch import Tensor

from tirx_kernels.bench_suite.accuracy import Comparison, Expectation

SLIGHT = 0.05  # a relative error below this is lost precision, not a wrong index
FP16_MAX = torch.finfo(torch.float16).max
BLOCK_DEPTHS = (2, 4, 8, 16, 32, 64, 128, 256)


def describe(
    result: Tensor, expectation: Expectation, comparison: Comparison, cause: str | None
) -> str:
    wrong, truth = comparison.wrong, expectation.truth
    distance = (result.double() - truth).abs().nan_to_num(nan=torch.inf)
    at = tuple(
        int(i) for i in torch.unravel_index((distance * wrong).nan_to_num(0).argmax(), wrong.shape)
    )
    got, due = _told_apart(float(result[at]), float(truth[at]))
    where = (
        f"{int(wrong.sum()):,} of {wrong.numel():,} elements are wrong; {list(at)} is {got}, "
        f"and should be {due}."
    )
    clues = [cause] if cause else [_edge(wrong), _kind(result, expectation, comparison)]
    return " ".join([where, *filter(None, clues)])


def _told_apart(first: float, second: float) -> tuple[str, str]:
    """To five digits, or as many as it takes."""
    pairs = [(f"{first:.{digits}g}", f"{second:.{digits}g}") for digits in range(5, 18)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def _edge(wrong: Tensor) -> str | None:
    """Whether all is right up to some row or column. The words must suit either language."""
    if wrong.dim() < 1 or wrong.all() or (wrong.dim() > 1 and wrong.sum() == 1):
        return None
    for back, name in enumerate(["column", "row"] if wrong.dim() > 1 else ["element"], start=1):
        lines = wrong.movedim(-back, 0).reshape(wrong.shape[-back], -1).any(dim=1)
        right = int(lines.int().argmax())
        if not right or not lines[right:].all():
            continue
        if (count := len(lines) - right) < right:
            last = f"{count} {name}s are" if count > 1 else f"{name} is"
            return (
                f"Only the last {last} wrong: does the grid round up to cover a partial tile, "
                "and is that edge compared with the right size?"
            )
        if right == 1:
            return f"Only {name} 0 is right: is the {name}'s index multiplied by the right stride?"
        return (
            f"Only the first {right} of {len(lines)} {name}s are right: is the grid large enough, "
            "and does each block start at its index times the tile's size?"
        )
    return _corner(wrong) if wrong.dim() == 2 else None


def _corner(wrong: Tensor) -> str | None:
    rows, cols = int(wrong[:, 0].int().argmax()), int(wrong[0].int().argmax())
    if wrong[:rows, :cols].any() or not (wrong[rows:].all() and wrong[:, cols:].all()):
        return None
    return (
        f"Only the top left {rows}×{cols} is right: does the grid round up to cover the whole "
        "result, and does each block start at its index times the tile's size?"
    )


def _kind(result: Tensor, expectation: Expectation, comparison: Comparison) -> str | None:
    values = result.double()[comparison.wrong]
    nans = int(values.isnan().sum())
    large = (expectation.truth.nan_to_num(0, 0, 0).abs() > FP16_MAX).any()  # inf - inf is NaN
    if values.isinf().any() or (nans and large):
        return "Some are infinite or NaN: does a value pass through a type too narrow for it?"
    if nans:
        which = "They are" if nans == len(values) else f"{nans:,} of them are"
        others = "" if nans == len(values) else " Did results go to the wrong places?"
        return (
            f"{which} NaN, as fresh memory is here: they were never stored, or come from unset "
            f"memory, 0/0 or inf/inf.{others}"
        )
    if (values == 0).all():
        return "They are all zero."
    if result.dim() > 1 and result.shape[-1] == result.shape[-2]:
        if expectation.compare(result.mT).passed:
            return "The result is the transpose of the right one: are rows and columns swapped?"
    typical_error = (result.double() - expectation.truth).abs().median()
    due = (expectation.yardstick.double() - expectation.truth).abs().median()
    if comparison.relative_error < SLIGHT and typical_error > 1.3 * due:
        return (
            f"The error is small and everywhere ({comparison.relative_error:.1e} relative), which "
            "is lost precision: is something rounded before the sum is complete?"
        )
    return None


def partial_sum(result: Tensor, a: Tensor, b: Tensor) -> str | None:
    """Whether `result` is `a @ b` over only a part of K, or over the wrong pieces of it."""
    rows, cols, depth = min(len(a), 16), min(b.shape[1], 16), len(b)
    got = result[:rows, :cols].double()
    if got.numel() < 16 or not got.isfinite().all():  # among few values, one may match by luck
        return None
    firsts = (a[:rows].double().T[:, :, None] * b[:, None, :cols].double()).cumsum(0)
    whole = firsts[-1]
    tolerance = torch.finfo(result.dtype).eps + 1e-5
    if (got - whole).norm() <= tolerance * whole.norm():
        return None
    for sums, is_first in ((firsts, True), (whole - firsts, False)):
        miss, index = (sums - got).flatten(1).norm(dim=1).min(0)
        count = int(index) + 1 if is_first else depth - int(index) - 1
        if miss < tolerance * got.norm():
            if is_first:
                return (
                    f"The result equals the sum over the first {count} of {depth} k: does the "
                    "loop round up, and do its addresses advance?"
                )
            return (
                f"The result equals the sum over the last {count} of {depth} k: is the "
                "accumulator overwritten, or cleared inside the loop?"
            )
    return _wrong_steps(got, a[:rows].double(), b[:, :cols].double(), tolerance)


def _wrong_steps(got: Tensor, a: Tensor, b: Tensor, tolerance: float) -> str | None:
    """Try loops over K whose piece of `a`, of `b` or of both moves on by 1 or by 0 in a step."""
    depth = len(b)
    a, b = (torch.nn.functional.pad(x, (0, BLOCK_DEPTHS[-1])) for x in (a, b.T))  # zeros past K
    for block in BLOCK_DEPTHS:
        steps = torch.arange(-(-depth // block), device=a.device)[:, None]
        within = torch.arange(block, device=a.device)
        for slip, which in itertools.product((1, 0), ("both inputs", "A", "B")):
            right, slipped = ((steps * move + within).flatten() for move in (block, slip))
            of_a, of_b = right if which == "B" else slipped, right if which == "A" else slipped
            if (a[:, of_a] @ b[:, of_b].T - got).norm() >= tolerance * got.norm():
                continue
            if slip:
                return (
                    f"The result is what comes out if each step moves 1 along K in {which}, "
                    f"instead of {block}: is the step's number multiplied by the tile's depth?"
                )
            return (
                f"The result is what comes out if every step reads the first {block} k of "
                f"{which}: does the offset along K advance?"
            )
    return None
