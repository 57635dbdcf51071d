"""Scenarios of load and renewable output."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr

from ...errors import ModelError
from ...io.labels import Labelled
from ...solvers.arrays import Floats
from ..loads import LIMITS
from ..network import PowerNetwork
from ..sampling import sample_loads

#: Probabilities may miss a sum of 1 by this much, as rounded ones do.
_ROUNDING = 0.011
#: Between the normal variables from which any two renewable outputs are drawn.
_CORRELATION = 0.5


@dataclass(frozen=True, eq=False)
class PowerScenarios:
    """The loads and the renewable outputs that may come, for a `StochasticOPF`.

    Each array has a row for each scenario. Labelled data goes by its labels.
    """

    #: In MW and MVAr, with a column for each bus in service. With no Qd, each load keeps its power factor.
    Pd: ArrayLike
    Qd: ArrayLike | None = None
    #: For each renewable generator, by its row in the case, the MW that it could give.
    available: Mapping[int, ArrayLike] | pd.DataFrame | None = None
    #: They are equal by default.
    probabilities: ArrayLike | None = None
    #: By default the labels of Pd's rows, or else numbers from 1.
    names: Sequence[Any] | None = None


class ScenarioArrays(NamedTuple):
    """Scenarios that have been checked, in the order of a network's buses."""

    names: pd.Index
    probabilities: Floats
    Pd: Floats
    Qd: Floats
    #: With a column for each renewable generator in service.
    available: pd.DataFrame

    def mean(self) -> ScenarioArrays:
        """Return the one scenario of their expected values."""
        return self._mixed(self.probabilities[None], ["mean"])

    def alike(self, count: int, seed: int) -> ScenarioArrays:
        """Draw normal scenarios with the same mean and covariance, cut off at each quantity's range here."""
        draws = np.random.default_rng(seed).normal(size=(count, len(self.names))) * np.sqrt(
            self.probabilities
        )
        weights = draws + (1 - draws.sum(axis=1, keepdims=True)) * self.probabilities
        return self._mixed(weights, range(1, count + 1))

    def _mixed(self, weights: Floats, names: Iterable[Any]) -> ScenarioArrays:
        Pd, Qd, available = (
            np.clip(weights @ rows, rows.min(axis=0), rows.max(axis=0))
            for rows in (self.Pd, self.Qd, self.available.to_numpy())
        )
        index, equal = pd.Index(list(names), name="scenario"), np.full(len(weights), 1 / len(weights))
        return ScenarioArrays(index, equal, Pd, Qd, pd.DataFrame(available, columns=self.available.columns))


def arrays_of(scenarios: PowerScenarios, network: PowerNetwork) -> ScenarioArrays:
    """Return the scenarios in the network's order, or raise an error that names what is wrong with them."""
    if not isinstance(scenarios, PowerScenarios):
        raise ModelError(f"The scenarios must be a file or a PowerScenarios, not {type(scenarios).__name__}")
    buses = network.buses.index.tolist()
    axes = Labelled.by_column(scenarios.Pd, "Pd", buses).axes
    labels = axes[0] if len(axes) == 2 else None
    Pd, Qd = network.loads_in_order(scenarios.Pd, scenarios.Pd if scenarios.Qd is None else scenarios.Qd)
    count = len(Pd) if np.ndim(Pd) == 2 else 0
    if not count:
        raise ModelError(f"Pd needs a row for each scenario, and a column for each of {len(buses)} buses")
    Pd, Qd = _finite("Pd", Pd, count, len(buses)), _finite("Qd", Qd, count, len(buses))
    names = scenarios.names
    if names is None:
        names = labels if isinstance(labels, list) else range(1, count + 1)
    if len(set(names)) != count or len(names) != count:
        raise ModelError(f"The {count} scenarios need as many different names")

    def column(what: str, given: Any) -> Floats:
        values = _finite(what, Labelled.of(given, what).ordered(what, labels or list(names)).values, count)
        if (values < 0).any():
            raise ModelError(f"{what} is negative in the scenario {names[int(values.argmin())]}")
        return values

    available = {}
    for number, given in ({} if scenarios.available is None else scenarios.available).items():
        if number not in network.generators.index:
            raise ModelError(
                f"{network.case.name} has no generator {number} in service. They go by their rows"
            )
        available[int(number)] = column(f"The available power of generator {number}", given)  # type: ignore[call-overload]
    probabilities = np.full(count, 1 / count)
    if scenarios.probabilities is not None:
        probabilities = column("A probability", scenarios.probabilities)
        if abs(probabilities.sum() - 1) > _ROUNDING:
            raise ModelError(f"The probabilities add up to {probabilities.sum():g}, and not to 1")
    return ScenarioArrays(
        pd.Index(list(names), name="scenario", tupleize_cols=False),
        probabilities / probabilities.sum(),
        Pd,
        network.following_reactive_loads(Pd) if scenarios.Qd is None else Qd,
        pd.DataFrame(available, range(count), dtype=float).sort_index(axis=1),
    )


def _finite(what: str, given: Any, *shape: int) -> Floats:
    try:
        values = np.array(given, float)
    except TypeError, ValueError:
        raise ModelError(f"{what} is not an array of numbers") from None
    if values.shape != shape or not np.isfinite(values).all():
        raise ModelError(f"{what} must be finite numbers of the shape {shape}, with a row for each scenario")
    return values


def sample_scenarios(
    network: PowerNetwork, count: int, spread: float = 0.1, renewables: Iterable[int] = (), seed: int = 0
) -> PowerScenarios:
    """Draw equally likely scenarios around a case.

    Args:
        network: The network, such as an `OPF`'s `network`.
        count: The number of scenarios.
        spread: Each load lies within this share of the case's, as for `sample_loads`.
        renewables: Generators, by their rows in the case. Each can give between 0 and its Pmax, uniformly,
            and they tend to be high or low together.
        seed: The same seed gives the same scenarios.

    Raises:
        ModelError: If a number is out of range, or a renewable generator is unknown or has no finite Pmax.
    """
    if not isinstance(count, Integral) or not 1 <= count <= LIMITS.cells // len(network.buses):
        raise ModelError(
            f"The number of scenarios must be from 1 to {LIMITS.cells // len(network.buses):,}, not {count!r}"
        )
    numbers, random = list(renewables), np.random.default_rng([seed, 1])
    capacities = network.generators["Pmax"].reindex(numbers)
    for number in capacities.index[~capacities.between(0, np.inf, "left")]:
        raise ModelError(f"{network.case.name} has no generator {number} in service with a finite Pmax")
    normal = np.sqrt(_CORRELATION) * random.normal(size=count)
    normal = normal + np.sqrt(1 - _CORRELATION) * random.normal(size=(len(numbers), count))
    available = dict(zip(numbers, capacities.to_numpy()[:, None] * ndtr(normal), strict=True))
    return PowerScenarios(*sample_loads(network, count, spread, seed=seed), available)
