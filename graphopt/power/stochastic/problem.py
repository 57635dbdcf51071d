"""The two-stage problem: a schedule, and an AC optimal power flow around it for each scenario."""

from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ...errors import ModelError
from ...graph import ModelGraph, Solution
from ...io.labels import in_order
from ...solvers.arrays import Floats
from ...solvers.process import paused_collection
from ..case import Case
from ..network import PowerNetwork
from ..opf import with_costs
from ..sources import costs_of
from ..start import middle_outputs
from ..tables import OperatingPoint
from .reading import read_scenarios
from .recourse import Recourse, bounded
from .results import StochasticResult
from .scenarios import PowerScenarios, ScenarioArrays, arrays_of

#: Where a case states no ramp, a generator may move by this share of its size.
DEFAULT_RAMP = 0.1
#: The schedule is made this many minutes ahead. It turns a case's ramp rates into MW.
_MINUTES = 30
#: By default, shedding costs this many times the dearest generator's marginal cost.
_SHED_FACTOR = 100.0

type Given = PowerScenarios | str | PathLike[str]


class StochasticOPF:
    """A schedule of the generators' real powers with the least expected cost over some scenarios.

    In each scenario, an AC optimal power flow moves the generators within their ramps of the schedule. The
    `graph` has the node "schedule" and the scenario set "scenario". Under MPI, every rank makes each call.

    Args:
        case: A `Case`, or the path of a MATPOWER file.
        scenarios: A `PowerScenarios`, or a file as for `read_scenarios`.
        ramp: How far a generator may move from its schedule: one share of every generator's size, or MW by
            generator. By default it is what the case's ramp rates allow in 30 minutes, or else a tenth.
        shed_price: In $/MWh, of load that is shed and of output that is dropped faster than its ramp. By
            default it is 100 times the dearest generator's marginal cost.

    Raises:
        ModelError: If the scenarios do not fit the case, or a ramp or the price is out of range.
    """

    def __init__(
        self,
        case: Case | str | PathLike[str],
        scenarios: Given,
        ramp: float | ArrayLike | None = None,
        shed_price: float | None = None,
    ) -> None:
        self.case = with_costs(case)
        self.network = network = PowerNetwork(self.case)
        self._scenarios = self._arrays(scenarios)
        self.shed_price = _SHED_FACTOR * _dearest(network) if shed_price is None else shed_price
        if not (isinstance(self.shed_price, Real) and 0 < self.shed_price < np.inf):
            raise ModelError(f"The price of shedding must be positive and finite, not {shed_price}")
        units = network.generators
        # A dispatchable load follows the price, and has no schedule.
        is_scheduled = (units["Pmax"] > units["Pmin"]) & (units["Pmax"] > 0)
        is_scheduled &= ~units.index.isin(self._scenarios.available.columns)
        #: In MW, for each generator that has a schedule.
        self.ramps: pd.Series = _ramps(network, ramp)[is_scheduled]
        self._stages: _Stages = _Stages(network, self._scenarios, self.ramps, self.shed_price)
        self.graph: ModelGraph = self._stages.graph

    def solve(self, solver: Any = None, **options: Any) -> StochasticResult:
        """Find the schedule, and each scenario's dispatch around it.

        Args:
            solver, options: As for `ModelGraph.solve`.

        Raises:
            SolveError: If the solve fails.
        """
        return self._stages.result_of(self.graph.solve(solver, **options))

    def mean_value_schedule(self, solver: Any = None, **options: Any) -> pd.Series:
        """Return the schedule that is best if the mean of the scenarios is sure to come, in MW."""
        stages = _Stages(self.network, self._scenarios.mean(), self.ramps, self.shed_price)
        return stages.result_of(stages.graph.solve(solver, **options)).schedule["Pg"]

    def evaluate(
        self, schedule: ArrayLike, scenarios: Given | None = None, solver: Any = None, **options: Any
    ) -> StochasticResult:
        """Return the best recourse for a fixed schedule, in MW by generator, in these or other scenarios."""
        stages = self._stages_for(self._scenarios if scenarios is None else self._arrays(scenarios))
        return stages.evaluated(schedule, solver, options)

    def assess(
        self,
        result: StochasticResult,
        unseen: Given | None = None,
        solver: Any = None,
        seed: int = 0,
        **options: Any,
    ) -> pd.DataFrame:
        """Compare a result's schedule with the mean-value one, on the scenarios and on unseen ones.

        The table has a row for each set of scenarios and each schedule. Its `extra_cost` is over that of the
        stochastic schedule, so for ("seen", "mean_value") it is the value of the stochastic solution.

        Args:
            result: What `solve` returned.
            unseen: By default, as many scenarios again are drawn, with the same mean and covariance.
            solver, options: As for `solve`.
            seed: Of those draws.
        """
        seen = self._scenarios
        others = seen.alike(len(seen.names), seed) if unseen is None else self._arrays(unseen)
        stages, plain = self._stages_for(others), self.mean_value_schedule(solver, **options)
        pairs = {
            "seen": (result, self.evaluate(plain, None, solver, **options)),
            "unseen": tuple(
                stages.evaluated(each, solver, options) for each in (result.schedule["Pg"], plain)
            ),
        }
        rows = {
            (kind, name): _figures(each.scenarios, pair[0].scenarios)
            for kind, pair in pairs.items()
            for name, each in zip(("stochastic", "mean_value"), pair, strict=True)
        }
        return pd.DataFrame.from_dict(rows, "index").rename_axis(["scenarios", "schedule"])

    def _arrays(self, given: Given) -> ScenarioArrays:
        is_file = isinstance(given, str | PathLike)
        return arrays_of(read_scenarios(given, self.network) if is_file else given, self.network)  # type: ignore[arg-type]

    def _stages_for(self, scenarios: ScenarioArrays) -> _Stages:
        if (theirs := scenarios.available.columns.tolist()) != (
            own := self._scenarios.available.columns.tolist()
        ):
            raise ModelError(
                f"These scenarios have the renewable generators {theirs}, and the problem's {own}"
            )
        return _Stages(self.network, scenarios, self.ramps, self.shed_price)


