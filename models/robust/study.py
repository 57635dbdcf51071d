"""The projected networks beside their rivals, under ordinary and adversarial disturbances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from graphopt import ModelError

from .certificate import Certificate
from .disturbances import Adversary, Ordinary
from .policy import Policy
from .ppo import PPO_STEPS, train_ppo
from .safety import decay_rates, sample_states
from .simulation import Simulator
from .synthesis import lqr_gain
from .system import Floats
from .tensors import Controller, quadratic
from .training import UPDATES, train

ROBUST_LQR = "robust LQR"


@dataclass(frozen=True)
class Outcome:
    """How one controller does under one disturbance."""

    cost: float  # the mean over the starts
    growth: Floats  # by time, the largest V/V(0) among the starts


@dataclass(frozen=True)
class Score:
    """A score says how one controller does under both disturbances, and whether it meets the certificate."""

    controller: Controller
    ordinary: Outcome
    adversarial: Outcome
    least_rate: float  # of −V̇/V under the worst disturbance, over the sampled states
    violations: int  # the sampled states where that is not at least α


def score(
    controller: Controller,
    certificate: Certificate,
    ordinary: Simulator,
    starts: int = 1000,
    states: int = 100_000,
    seed: int = 0,
) -> Score:
    """Simulate the controller from starts that training has not seen, and test V̇ ≤ −αV."""
    system, P = certificate.system, torch.tensor(certificate.P)
    x = ordinary.starts(starts, np.random.default_rng(seed).spawn(1)[0])

    def outcome(simulator: Simulator) -> Outcome:
        with torch.no_grad():
            rollout = simulator.run(controller, x)
        V = quadratic(rollout.states, P)
        # NaN comes only from a run that has overflowed.
        cost, growth = (a.nan_to_num(np.inf, np.inf) for a in (rollout.costs.mean(), (V / V[0]).amax(1)))
        return Outcome(cost.item(), growth.numpy())

    adversarial = Simulator(system, Adversary(certificate), ordinary.step, ordinary.step * ordinary.steps)
    rates = decay_rates(certificate, controller, sample_states(certificate, states, seed))
    violations = len(rates) - int((rates >= system.alpha).sum())
    return Score(controller, outcome(ordinary), outcome(adversarial), rates.min().item(), violations)


def compare(
    certificate: Certificate,
    updates: int = UPDATES,
    ppo_steps: int = PPO_STEPS,
    step: float = 0.01,
    horizon: float = 2.0,
    starts: int = 1000,
    states: int = 100_000,
    seed: int = 0,
    progress: Callable[[str, float], None] = lambda stage, share: None,
) -> dict[str, Score]:
    """Train and score every controller. `updates=0` or `ppo_steps=0` leaves that training out."""
    system = certificate.system
    simulator = Simulator(system, Ordinary(system, seed), step, horizon)
    _check_step(certificate, step)
    controllers: dict[str, Controller] = {
        "LQR": linear(lqr_gain(system)),
        ROBUST_LQR: linear(certificate.K),
        "projected, untrained": Policy(certificate, seed=seed),
    }
    if updates:
        for name, project in ("unprojected network", False), ("projected network", True):
            controllers[name] = policy = Policy(certificate, project=project, seed=seed)
            train(policy, simulator, updates, seed=seed, progress=partial(progress, name))
    if ppo_steps:
        name = "projected PPO"
        controllers[name] = train_ppo(certificate, simulator, ppo_steps, seed, partial(progress, name))
    scores = {}
    for name, controller in controllers.items():
        scores[name] = score(controller, certificate, simulator, starts, states, seed)
        progress("scoring", len(scores) / len(controllers))
    return scores


def linear(gain: Floats) -> Controller:
    return partial(torch.nn.functional.linear, weight=torch.tensor(gain))


def _check_step(certificate: Certificate, step: float) -> None:
    system, K = certificate.system, certificate.K
    fastest = abs(np.linalg.eigvals(system.A + system.B @ K)).max()
    fastest = max(fastest, abs(np.linalg.eigvals(system.A)).max())
    if step * fastest > 1:
        raise ModelError(
            f"A step of {step:g} s is too long for a loop whose fastest mode is {fastest:.3g} a second. "
            f"Try a step of {0.1 / fastest:.1g} and a horizon of a few hundred steps"
        )
