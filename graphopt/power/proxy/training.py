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
from ...solvers.convex import boxed
from ..case import Case
from ..opf import OPF
from ..sampling import sample_loads
from . import kernels
from .division import division_at
from .guess import UNIT, Guess
from .problem import ProxyProblem
from .proxy import Proxy, default_solver, usable_device

#: Adam's largest learning rate. The network's inputs and outputs are scaled, so one serves all cases.
_RATE = 3e-3
#: The rate rises over this share of the training.
_WARM_UP = 0.05
#: A step has this many samples.
_BATCH = 64
#: With more buses than this its time goes by the samples,
_LARGE_CASE = 300
#: so more steps on this many learn faster.
_SMALL_BATCH = 16
#: The weights that read the loads have the full rate up to so many loads.
_MOST_INPUTS = 200
#: They bring the benchmarks' small cases within 0.1% of the optimum.
_DEFAULT_STEPS = 2000
#: A step's work grows with the buses. This many buses times steps take one to five minutes on one core.
_DEFAULT_BUS_STEPS = 300_000
#: Training is unstable if the cost's curvature is many times the weight of a correction.
_STIFFNESS = 4.0
#: Every so many steps, four batches of loads are tried and, if they can be served, put to use.
_STEPS_BETWEEN_TRIALS = 16
#: The trials of the default steps reach fewer loads than this.
_MOST_SAMPLES = 50_000
#: Of samples times buses, which bounds the memory of the loads that are drawn.
_MOST_NUMBERS = 20_000_000