class _Stages:
    """The graph for one set of scenarios."""

    def __init__(
        self, network: PowerNetwork, scenarios: ScenarioArrays, ramps: pd.Series, shed_price: float
    ) -> None:
        self._network, self._scenarios, self._ramps, self._price = network, scenarios, ramps, shed_price
        self.graph = ModelGraph()
        with paused_collection:
            recourse = Recourse(network, scenarios, ramps, shed_price)
            self._scheduled, self._loaded = recourse.scheduled, recourse.loaded
            self._node = self.graph.add_node("schedule")
            self._node.output = bounded(
                network.output_limits[:, self._scheduled], middle_outputs(network)[self._scheduled]
            )
            links = {"schedule": self._node.output}
            self._set = self.graph.add_scenarios(
                "scenario", recourse.template, recourse.data(), links, scenarios.probabilities, copy=False
            )

    def evaluated(self, schedule: Any, solver: Any, options: dict[str, Any]) -> StochasticResult:
        numbers, base = self._ramps.index.tolist(), self._network.case.base_mva
        given = schedule["Pg"] if isinstance(schedule, pd.DataFrame) else schedule
        outputs = np.asarray(
            in_order(given, "The schedule", numbers, spare=self._network.case.generators.index), float
        )
        if outputs.shape != (len(numbers),) or not np.isfinite(outputs).all():
            raise ModelError(
                f"The schedule must be {len(numbers)} finite numbers, one for each scheduled generator"
            )
        for variable, output in zip(self._node.output.values(), (outputs / base).tolist(), strict=True):
            variable.bounds = None, None
            variable.fix(output)
        return self.result_of(self.graph.solve(solver, **options))

    def result_of(self, solution: Solution) -> StochasticResult:
        network, scenarios, base = self._network, self._scenarios, self._network.case.base_mva
        point = OperatingPoint(
            *(solution.value(self._set[name]) for name in ("magnitude", "angle", "output"))
        )
        shed, powers = np.zeros_like(scenarios.Pd), base * point.outputs
        shed[:, self._loaded] = base * solution.value(self._set["shed"])
        dropped = base * solution.value(self._set["dropped"])
        pairs = zip(costs_of(network.case, network.sources), powers.T, strict=True)
        generation = sum(cost.at(power) for cost, power in pairs if any(cost))
        renewable = powers[:, network.generators.index.get_indexer(scenarios.available.columns)]
        table = {
            "probability": scenarios.probabilities,
            "cost": generation + self._price * (shed.sum(axis=1) + dropped.sum(axis=1)),
            "load": scenarios.Pd.sum(axis=1),
            "shed": shed.sum(axis=1),
            "dropped": dropped.sum(axis=1),
            "curtailed": (scenarios.available.to_numpy() - renewable).sum(axis=1),
        }
        planned = self._nearest_schedule(
            base * solution.value(self._node.output), powers[:, self._scheduled] + dropped
        )
        schedule = network.generators[["bus"]].iloc[self._scheduled].assign(Pg=planned, ramp=self._ramps)
        by_bus = dict(zip(("price", "reactive_price"), np.hsplit(self._prices(solution), 2), strict=True))
        return StochasticResult(
            solution,
            schedule.rename_axis("generator"),
            pd.DataFrame(table, scenarios.names),
            network,
            point,
            by_bus | {"shed": shed},
        )

    def _prices(self, solution: Solution) -> Floats:
        """Return what a MW or a MVAr more costs at each bus, given that the scenario has come."""
        chances = np.where(self._scenarios.probabilities > 0, self._scenarios.probabilities, np.nan)[:, None]
        duals = (
            solution.dual(self._set["balance"])
            if solution.has_duals
            else np.full(2 * len(self._network.buses), np.nan)
        )
        return np.asarray(duals / chances / self._network.case.base_mva)

    def _nearest_schedule(self, found: Floats, outputs: Floats) -> Floats:
        """Return the optimal schedule that is nearest to the expected outputs.

        Where no ramp binds, every schedule within reach of all the scenarios is as good as the solver's. One
        that the user has fixed or constrained stays as it is.
        """
        if self.graph.num_local_links or self.graph.num_local_constraints:
            return found
        variables, ramps, base = (
            list(self._node.output.values()),
            self._ramps.to_numpy(),
            self._network.case.base_mva,
        )
        bounds = base * np.array([variable.bounds for variable in variables], float).reshape(-1, 2).T
        least, most = (
            np.fmax(outputs.max(axis=0) - ramps, bounds[0]),
            np.fmin(outputs.min(axis=0) + ramps, bounds[1]),
        )
        nearest = np.clip(
            self._scenarios.probabilities @ outputs, np.minimum(least, found), np.maximum(most, found)
        )
        return np.where([variable.fixed for variable in variables], found, nearest)


