"""`graphopt opf` and `graphopt pf`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ..graph import Progress
from ..io.results import check_writable
from ..power import OPF, OPFResult, read_case
from ..power.flow import FlowResult, power_flow
from ..solvers import IpoptSolver, SchurSolver
from .output import progress
from .tables import MOST_ROWS, deliver, titled


def solver_named(name: str) -> Any:
    return IpoptSolver() if name == "ipopt" else SchurSolver()


def shown_by(say: Callable[[str], None], stage: str = "Iteration") -> Callable[[Progress], None]:
    """Return a callback for a solve, which says how far it is."""
    return lambda now: say(
        f"{stage} {now.iteration}: {now.objective:,.2f} $/h, violation {now.violation:.1e}"
    )


def run(file: Path, solver: str, out: Path | None, as_json: bool) -> None:
    problem = OPF(file)
    if out is not None:
        check_writable(out)
    with progress("Compiling") as say:
        result = problem.solve(solver_named(solver), callback=shown_by(say))
    iterations, prices = result.solution.iterations, result.buses["price"]

    def summary() -> str:
        lines = [
            str(problem.case),
            f"{result.status}: {result.objective:,.2f} $/h after {iterations} iterations",
            *_totals(result),
            f"Prices {prices.min():.2f} to {prices.max():.2f} $/MWh",
            f"Binding limits: {_counted(result.limits)}",
            *_largest(result),
        ]
        # Prices by MW, by MVAr and by MVA compare, but those by volt or by degree do not.
        of_powers = result.limits[~result.limits["quantity"].isin(["Vm", "angle"])]
        dearest = of_powers.nlargest(MOST_ROWS, "shadow_price")
        return "\n".join(lines + titled("Dearest limits on power, in $/h for each MW, MVAr or MVA", dearest))

    figures = {"status": result.status, "objective": result.objective, "iterations": iterations}
    deliver(result.tables(), out, as_json, figures, summary)


def run_flow(file: Path, reactive_limits: bool, out: Path | None, as_json: bool) -> None:
    case = read_case(file)
    if out is not None:
        check_writable(out)
    with progress("Solving"):
        result = power_flow(case, reactive_limits=reactive_limits)

    def summary() -> str:
        cost = "" if result.objective is None else f", at a cost of {result.objective:,.2f} $/h"
        lines = [
            str(case),
            f"{result.status} after {result.iterations} iterations{cost}",
            *_totals(result),
            f"Exceeded limits: {_counted(result.limits)}",
            *_largest(result),
        ]
        return "\n".join(lines + titled("First exceeded limits", result.limits.head(MOST_ROWS)))

    figures = {"status": result.status, "objective": result.objective, "iterations": result.iterations}
    deliver(result.tables(), out, as_json, figures, summary)


def _totals(result: OPFResult | FlowResult) -> list[str]:
    losses, voltages = (result.branches["Pf"] + result.branches["Pt"]).sum(), result.buses["Vm"]
    return [
        f"Generation {result.generators['Pg'].sum():,.2f} MW, of which {losses:,.2f} MW is lost in branches",
        f"Voltages {voltages.min():.4f} to {voltages.max():.4f} p.u.",
    ]


def _counted(limits: pd.DataFrame) -> str:
    counts = limits.groupby(["element", "quantity"], sort=False).size()
    kinds = (f"{count} {' '.join(kind)}" for kind, count in zip(counts.index, counts, strict=True))
    return ", ".join(kinds) or "none"


def _largest(result: OPFResult | FlowResult) -> list[str]:
    return [
        *titled("Largest generators", result.generators.nlargest(MOST_ROWS, "Pg")),
        *titled("Most loaded branches", result.branches.dropna().nlargest(MOST_ROWS, "loading")),
        *titled("DC lines", result.dc_lines.head(MOST_ROWS)),
    ]
