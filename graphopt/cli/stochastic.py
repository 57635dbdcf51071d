"""`graphopt opf` with scenarios."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..errors import ModelError
from ..io.results import check_writable
from ..power import read_case
from ..power.network import PowerNetwork
from ..power.stochastic import (
    PowerScenarios,
    StochasticOPF,
    StochasticResult,
    read_scenarios,
    sample_scenarios,
)
from .opf import shown_by, solver_named
from .output import progress
from .tables import MOST_ROWS, deliver, titled

#: Less than this many MW is the solver's rounding.
_NEGLIGIBLE = 1e-3


class Sources(NamedTuple):
    """Where the scenarios come from: a file, or else a sample."""

    file: Path | None
    unseen: Path | None
    samples: int | None
    #: The arguments of `sample_scenarios` that were given.
    drawing: dict[str, Any]
    seed: int

    def read(self, network: PowerNetwork) -> tuple[PowerScenarios, PowerScenarios | None]:
        """Return the scenarios, and any unseen ones."""
        unseen = None if self.unseen is None else read_scenarios(self.unseen, network)
        if self.samples is None and self.file is not None and not self.drawing:
            return read_scenarios(self.file, network), unseen
        if self.samples is None or self.file is not None:
            raise ModelError(
                "Give either --scenarios FILE, or --samples N with any --spread and --renewables"
            )
        seen, fresh = (
            sample_scenarios(network, self.samples, seed=2 * self.seed + n, **self.drawing) for n in (0, 1)
        )
        return seen, unseen or fresh


def run(
    file: Path, sources: Sources, assess: bool, solver: str, out: Path | None, as_json: bool, **recourse: Any
) -> None:
    case = read_case(file)
    seen, unseen = sources.read(PowerNetwork(case))
    if out is not None:
        check_writable(out)
    with progress("Compiling") as say:
        problem, assessment = StochasticOPF(case, seen, **recourse), None
        result = problem.solve(solver_named(solver), callback=shown_by(say))
        if assess:
            callback = shown_by(say, "Assessing the schedule, iteration")
            assessment = problem.assess(result, unseen, solver_named(solver), sources.seed, callback=callback)
    figures = {
        "status": result.status,
        "objective": result.objective,
        "iterations": result.solution.iterations,
        "shed_price": problem.shed_price,
    }
    tables = result.tables()
    if assessment is not None:
        tables["assessment"] = assessment
        figures["value_of_stochastic_solution"] = assessment["extra_cost"]["seen", "mean_value"]
        figures["unseen_cost"] = assessment["cost"]["unseen", "stochastic"]
    deliver(tables, out, as_json, figures, lambda: _summary(problem, result, assessment))


def _summary(problem: StochasticOPF, result: StochasticResult, assessment: pd.DataFrame | None) -> str:
    table = result.scenarios
    shedding, dropping = ((table[name] > _NEGLIGIBLE).sum() for name in ("shed", "dropped"))
    lines = [
        str(problem.case),
        f"{result.status}: an expected {result.objective:,.2f} $/h over {len(table):,} scenarios, "
        f"after {result.solution.iterations} iterations",
        f"Scenarios cost {table['cost'].min():,.2f} to {table['cost'].max():,.2f} $/h",
        f"{shedding:,} shed load and {dropping:,} drop output faster than its ramp, "
        f"at {problem.shed_price:,.2f} $/MWh",
    ]
    if assessment is not None:
        seen, unseen = (assessment.loc[kind] for kind in ("seen", "unseen"))
        lines += [
            f"The value of the stochastic solution is {seen['extra_cost']['mean_value']:,.2f} $/h",
            f"On unseen scenarios it costs {unseen['cost']['stochastic']:,.2f} $/h, "
            f"and the schedule for the mean {unseen['cost']['mean_value']:,.2f}",
            *titled("Expected figures, in $/h and MW", assessment),
        ]
    return "\n".join(
        lines + titled("Largest scheduled generators", result.schedule.nlargest(MOST_ROWS, "Pg"))
    )
