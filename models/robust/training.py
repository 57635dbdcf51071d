"""Training by gradients through the simulator and the projection.

A run that slides along BᵀPx = 0 chatters, and its gradient grows with every step. So gradients are clipped
run by run and pass only through short windows, and a critic stands for the cost after each window.
"""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from graphopt import ModelError, SolveError

from .certificate import Certificate
from .disturbances import Adversary
from .policy import Policy
from .simulation import Rollout, Simulator
from .synthesis import cost_to_go
from .system import Floats
from .tensors import polar, quadratic, seeded

#: The default, which takes about half a minute.
UPDATES = 200
#: Whole runs are slow, so the best weights are chosen by scoring them only after so many updates.
CHECK_EVERY = 100
#: Gradients pass through this many steps.
WINDOW = 20
#: A run's gradient is clipped at this multiple of the median run's.
OUTLIER = 10.0
#: The critic has a moving target, so it takes several steps for each of the policy's.
CRITIC_STEPS = 2
#: Adam's learning rate for the critic.
CRITIC_RATE = 0.015
#: The critic is fitted to its own predictions, so without a bound on its logarithm it can run away.
CRITIC_BOUND = 5.0
#: For each run that counts for the cost, this many meet the adversary and count only if V grows.
ADVERSARIAL_SHARE = 0.25


class _Critic(nn.Module):
    """The cost of the rest of a run, as the robust gain's undisturbed cost to go times a learned factor.

    It knows how many steps are left. Where a disturbance keeps the state from dying away, the cost of an
    endless run is so large that it would hide what the horizon costs.
    """

    def __init__(self, certificate: Certificate, steps: int, seed: int) -> None:
        super().__init__()
        self._root, self._steps = torch.tensor(np.linalg.cholesky(cost_to_go(certificate))), steps
        with seeded(seed):
            self.factor = nn.Sequential(
                nn.Linear(len(self._root) + 1, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)
            ).double()

    def forward(self, x: Tensor, steps_left: Tensor) -> Tensor:
        length, direction = polar(x @ self._root)
        share = steps_left.clamp(min=1).double() / self._steps
        exponent: Tensor = self.factor(torch.hstack([2 * direction, 2 * share - 1]))
        return (share * length**2 * (CRITIC_BOUND * torch.tanh(exponent / CRITIC_BOUND)).exp())[:, 0]


def train(
    policy: Policy,
    simulator: Simulator,
    updates: int = UPDATES,
    runs: int = 64,
    learning_rate: float = 0.02,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> None:
    """Each update is a step of Adam on the next window of `runs` runs. `progress` gets the share done.

    The policy ends with the weights that did best on whole runs from starts that are set aside.
    """
    if updates < 0 or runs < 1:
        raise ModelError(f"Training needs at least 0 updates of at least 1 run, not {updates} of {runs}")
    rng, critic = np.random.default_rng(seed), _Critic(policy.certificate, simulator.steps, seed)
    improving = torch.optim.Adam(policy.parameters(), learning_rate, betas=(0.8, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(improving, updates)
    fitting = torch.optim.Adam(critic.parameters(), CRITIC_RATE, fused=True)
    attacked = round(ADVERSARIAL_SHARE * runs) if policy.safe_actions is not None else 0
    mixed = _with_adversary(simulator, policy.certificate, runs)
    x, set_aside = simulator.starts(runs + attacked, rng), simulator.starts(2 * runs, rng)
    steps, steps_left = min(WINDOW, simulator.steps), torch.full((len(x), 1), simulator.steps)
    clipping = _Clipping(cost_to_go(policy.certificate))
    best_cost, best_weights = np.inf, deepcopy(policy.state_dict())
    for update in range(1, updates + 1):
        window = mixed.run(lambda x: policy(clipping(x)), x, steps, held=True)
        log_costs = (window.costs + critic(window.states[-1], steps_left - steps))[:runs].log()
        if not log_costs.isfinite().all():
            raise SolveError(f"Training diverged at update {update}. Shorten the step")
        improving.zero_grad()
        torch.autograd.backward(_loss(policy, window, log_costs))
        nn.utils.clip_grad_norm_(policy.parameters(), 0.1)
        improving.step()
        schedule.step()
        for _ in range(CRITIC_STEPS):
            fitting.zero_grad()
            (critic(x, steps_left)[:runs].log() - log_costs.detach()).square().mean().backward()
            fitting.step()
        x, steps_left = _continued(window.states[-1].detach(), steps_left - steps, simulator, rng)
        if update % CHECK_EVERY == 0 or update == updates:
            with torch.no_grad():
                cost = simulator.run(policy, set_aside, held=True).costs.mean().item()
            if cost < best_cost:
                best_cost, best_weights = cost, deepcopy(policy.state_dict())
        if progress:
            progress(update / updates)
    policy.load_state_dict(best_weights)


def _with_adversary(simulator: Simulator, certificate: Certificate, runs: int) -> Simulator:
    """Return a copy in which any rows after the first `runs` meet the adversary."""
    ordinary, adversary = simulator.disturbance, Adversary(certificate)
    mixed = copy(simulator)
    mixed.disturbance = lambda x, u: torch.vstack(
        [ordinary(x[:runs], u[:runs]), adversary(x[runs:], u[runs:])]
    )
    return mixed


def _loss(policy: Policy, window: Rollout, log_costs: Tensor) -> Tensor:
    """Return a mean of the logarithmic costs, plus any growth of V in a policy that should have none."""
    # Weights in proportion to the costs would give the mean cost's gradient, which a few runs dominate.
    loss = (log_costs.detach() / 2).softmax(dim=0) @ log_costs
    if policy.safe_actions is None:
        return loss
    # The projection is for continuous feedback. A large action that is held for a step can still raise V.
    V = quadratic(window.states, torch.tensor(policy.certificate.P))
    return loss + V.log().diff(dim=0).relu().sum(dim=0).mean()


class _Clipping:
    """It returns the same states, and clips the outliers among the gradients that pass back through them."""

    def __init__(self, weight: Floats) -> None:
        self._of_states, self._of_gradients = torch.tensor(weight), torch.tensor(np.linalg.inv(weight))

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            x.register_hook(partial(self._clipped, x.detach()))  # type: ignore[no-untyped-call]
        return x

    def _clipped(self, x: Tensor, gradient: Tensor) -> Tensor:
        # The gradient of a logarithm is inversely proportional to the state's size.
        sizes = (quadratic(gradient, self._of_gradients) * quadratic(x, self._of_states)).sqrt()[:, None]
        return gradient * (OUTLIER * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1.0)


def _continued(
    x: Tensor, steps_left: Tensor, simulator: Simulator, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Start runs anew at their end, before they overflow or underflow, and at random, to keep them apart."""
    ended = torch.tensor(rng.random((len(x), 1)) < 2 * WINDOW / simulator.steps)
    ended |= (steps_left <= 0) | (polar(x)[0].log10().abs() > 9)
    return torch.where(ended, simulator.starts(len(x), rng), x), steps_left.masked_fill(
        ended, simulator.steps
    )
