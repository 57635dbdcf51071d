"""Train on the earlier days, and compare the forecasters by what their schedules cost on the later ones."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from graphopt import ModelError

from .days import HOURS, LONGEST_FILLED_GAP, Days, Floats
from .features import YESTERDAYS_LOAD, features
from .network import Forecaster, SigmaNetwork, hourly_conditions
from .scheduling import Market, Scheduler
from .training import (
    FOLDS,
    LIKELIHOOD_RATE,
    TASK_RATE,
    Examples,
    cross_fit,
    fit_sigma,
    negative_log_likelihood,
)

METHODS = ("Squared error", "Squared error, calibrated σ", "Likelihood", "Task cost")
SQUARED_ERROR, CALIBRATED, LIKELIHOOD, TASK = METHODS
#: Of the days, from the first on. The later ones test, as new days would.
TRAINING_SHARE = 0.8
#: With fewer, one of the five folds of whole weeks would be all but empty.
FEWEST_TRAINING_DAYS = 30
#: The mean load of the PJM data, for which the default prices and ramp limit were chosen.
MEAN_LOAD = 1.67
FITS = FOLDS + 2  # for each seed: the means, and σ for the likelihood and for the task


@dataclass(frozen=True)
class Plans:
    """One method's forecasts and schedules, by seed, day and hour, in the data's unit of load."""

    mean: Floats
    sigma: Floats
    schedule: Floats


@dataclass(frozen=True)
class Comparison:
    """Plans for each later day whose features are known. Those whose load is known too are the test days."""

    source: str
    seeds: list[int]
    market: Market
    unit: float
    training_dates: pd.DatetimeIndex
    dates: pd.DatetimeIndex
    load: Floats
    plans: dict[str, Plans]

    @property
    def tested(self) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(self.load).any(axis=1))

    def hourly_cost(self, method: str) -> Floats:
        """The mean over the test days, by seed and hour."""
        schedule, load = self.plans[method].schedule[:, self.tested], self.load[self.tested]
        cost = self.market.cost(torch.tensor(schedule / self.unit), torch.tensor(load / self.unit))
        return cost.mean(dim=1).numpy()

    def scores(self) -> pd.DataFrame:
        """By method and seed: a test day's cost, the forecast's RMS error, and the share of hours short."""
        load = self.load[self.tested]
        tables = {
            method: pd.DataFrame(
                {
                    "cost": self.hourly_cost(method).sum(axis=1),
                    "rmse": np.sqrt(np.square(plans.mean[:, self.tested] - load).mean(axis=(1, 2))),
                    "short": (plans.schedule[:, self.tested] < load).mean(axis=(1, 2)),
                },
                self.seeds,
            )
            for method, plans in self.plans.items()
        }
        return pd.concat(tables, names=["method", "seed"])

    def saving(self, method: str = TASK, against: str = SQUARED_ERROR) -> float:
        return float(1 - self.hourly_cost(method).mean() / self.hourly_cost(against).mean())

    def schedules(self) -> pd.DataFrame:
        """The first seed's plans beside the load, by method, date and hour."""
        index = pd.MultiIndex.from_product([self.dates, range(HOURS)], names=["date", "hour"])
        tables = {
            method: pd.DataFrame({name: values[0].ravel() for name, values in vars(plans).items()}, index)
            for method, plans in self.plans.items()
        }
        return pd.concat(tables, names=["method"]).assign(load=np.tile(self.load.ravel(), len(tables)))


