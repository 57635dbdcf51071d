"""Fitting the mean for squared error, and then σ to errors on days that the mean has not seen."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .network import MeanNetwork, SigmaNetwork

#: The days in one step of Adam.
BATCH_DAYS = 128
#: Each network then trains on four fifths of the days.
FOLDS = 5
#: A day's load is among the next day's features, and weather lasts. So whole weeks are left out together.
DAYS_TOGETHER = 7
#: A larger rate would undo the mean's start at least squares.
MEAN_RATE = 1e-3
#: σ has few weights, and far to go.
LIKELIHOOD_RATE = 1e-2
#: The cost learns mostly from the rare hours that fall short, and would overfit them. So it only refines σ.
TASK_RATE = 1e-3

#: From the mean, σ and the load to a loss for each hour.
type Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
type Advance = Callable[[int], None]


class Examples(NamedTuple):
    """Each day is one example, with the features that a forecast sees and the load that followed."""

    features: Tensor
    load: Tensor


def cross_fit(examples: Examples, steps: int, advance: Advance) -> tuple[list[MeanNetwork], Tensor]:
    """Return a network for each fold, and each day's mean from the network that has not seen that day."""
    folds = torch.arange(len(examples.load)) // DAYS_TOGETHER % FOLDS
    networks, unseen = [], torch.empty_like(examples.load)
    for fold in range(FOLDS):
        networks.append(fit_mean(Examples(*(part[folds != fold] for part in examples)), steps, advance))
        with torch.no_grad():
            unseen[folds == fold] = networks[-1](examples.features[folds == fold])
    return networks, unseen


def fit_mean(examples: Examples, steps: int, advance: Advance) -> MeanNetwork:
    """Return a network that is trained for squared error."""
    network = MeanNetwork(*examples)

    def losses(days: Tensor) -> Tensor:
        return torch.square(network(examples.features[days]) - examples.load[days])

    _descend(network, losses, len(examples.load), MEAN_RATE, steps, advance)
    return network.eval()


def fit_sigma(
    start: SigmaNetwork,
    conditions: Tensor,
    mean: Tensor,
    load: Tensor,
    loss: Loss,
    rate: float,
    steps: int,
    advance: Advance,
) -> SigmaNetwork:
    """Return a copy of `start` that is trained for this loss."""
    network = copy.deepcopy(start)

    def losses(days: Tensor) -> Tensor:
        return loss(mean[days], network(conditions[days]), load[days])

    _descend(network, losses, len(load), rate, steps, advance)
    return network


def negative_log_likelihood(mean: Tensor, sigma: Tensor, load: Tensor) -> Tensor:
    """Return that of a Gaussian forecast, less a constant."""
    return sigma.log() + ((load - mean) / sigma).square() / 2


def _descend(
    network: nn.Module,
    losses: Callable[[Tensor], Tensor],
    days: int,
    rate: float,
    steps: int,
    advance: Advance,
) -> None:
    """Take steps of Adam on random batches of days, at a rate that falls to zero."""
    optimiser = torch.optim.Adam(network.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        torch.autograd.backward(losses(torch.randperm(days)[:BATCH_DAYS]).mean())
        optimiser.step()
        schedule.step()
        advance(1)