def _ramps(network: PowerNetwork, given: Any) -> pd.Series:
    """Return each generator's in MW. None is more than its range, which is finite here."""
    units, plenty = network.generators, network.demand * network.case.base_mva
    sizes = units[["Pmin", "Pmax"]].abs().replace(np.inf, plenty).max(axis=1)
    if given is None:
        stated = network.case.ramps.reindex(units.index) * [_MINUTES, _MINUTES / 10, _MINUTES / 30]
        ramps = stated.where(stated > 0).ffill(axis=1)["ramp_30"].fillna(DEFAULT_RAMP * sizes)
    elif isinstance(given, Real):
        if not 0 <= given <= 1:  # type: ignore[operator]
            raise ModelError(f"One ramp for all is a share of each generator's size from 0 to 1, not {given}")
        ramps = float(given) * sizes
    else:
        values = np.asarray(network.by_generator("ramp", given), float)
        if values.shape != (len(units),) or not (values >= 0).all():
            raise ModelError(f"The ramps must be {len(units)} numbers of MW, none of them negative")
        ramps = pd.Series(values, units.index)
    return ramps.clip(upper=2 * sizes).rename("ramp")


def _dearest(network: PowerNetwork) -> float:
    """Return the largest marginal cost of a generator at its full output, in $/MWh, or 1 if all are free."""
    outputs = network.generators["Pmax"].clip(upper=network.demand * network.case.base_mva)
    costs = (network.case.costs[number - 1] for number in outputs.index)
    return (
        max((abs(cost.slope_at(output)) for cost, output in zip(costs, outputs, strict=True)), default=0)
        or 1.0
    )


def _figures(scenarios: pd.DataFrame, reference: pd.DataFrame) -> dict[str, float]:
    """Return the means of a result's table of scenarios, and its extra cost over another's."""
    chances, extra = scenarios["probability"], scenarios["cost"] - reference["cost"]
    means = {name: float(chances @ scenarios[name]) for name in ("cost", "shed", "dropped", "curtailed")}
    deviations = chances * (extra - chances @ extra)
    error = (
        np.sqrt(deviations @ deviations * len(chances) / (len(chances) - 1)) if len(chances) > 1 else np.nan
    )
    return means | {
        "worst_cost": scenarios["cost"].max(),
        "extra_cost": chances @ extra,
        "standard_error": error,
    }
