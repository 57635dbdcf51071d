"""Training by gradients through the simulator and the projection.

A run that slides along BᵀPx = 0 chatters, and its gradient grows with every step. So gradients are clipped
run by run and pass only through short windows, and a critic stands for the cost after each window.
"""

from collections.abc import Callable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from graphopt import ModelError, SolveError

from .certificate import Certificate
from .policy import Policy
from .simulation import Simulator
from .synthesis import cost_to_go
from .tensors import polar, quadratic, seeded

UPDATES = 300
CHECK_EVERY = 50
OUTLIER = 10.0  # times the median run's gradient
WINDOW, DISCOUNT = 20, 0.9  # steps, and the discount over them


class _Critic(nn.Module):
    """The robust gain's undisturbed cost to go, times a learned function of the state's direction."""

    def __init__(self, certificate: Certificate, seed: int) -> None:
        super().__init__()
        self._weight = torch.tensor(cost_to_go(certificate))
        with seeded(seed):
            self.factor = nn.Sequential(
                nn.Linear(len(self._weight), 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)
            ).double()

    def forward(self, x: Tensor) -> Tensor:
        # It is fitted to its own predictions, so without a bound it can run away.
        exponent = 4 * torch.tanh(self.factor(2 * polar(x)[1])[:, 0] / 4)
        return quadratic(x, self._weight) * exponent.exp()


def train(
    policy: Policy,
    simulator: Simulator,
    updates: int = UPDATES,
    runs: int = 64,
    learning_rate: float = 0.01,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> None:
    """Each update is a step of Adam on the next window of `runs` runs. `progress` gets the share done.

    The policy ends with the weights that did best on whole runs from starts that are set aside.
    """
    if updates < 0 or runs < 1:
        raise ModelError(f"Training needs at least 0 updates of at least 1 run, not {updates} of {runs}")
    rng, critic = np.random.default_rng(seed), _Critic(policy.certificate, seed)
    improving = torch.optim.Adam(policy.parameters(), learning_rate, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(improving, updates)
    fitting = torch.optim.Adam(critic.parameters(), 0.005)
    x, set_aside = simulator.starts(runs, rng), simulator.starts(2 * runs, rng)
    best_cost, best_weights = np.inf, deepcopy(policy.state_dict())
    for update in range(1, updates + 1):
        window = simulator.run(lambda x: policy(_clipping(x)), x, min(WINDOW, simulator.steps), held=True)
        # In logarithms, a state that has almost died away teaches as much as a new one.
        log_costs = (window.costs + DISCOUNT * critic(window.states[-1])).log()
        improving.zero_grad()
        if not log_costs.isfinite().all():
            raise SolveError(f"Training diverged at update {update}. Shorten the step")
        log_costs.mean().backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 0.1)
        improving.step()
        schedule.step()
        for _ in range(2):
            fitting.zero_grad()
            (critic(x).log() - log_costs.detach()).square().mean().backward()
            fitting.step()
        x = _continued(window.states[-1].detach(), simulator, rng)
        if update % CHECK_EVERY == 0 or update == updates:
            with torch.no_grad():
                cost = simulator.run(policy, set_aside, held=True).costs.mean().item()
            if cost < best_cost:
                best_cost, best_weights = cost, deepcopy(policy.state_dict())
        if progress:
            progress(update / updates)
    policy.load_state_dict(best_weights)


def _clipping(x: Tensor) -> Tensor:
    """The same states. The gradient that passes back through them is clipped where it is an outlier."""
    lengths = polar(x.detach())[0]

    def clipped(gradient: Tensor) -> Tensor:
        # The gradient of a logarithm is inversely proportional to the state's size.
        sizes = polar(gradient)[0] * lengths
        return gradient * (OUTLIER * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1.0)

    if x.requires_grad:
        x.register_hook(clipped)  # type: ignore[no-untyped-call]
    return x


def _continued(x: Tensor, simulator: Simulator, rng: np.random.Generator) -> Tensor:
    """Runs start anew after half the horizon on average, and before they can overflow or underflow."""
    ended = torch.tensor(rng.random((len(x), 1)) < 2 * WINDOW / simulator.steps)
    return torch.where(ended | (polar(x)[0].log10().abs() > 9), simulator.starts(len(x), rng), x)