class TrainingProgress(NamedTuple):
    """What the callback of `train` is told after each step."""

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
    """Train a proxy for a case's optimal power flow, with no solved examples.

    The solver runs once, for the mean loads. Loads for which no feasible answer is found are left out.

    Args:
        case: A `Case`, or the path of a MATPOWER file.
        loads: Pd and Qd by (sample, bus). By default `sample_loads` draws them.
        spread, power_factor: As for `sample_loads`.
        steps: Of Adam, on 64 samples each, or 16 past 300 buses. By default 2,000, or fewer past 150 buses.
        time_limit: In seconds. If the steps would take longer, the learning rate falls sooner.
        width: Of the two hidden layers.
        seed: Of the loads, the first weights and the batches.
        device: Where PyTorch runs the network.
        callback: Called after each step. If it returns True, training stops there.

    Raises:
        ModelError: If an argument is out of range, or the device cannot be used.
        SolveError: If neither the mean loads nor the case's own can be served, or no training load can.
    """
    time_limit = math.inf if time_limit is None else time_limit
    if not ((steps is None or steps >= 0) and width > 0 and time_limit > 0 and seed >= 0):
        raise ModelError("The width and the time limit must be above 0, and the steps and the seed not below")
    opf = OPF(case)
    # Python rounds differently, and a seed should give one proxy whatever was in the cache.
    for kernel in *kernels.ALL, boxed.project_each:
        kernel.ready()
    n_buses = len(opf.network.buses)
    batch = _BATCH if n_buses <= _LARGE_CASE else _SMALL_BATCH
    if steps is None:
        steps = min(_DEFAULT_STEPS, math.ceil(_DEFAULT_BUS_STEPS / n_buses))
    problem, rng = ProxyProblem(opf.network, usable_device(device)), np.random.default_rng(seed)
    if loads is None:
        count = min(_MOST_SAMPLES, _MOST_NUMBERS // n_buses, 16 * max(steps, _BATCH))
        loads = sample_loads(opf.network, count, spread, power_factor, seed)
    samples = rng.permutation(problem.loads(*loads))
    start, price = _anchor(opf, problem, samples)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        proxy = Proxy(problem, _first_guess(problem, samples, start, width))
    guess, layer = proxy.guess, proxy.layer
    weight = max(price * problem.power_scale(start), _curvature(proxy) / _STIFFNESS)
    _start_pull(proxy, weight)
    pool, optimiser = _Pool(proxy, samples, 4 * batch), _optimiser(guess)
    began, share = time.monotonic(), 0.0
    for step in range(1, steps + 1):
        x = pool.draw(rng, batch)
        with torch.enable_grad():
            z, pull = guess(x)
            losses = layer.loss(problem.cost, z, x, weight, pull=pull)
            optimiser.zero_grad()
            (losses.mean() / weight).backward()  # type: ignore[no-untyped-call]
        if torch.nn.utils.clip_grad_norm_(guess.parameters(), 1.0).isfinite():
            rising, falling = (share + 1 / steps) / _WARM_UP, (1 + math.cos(math.pi * share)) / 2
            for group in optimiser.param_groups:
                group["lr"] = group["most_lr"] * min(rising, falling)
            optimiser.step()
        if step % _STEPS_BETWEEN_TRIALS == 0:
            pool.try_more()
        seconds = time.monotonic() - began
        share = min(1.0, max(step / steps, seconds / time_limit))
        if (callback and callback(TrainingProgress(step, share, seconds, *pool.latest))) or share == 1:
            break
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
    division, deviations = division_at(problem, start), samples.std(axis=0)
    given = division.scale > 0
    guess = Guess(2 * n, width, len(start), int(given.sum()))
    varying = deviations > 1e-9
    typical = np.sqrt(np.square(deviations).sum() / max(1, varying.sum()))
    # Small loads matter less than large ones, but more than in proportion.
    gain = varying / np.maximum(np.sqrt(deviations * typical), 1e-9)
    ranges = {"mean": samples.mean(axis=0), "least": samples.min(axis=0), "most": samples.max(axis=0)}
    for name, values in (ranges | {"gain": gain, "start": start} | division._asdict()).items():
        getattr(guess, name).copy_(torch.from_numpy(values))
    real = slice(2 * n, 2 * n + n_units)
    shares = (start[real] - problem.bounds[0, real].clip(min=0)).clip(min=1e-9)[:, None] * (
        network.islands[network.source_buses, None] == network.islands
    )
    shares[len(network.generators) :] = 0.0  # The flow of a DC line is no share of the load.
    slopes = shares / shares.sum(axis=0).clip(min=1e-300) * varying[:n] / gain[:n].clip(min=1e-9)
    for weights in guess.linear.weight, guess.head.weight, guess.head.bias:
        weights.zero_()
    rows, chosen = np.cumsum(given)[real] - 1, given[real]
    guess.linear.weight[rows[chosen], :n] = torch.from_numpy(
        slopes[chosen] / (UNIT * division.scale[real][chosen, None])
    ).float()
    return guess


@torch.enable_grad()
def _cost_slopes(proxy: Proxy, z: Tensor) -> Tensor:
    """Return the cost's slopes by each partial answer at the mean loads, in the units of a correction."""
    x, z = proxy.guess.mean.expand(len(z), -1), z.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(proxy.problem.cost(proxy.layer.complete(z, x), x).sum(), z)
    return slopes * z.new_tensor(proxy.layer.scale)


@torch.no_grad()
def _start_pull(proxy: Proxy, weight: float) -> None:
    """Make it a step down the slope at the mean loads. The correction then redispatches by merit at once."""
    guess, partial = proxy.guess, proxy.layer.partial
    guess.head.bias[len(partial) :] = -_cost_slopes(proxy, guess.start[None, partial])[0] / weight / UNIT


def _optimiser(guess: Guess) -> torch.optim.Adam:
    """Adam moves every weight by about its rate, so those that read many loads must have a smaller one."""
    reading = [guess.first.weight, guess.linear.weight]
    others = [guess.first.bias, *guess.second.parameters(), *guess.head.parameters()]
    slower = _RATE * _MOST_INPUTS / max(int(guess.gain.count_nonzero()), _MOST_INPUTS)
    groups = [{"params": reading, "most_lr": slower}, {"params": others, "most_lr": _RATE}]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


def _curvature(proxy: Proxy) -> float:
    """The cost's largest near the start, in the units of a correction, by the power method on its slopes."""
    layer, guess = proxy.layer, proxy.guess
    scale = guess.start.new_tensor(layer.scale)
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
        slopes = _cost_slopes(proxy, torch.stack([centre + shift, centre - shift]))
        direction = (slopes[0] - slopes[1]) / 0.2 * layer.solved.all()
    return float(direction.norm())


class _Pool:
    """The training loads. Those that cannot be served have long corrections, which would drown the rest."""

    def __init__(self, proxy: Proxy, samples: Floats, per_trial: int) -> None:
        self._proxy, self._samples, self._per_trial, self._tried = proxy, samples, per_trial, 0
        self._usable, self.latest = np.zeros(len(samples), bool), (0.0, math.nan)
        while not self._usable.any():
            if self._tried >= min(len(samples), 4 * per_trial):
                raise SolveError(
                    f"No feasible dispatch was found for any of {min(self._tried, len(samples))} training "
                    "loads. Try loads that are nearer to the case's own"
                )
            self.try_more()

    def try_more(self) -> None:
        proxy, count = self._proxy, len(self._samples)
        chosen = np.unique((self._tried + np.arange(self._per_trial)) % count)
        self._tried += self._per_trial
        passed, costs = [], []
        for x in proxy.pieces(self._samples[chosen]):
            costs.append(proxy.problem.cost(proxy.answer(x), x)[proxy.layer.feasible])
            passed.append(proxy.layer.feasible)
        self._usable[chosen] |= (feasible := torch.cat(passed).cpu().numpy())
        self.latest = float(feasible.mean()), float(torch.cat(costs).mean())

    def draw(self, rng: np.random.Generator, count: int) -> Tensor:
        chosen = rng.choice(np.flatnonzero(self._usable), count)
        return torch.as_tensor(self._samples[chosen], device=self._proxy.problem.device)
