"""Judge a training loop on four small runs, each of which needs one more part of the recipe."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

EXAMPLES, INPUTS, HIDDEN = 256, 8, 16
STEPS = 300
DUE = STEPS // 3  # a run must get as far as fp32 does in this many, which leaves room for skips
FIRST_SCALE, PATIENCE = 2.0**16, 10  # the good steps after which the scale doubles
DRIFT = 0.02  # of the way travelled; rounding the updates in another order stays far below it


@dataclass(frozen=True)
class Run:
    story: str
    share: float = 1.0  # a factor on the loss, as if the batch were this share of a larger one
    rate: float = 0.05  # for a share of 1
    storm: range = range(0)  # steps whose gradients overflow at any sensible scale


RUNS = {
    "faint": Run("tiny gradients", share=2.0**-24),
    "loud": Run("large gradients", share=2.0**6),
    "slow": Run("a small learning rate", share=2.0**-8, rate=2e-5),
    "storm": Run("16 bad batches in a row", share=2.0**-20, storm=range(3, 19)),
}


class Network:
    """Two layers, which must learn to imitate another network of their shape."""

    def __init__(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(EXAMPLES, INPUTS, generator=generator)
        self.start, teacher = 0.4 * torch.randn(2, (INPUTS + 1) * HIDDEN, generator=generator)
        self.y = self.output(teacher)

    def output(self, weights: Tensor) -> Tensor:
        layers = weights.view(INPUTS + 1, HIDDEN)
        return (self.x.to(weights.dtype) @ layers[:-1]).tanh() @ layers[-1]

    def loss(self, weights: Tensor) -> Tensor:
        return (self.output(weights).float() - self.y).square().mean()

    def trained_in_fp32(self, rate: float, steps: int) -> Tensor:
        weights: Tensor = self.start.clone().requires_grad_()
        for _ in range(steps):
            weights = weights - rate * torch.autograd.grad(self.loss(weights), weights)[0]
        return weights.detach()


def try_training(train: Any, name: str, seed: int) -> dict[str, Any]:
    """Run the student's loop, and report what the loss saw of it."""
    run, network = RUNS[name], Network(seed)
    types: list[str] = []
    scales: list[float] = []
    gradients: list[Tensor] = []

    def loss_of(weights: Tensor) -> Tensor:
        seen = weights.view_as(weights)
        loss = network.loss(seen) * run.share * (2.0**60 if len(types) in run.storm else 1)
        types.append(str(weights.dtype))
        if loss.requires_grad:
            loss.register_hook(lambda factor: scales.append(float(factor)))
            # A view, since the same tensor may be passed at every step, and would gather hooks.
            seen.register_hook(lambda gradient: gradients.append(gradient.float()))
        return loss

    weights = train(network.start.clone(), loss_of, run.rate / run.share, STEPS)
    fits = isinstance(weights, Tensor) and weights.shape == network.start.shape
    final = weights.detach().float() if fits else network.start
    finite = [bool(gradient.isfinite().all()) for gradient in gradients]
    due = network.start.clone()
    for gradient, scale, good in zip(gradients, scales, finite, strict=False):
        if good:
            due -= run.rate / run.share * (gradient / scale)
    return {
        "fits": fits,
        "finite": finite,
        "drift": float((final - due).norm() / (due - network.start).norm()),
        "types": types,
        "scales": scales,
        "loss": float(network.loss(final)),
        "in_fp16": torch.equal(final, final.half().float()),
    }


def _cause(name: str, report: dict[str, Any], first_loss: float) -> str:
    scales = report["scales"] or [1.0]
    if set(scales) == {1.0}:
        return (
            "The backward pass began from the loss itself, so the gradients underflow in fp16. "
            "Multiply the loss by the scale before the backward pass, not the gradients after it"
        )
    if not report["loss"] <= 2 * first_loss:
        if name == "faint":
            return "It diverged: are the gradients divided by the scale that they were made with?"
        return (
            "An overflow reached the weights. If any gradient is infinite or NaN, skip the whole "
            "step and halve the scale"
        )
    if name == "slow" and report["in_fp16"]:
        return (
            "The weights were kept in fp16, where an update this small is rounded away. Apply it "
            "to an fp32 master copy"
        )
    if name == "loud" and min(scales) == scales[0]:
        return "The scale never fell, so every step overflowed: halve it when you skip a step"
    if name == "storm" and scales[-1] < 2**8:
        return (
            f"The overflows left the scale at {scales[-1]:g}, where the gradients underflow. "
            "Double it again after 10 good steps in a row"
        )
    return (
        "Are the gradients converted to fp32 before they are divided by the scale? In fp16 the "
        "quotient underflows again. And does each step use a fresh copy of the weights?"
    )


def _departure(report: dict[str, Any]) -> str | None:
    """Where a run that converged has not followed the recipe."""
    due, good, reason = FIRST_SCALE, 0, "it starts there"
    for step, (scale, finite) in enumerate(zip(report["scales"], report["finite"], strict=False)):
        if scale != due:
            return f"step {step} has the scale {scale:,.10g}, and should have {due:,.10g}: {reason}"
        good += 1
        if not finite:
            due, good, reason = due / 2, 0, "the step before it overflowed"
        elif good == PATIENCE:
            due, good, reason = due * 2, 0, f"it follows {PATIENCE} good steps in a row"
        else:
            reason = f"it follows just {good} good step(s) since the scale last had to change"
    if report["drift"] > DRIFT:
        return (
            f"the weights end {report['drift']:.1%} of their way from where the good steps lead. "
            "Is each such gradient applied once, and divided by the scale that it was made with?"
        )
    return None


def verify(answers: dict[tuple[Any, ...], Any]) -> str | None:
    for (name, seed), report in answers.items():
        run, network = RUNS[name], Network(seed)
        if not report["fits"]:
            return "return the trained weights, a tensor shaped like the first argument"
        if wide := set(report["types"]) - {"torch.float16"}:
            return f"`loss_of` was given {wide.pop()} weights; the network must run in fp16"
        if len(report["types"]) != STEPS:
            return f"`loss_of` was called {len(report['types'])} times in {STEPS} steps"
        first = float(network.loss(network.start))
        due = float(network.loss(network.trained_in_fp32(run.rate, DUE)))
        if math.isnan(report["loss"]) or report["loss"] > due:
            return (
                f"with {run.story}, the mean squared error went from {first:.4g} to "
                f"{report['loss']:.4g} in {STEPS} steps; fp32 reaches {due:.4g} in {DUE}. "
                f"{_cause(name, report, first)}"
            )
    for (name, _), report in answers.items():
        if departure := _departure(report):
            return f"with {RUNS[name].story}, training converges, but {departure}"
    return None
