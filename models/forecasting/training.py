"""Fitting a forecaster for squared error, and then for the cost of its schedules."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .network import Forecaster
from .scheduling import Scheduler

BATCH_DAYS = 128
CHECK_EVERY = 20  # steps
PATIENCE = 10  # checks


class Examples(NamedTuple):
    """Each day is one example, with the features that a forecast sees and the load that followed."""

    features: Tensor
    load: Tensor


def fit_squared_error(examples: Examples, steps: int, advance: Callable[[int], None]) -> Forecaster:
    """σ is left at the RMS error on these same days."""
    model = Forecaster(*examples)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    for _ in range(steps):
        optimiser.zero_grad()
        mean, _ = model(examples.features)
        torch.autograd.backward(torch.nn.functional.mse_loss(mean, examples.load))
        optimiser.step()
        advance(1)
    model.calibrate(*examples)
    return model


def fit_cost(
    start: Forecaster,
    scheduler: Scheduler,
    examples: Examples,
    held_out: Examples,
    steps: int,
    advance: Callable[[int], None],
) -> Forecaster:
    """Trains a copy through the scheduler, and returns it as it was when the held-out days cost least."""
    model = copy.deepcopy(start)

    def cost(features: Tensor, load: Tensor) -> Tensor:
        return scheduler.market.cost(scheduler(*model(features)), load).mean()

    def held_out_cost() -> float:
        model.eval()
        with torch.no_grad():
            return float(cost(*held_out))

    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    least, best, best_step = held_out_cost(), copy.deepcopy(model), 0
    for step in range(1, steps + 1):
        batch = torch.randperm(len(examples.load))[:BATCH_DAYS]
        model.train()
        optimiser.zero_grad()
        torch.autograd.backward(cost(examples.features[batch], examples.load[batch]))
        optimiser.step()
        advance(1)
        if step % CHECK_EVERY and step < steps:
            continue
        if (now := held_out_cost()) < least:
            least, best, best_step = now, copy.deepcopy(model), step
        elif step - best_step >= PATIENCE * CHECK_EVERY:
            advance(steps - step)
            break
    return best