def compare(
    days: Days,
    *,
    seeds: Iterable[int] = (0,),
    test_from: date | None = None,
    market: Market | None = None,
    unit: float | None = None,
    holidays: Collection[date] | None = None,
    steps: int = 300,
    advance: Callable[[int], None] = lambda steps: None,
) -> Comparison:
    """The days before `test_from` train; by default the first 80%.

    `market` measures load in multiples of `unit`, which by default brings the mean load to about 1.67.
    `advance` is told of the steps as they are taken: `FITS` × `steps` for each seed.
    """
    seeds, scheduler = list(seeds), Scheduler(market)
    if steps < 1 or not seeds or not all(0 <= seed < 2**63 for seed in seeds):
        raise ModelError("At least one step and one seed are needed, and seeds must be from 0 to 2⁶³ − 1")
    inputs = features(days, holidays)
    training, later = _split(days, inputs, test_from)
    unit = _unit(days) if unit is None else unit
    if not 0 < unit < math.inf:
        raise ModelError(f"The unit of load must be finite and positive, not {unit}. Is the load all zero?")
    inputs[:, YESTERDAYS_LOAD] /= unit
    known, load = (torch.tensor(values, dtype=torch.float32) for values in (inputs, days.load / unit))
    runs: dict[str, list[Floats]] = {method: [] for method in METHODS}
    for seed in seeds:
        models = train(Examples(known[training], load[training]), scheduler, seed, steps, advance)
        for method, model in models.items():
            with torch.no_grad():
                mean, sigma = (part.double() for part in model.eval()(known[later]))
                runs[method].append(torch.stack([mean, sigma, scheduler(mean, sigma)]).numpy())
    plans = {method: Plans(*unit * np.stack(found, axis=1)) for method, found in runs.items()}
    dates = days.dates[training], days.dates[later]
    return Comparison(days.source, seeds, scheduler.market, unit, *dates, days.load[later], plans)


def train(
    examples: Examples, scheduler: Scheduler, seed: int, steps: int, advance: Callable[[int], None]
) -> dict[str, Forecaster]:
    """Return a forecaster for each method. They share their mean, so that they differ in σ alone."""

    def cost(mean: Tensor, sigma: Tensor, load: Tensor) -> Tensor:
        return scheduler.market.cost(scheduler(mean, sigma), load)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        networks, unseen = cross_fit(examples, steps, advance)
        conditions, load = hourly_conditions(examples.features, unseen), examples.load
        calibrated = SigmaNetwork(conditions, load - unseen)
        with torch.no_grad():
            fitted, _ = Forecaster(networks, calibrated)(examples.features)
        data = conditions, unseen, load
        likely = fit_sigma(calibrated, *data, negative_log_likelihood, LIKELIHOOD_RATE, steps, advance)
        sigmas = {
            SQUARED_ERROR: SigmaNetwork(conditions, load - fitted),
            CALIBRATED: calibrated,
            LIKELIHOOD: likely,
            TASK: fit_sigma(likely, *data, cost, TASK_RATE, steps, advance),
        }
    return {method: Forecaster(networks, sigma) for method, sigma in sigmas.items()}


def _split(days: Days, inputs: Floats, test_from: date | None) -> tuple[list[int], list[int]]:
    """The rows of the training days, and of the later days that can be forecast."""
    forecastable = ~np.isnan(inputs.sum(axis=1))
    complete = np.flatnonzero(forecastable & ~np.isnan(days.load).any(axis=1))
    if TRAINING_SHARE * len(complete) < FEWEST_TRAINING_DAYS:
        raise ModelError(
            f"{days.source}: only {len(complete)} of {len(days.dates)} days can be used, and "
            f"{math.ceil(FEWEST_TRAINING_DAYS / TRAINING_SHARE)} are needed. A day and the day before must "
            f"have load and temperature with no gap longer than {LONGEST_FILLED_GAP} hours"
        )
    if test_from is None:
        first = complete[int(TRAINING_SHARE * len(complete))]
    else:
        first = (days.dates.date < pd.Timestamp(test_from).date()).sum()
    training = complete[complete < first]
    if not FEWEST_TRAINING_DAYS <= len(training) < len(complete):
        raise ModelError(
            f"Testing from {test_from} leaves {len(training)} days to train on and "
            f"{len(complete) - len(training)} to test on. At least {FEWEST_TRAINING_DAYS} and 1 are needed"
        )
    return training.tolist(), (first + np.flatnonzero(forecastable[first:])).tolist()


def _unit(days: Days) -> float:
    """Two digits keep it round, and leave the PJM data as they are."""
    return float(f"{np.nanmean(np.abs(days.load)) / MEAN_LOAD:.2g}")
