"""Training a proxy with no labels."""

import math
import time
from collections.abc import Callable
from os import PathLike
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...errors import ModelError, SolveError
from ...solvers.arrays import Floats
from ..case import Case
from ..opf import OPF
from ..sampling import sample_loads
from .guess import Guess
from .problem import ProxyProblem
from .proxy import Proxy, default_solver, usable_device

_BATCH, _RATE, _WARM_UP = 64, 3e-3, 0.05
_DEFAULT_STEPS = 2000
#: A step's work grows with the buses. This many buses times steps take about ten minutes on one core.
_DEFAULT_BUS_STEPS = 1_300_000
#: Training is unstable if the cost's curvature is many times the weight of a correction.
_STIFFNESS = 4.0
#: Every so many steps, four batches of loads are tried and, if they can be served, put to use.
_STEPS_BETWEEN_TRIALS = 16
_MOST_SAMPLES, _MOST_NUMBERS = 50_000, 20_000_000


class TrainingProgress(NamedTuple):
    step: int
    #: Of the training, from 0 to 1.
    share: float
    seconds: float
    #: Among the loads that were tried last: the share of feasible answers, and their mean cost in $/h.
    feasible: float
    cost: float


def train(
    case: Case | str | PathLike[str],
    loads: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    spread: float = 0.2,
    power_factor: float | None = None,
    steps: int | None = None,
    time_limit: float | None = None,
    width: int = 200,
    seed: int = 0,
    device: str | torch.device = "cpu",
    callback: Callable[[TrainingProgress], bool | None] | None = None,
) -> Proxy:
    """The solver runs once, for the mean loads. Loads for which no feasible answer is found are left out.

    Args:
        loads: Pd and Qd by (sample, bus). By default `sample_loads` draws them.
        spread, power_factor: As for `sample_loads`.
        steps: Of Adam, on 64 samples each. By default 2,000, or fewer for a case of over 650 buses.
        time_limit: In seconds. If the steps would take longer, the learning rate falls sooner.
        width: Of the two hidden layers.
        callback: Called after each step. If it returns True, training stops there.
    """
    time_limit = math.inf if time_limit is None else time_limit
    if not ((steps is None or steps >= 0) and width > 0 and time_limit > 0 and seed >= 0):
        raise ModelError("The width and the time limit must be above 0, and the steps and the seed not below")
    opf = OPF(case)
    if steps is None:
        steps = min(_DEFAULT_STEPS, math.ceil(_DEFAULT_BUS_STEPS / len(opf.network.buses)))
    problem, rng = ProxyProblem(opf.network, usable_device(device)), np.random.default_rng(seed)
    if loads is None:
        count = min(_MOST_SAMPLES, _MOST_NUMBERS // problem.sizes[0], 16 * max(steps, _BATCH))
        loads = sample_loads(opf.network, count, spread, power_factor, seed)
    samples = rng.permutation(problem.loads(*loads))
    start, price = _anchor(opf, problem, samples)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        proxy = Proxy(problem, _first_guess(problem, samples, start, width))
    pool, guess, layer = _Pool(proxy, samples), proxy.guess, proxy.layer
    weight = max(price * problem.power_scale(start), _curvature(proxy) / _STIFFNESS)
    optimiser = torch.optim.Adam(guess.parameters(), betas=(0.9, 0.99), fused=True)
    began, share = time.monotonic(), 0.0
    for step in range(1, steps + 1):
        x = pool.draw(rng, _BATCH)
        with torch.enable_grad():
            losses = layer.loss(problem.cost, guess(x)[:, layer.partial], x, weight)
            optimiser.zero_grad()
            (losses.mean() / weight).backward()  # type: ignore[no-untyped-call]
        if torch.nn.utils.clip_grad_norm_(guess.parameters(), 1.0).isfinite():
            rising, falling = (share + 1 / steps) / _WARM_UP, (1 + math.cos(math.pi * share)) / 2
            optimiser.param_groups[0]["lr"] = _RATE * min(rising, falling)
            optimiser.step()
        if step % _STEPS_BETWEEN_TRIALS == 0:
            pool.try_more()
        seconds = time.monotonic() - began
        share = min(1.0, max(step / steps, seconds / time_limit))
        if (callback and callback(TrainingProgress(step, share, seconds, *pool.latest))) or share == 1:
            break
    _fit_starts(proxy, pool.draw(rng, min(4096, 2 * _BATCH * max(steps, 1))))
    return proxy


def _anchor(opf: OPF, problem: ProxyProblem, samples: Floats) -> tuple[Floats, float]:
    """The optimum of the mean loads, or else of the case's, and its typical price of 1 per unit."""
    base, own = opf.case.base_mva, opf.network.buses[["Pd", "Qd"]].to_numpy().T
    try:
        opf.set_loads(*base * samples.mean(axis=0).reshape(2, -1))
        result = opf.solve(default_solver())
    except SolveError as first:
        if first.solution is not None and first.solution.status == "interrupted":
            raise
        opf.set_loads(*own)
        try:
            result = opf.solve(default_solver())
        except SolveError as error:
            raise SolveError(f"Neither the mean loads nor the case's own could be served. {error}") from None
    return problem.y_of(result.point), base * max(float(result.buses["price"].abs().median()), 1e-3)


@torch.no_grad()
def _first_guess(problem: ProxyProblem, samples: Floats, start: Floats, width: int) -> Guess:
    """It holds the voltages, and shares each island's change of load among its generators by their output."""
    network, (n, _, n_units, _) = problem.network, problem.sizes
    guess, deviations = Guess(2 * n, width, len(start)), samples.std(axis=0)
    varying = deviations > 1e-9
    typical = np.sqrt(np.square(deviations).sum() / max(1, varying.sum()))
    # Small loads matter less than large ones, but more than in proportion.
    gain = varying / np.maximum(np.sqrt(deviations * typical), 1e-9)
    units = np.repeat([0.1, 0.015, *[0.3 * problem.power_scale(start)] * 2], problem.sizes)
    ranges = {"mean": samples.mean(axis=0), "least": samples.min(axis=0), "most": samples.max(axis=0)}
    for name, values in (ranges | {"gain": gain, "start": start, "units": units}).items():
        getattr(guess, name).copy_(torch.from_numpy(values))
    real = slice(2 * n, 2 * n + n_units)
    shares = (start[real] - problem.bounds[0, real].clip(min=0)).clip(min=1e-9)[:, None] * (
        network.islands[network.source_buses, None] == network.islands
    )
    shares[len(network.generators) :] = 0.0  # The flow of a DC line is no share of the load.
    slopes = shares / shares.sum(axis=0).clip(min=1e-300) * varying[:n] / gain[:n].clip(min=1e-9)
    guess.head.weight.zero_()
    guess.head.bias.zero_()
    guess.head.weight[real, :n] = torch.from_numpy(slopes / units[real, None])
    return guess


@torch.enable_grad()
def _curvature(proxy: Proxy) -> float:
    """The cost's largest near the start, in the units of a correction, by the power method on its slopes."""
    layer, guess = proxy.layer, proxy.guess
    scale, x = guess.start.new_tensor(layer.scale), guess.mean.expand(2, -1)
    lower, upper = guess.start.new_tensor(proxy.problem.bounds[:, layer.partial])
    # Clipping would hide the slopes of variables that are at their bounds.
    margin = torch.minimum(0.03 * scale, (upper - lower) / 2)
    centre, direction = (
        guess.start[layer.partial].clamp(lower + margin, upper - margin),
        margin.cumsum(0).sin(),
    )
    for _ in range(8):
        # A shorter one would take the corner of a piecewise-linear cost for a huge curvature.
        shift = 0.1 * scale * torch.nn.functional.normalize(direction, dim=0)
        y = layer.complete(z := torch.stack([centre + shift, centre - shift]).requires_grad_(), x)
        (slopes,) = torch.autograd.grad(proxy.problem.cost(y, x).sum(), z)
        direction = scale * (slopes[0] - slopes[1]) / 0.2 * layer.solved.all()
    return float(direction.norm())


class _Pool:
    """The training loads. Those that cannot be served have long corrections, which would drown the rest."""

    def __init__(self, proxy: Proxy, samples: Floats) -> None:
        self._proxy, self._samples, self._tried = proxy, samples, 0
        self._usable, self.latest = np.zeros(len(samples), bool), (0.0, math.nan)
        while not self._usable.any():
            if self._tried >= min(len(samples), 16 * _BATCH):
                raise SolveError(
                    f"No feasible dispatch was found for any of {min(self._tried, len(samples))} training "
                    "loads. Try loads that are nearer to the case's own"
                )
            self.try_more()

    def try_more(self) -> None:
        proxy, count = self._proxy, len(self._samples)
        chosen = np.unique((self._tried + np.arange(4 * _BATCH)) % count)
        self._tried += 4 * _BATCH
        passed, costs = [], []
        for x in proxy.pieces(self._samples[chosen]):
            costs.append(proxy.problem.cost(proxy.answer(x), x)[proxy.layer.feasible])
            passed.append(proxy.layer.feasible)
        self._usable[chosen] |= (feasible := torch.cat(passed).cpu().numpy())
        self.latest = float(feasible.mean()), float(torch.cat(costs).mean())

    def draw(self, rng: np.random.Generator, count: int) -> Tensor:
        chosen = rng.choice(np.flatnonzero(self._usable), count)
        return torch.as_tensor(self._samples[chosen], device=self._proxy.problem.device)


@torch.no_grad()
def _fit_starts(proxy: Proxy, x: Tensor) -> None:
    """Fit the outputs that only start Newton's method to its results, which saves it half its steps."""
    guess, layer, features, targets = proxy.guess, proxy.layer, [], []
    for piece in proxy.pieces(x.cpu().numpy()):
        y = layer.complete(guess(piece)[:, layer.partial], piece)
        features.append(guess.features(piece)[layer.solved])
        targets.append(((y - guess.start) / guess.units)[layer.solved])
    inputs = torch.nn.functional.pad(torch.vstack(features).double(), (0, 1), value=1.0)
    ridge = 1e-2 * torch.eye(inputs.shape[1], dtype=inputs.dtype, device=inputs.device)
    fitted = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ torch.vstack(targets)).T.float()
    rest = np.setdiff1d(np.arange(len(fitted)), layer.partial)
    guess.head.weight[rest], guess.head.bias[rest] = fitted[rest, :-1], fitted[rest, -1]
