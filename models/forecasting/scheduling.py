"""The schedule of least expected cost for a Gaussian forecast, as a differentiable layer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.special import ndtr

from graphopt import ModelError, SolveError
from graphopt.layers import QPLayer

#: The expected cost is smooth and convex, so this only guards against a hang.
MAX_STEPS = 200
#: A step this small, as a share of σ, ends the search. The differentiated QP then takes one more.
TOLERANCE = 1e-6


@dataclass(frozen=True)
class Market:
    """An hour costs shortfall·(y − z)₊ + surplus·(z − y)₊ + ½(z − y)² for a load y and a schedule z."""

    shortfall: float = 50.0
    surplus: float = 0.5
    ramp: float = 0.4  # the most that z may change from one hour to the next

    def __post_init__(self) -> None:
        for name, price in (("shortfall", self.shortfall), ("surplus", self.surplus)):
            if not 0 <= price < math.inf:
                raise ModelError(f"The price of {name} must be finite and at least 0, not {price}")
        if not 0 < self.ramp < math.inf:
            raise ModelError(f"The ramp limit must be finite and positive, not {self.ramp}")

    def cost(self, schedule: Tensor, load: Tensor) -> Tensor:
        excess = schedule - load
        return self.shortfall * (-excess).relu() + self.surplus * excess.relu() + excess**2 / 2

    def expected_cost(self, schedule: Tensor, mean: Tensor, sigma: Tensor) -> Tensor:
        excess = schedule - mean
        t = excess / sigma
        expected_surplus = sigma * (_density(t) + t * ndtr(t))
        linear = (self.shortfall + self.surplus) * expected_surplus - self.shortfall * excess
        return torch.as_tensor(linear + (excess**2 + sigma**2) / 2)

    def slope(self, excess: Tensor, sigma: Tensor) -> Tensor:
        """Of the expected cost, where the schedule exceeds the mean by `excess`."""
        return torch.as_tensor(
            (self.shortfall + self.surplus) * ndtr(excess / sigma) - self.shortfall + excess
        )

    def curvature(self, excess: Tensor, sigma: Tensor) -> Tensor:
        return (self.shortfall + self.surplus) * _density(excess / sigma) / sigma + 1


def _density(t: Tensor) -> Tensor:
    return torch.exp(-t * t / 2) / math.sqrt(2 * math.pi)


class Scheduler(nn.Module):
    """Maps a mean (days × hours) and σ (the same, or by hour) to schedules that keep the ramp limit."""

    def __init__(self, market: Market | None = None) -> None:
        super().__init__()
        self.market = market or Market()
        self.qp = QPLayer()

    def forward(self, mean: Tensor, sigma: Tensor) -> Tensor:
        if mean.ndim != 2 or sigma.shape not in (mean.shape, mean.shape[1:]):
            shapes = f"{tuple(mean.shape)} and {tuple(sigma.shape)}"
            raise ModelError(f"The mean must be days × hours, and σ the same or by hour, not {shapes}")
        if not (mean.isfinite().all() and sigma.isfinite().all() and (sigma > 0).all()):
            raise ModelError("The mean must be finite, and σ finite and positive")
        dtype, mean, sigma = mean.dtype, mean.double(), sigma.double()
        with torch.no_grad():
            optimum = self._optimum(mean, sigma)
        # At the optimum, this QP has the problem's own linearised KKT conditions, and so its derivatives.
        return (optimum + self._step(optimum, mean, sigma)).to(dtype)

    def _optimum(self, mean: Tensor, sigma: Tensor) -> Tensor:
        schedule = mean + self._margin(sigma)
        sigma = sigma.expand_as(mean)
        # A day on which each hour's own optimum keeps the ramp limit needs no search.
        days = (schedule.diff().abs() > self.market.ramp).any(dim=1).nonzero()[:, 0]
        for count in range(MAX_STEPS):
            if not len(days):
                return schedule
            start, forecast = schedule[days], (mean[days], sigma[days])
            step = self._step(start, *forecast)
            # The first step is whole, to reach the feasible set. Later ones stay in it at any length.
            schedule[days] = start + step * (self._length(start, step, *forecast) if count else 1)
            days = days[(step.abs() > TOLERANCE * sigma[days]).any(dim=1)]
        raise SolveError(f"The schedules of days {days.tolist()} did not converge in {MAX_STEPS} steps")

    def _margin(self, sigma: Tensor) -> Tensor:
        """The best excess over the mean with no ramp limit, by bisection on the slope."""
        width = (self.market.shortfall + self.market.surplus) / 2
        margin = torch.full_like(sigma, width - self.market.surplus)
        while width > TOLERANCE * float(sigma.min()):
            width /= 2
            margin -= width * self.market.slope(margin, sigma).sign()
        return margin

    def _step(self, schedule: Tensor, mean: Tensor, sigma: Tensor) -> Tensor:
        """The step that minimises the quadratic model of the expected cost within the ramp limit."""
        rises = torch.eye(mean.shape[1], dtype=mean.dtype, device=mean.device).diff(dim=0)
        ramps = torch.cat([rises, -rises])
        # The curvature multiplies a step that is zero at the optimum, so it needs no gradient.
        curvature = self.market.curvature(schedule - mean, sigma).detach()
        slope = self.market.slope(schedule - mean, sigma)
        step, room = -slope / curvature, self.market.ramp - schedule @ ramps.T
        # On most days Newton's step keeps the limit, and so solves the QP.
        days = (step @ ramps.T > room).any(dim=1)
        if not days.any():
            return step
        return step.index_put((days,), self.qp(curvature[days].diag_embed(), slope[days], ramps, room[days]))

    def _length(self, schedule: Tensor, step: Tensor, mean: Tensor, sigma: Tensor) -> Tensor:
        """Bisects towards the least cost along the step. Far from the mean, whole steps overshoot."""

        def slope_at(length: Tensor) -> Tensor:
            return (self.market.slope(schedule + length * step - mean, sigma) * step).sum(dim=1, keepdim=True)

        rounding = 1e-12 * (1 + self.market.shortfall + self.market.surplus)
        low, high = torch.zeros_like(step[:, :1]), torch.ones_like(step[:, :1])
        flat_enough, trial = 0.1 * slope_at(low), high
        for _ in range(50):
            slope = slope_at(trial)
            descends = slope <= rounding
            low, high = trial.where(descends, low), trial.where(~descends | (slope >= flat_enough), high)
            if (low == high).all():
                break
            trial = (low + high) / 2
        return low
