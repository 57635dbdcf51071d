"""`graphopt scopf`."""

from pathlib import Path
from typing import Any

import pandas as pd

from ..io.results import check_writable
from ..power.security import SCOPF, Rule, SCOPFResult
from ..solvers import IpoptSolver, SchurSolver
from .output import progress
from .tables import MOST_ROWS, deliver


def run(
    file: Path,
    k: int,
    margins: tuple[float, float],
    solver: str,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    problem = SCOPF(file, k, Rule(*margins))
    if out is not None:
        check_writable(out)
    with progress("Compiling") as say:
        result = problem.solve(IpoptSolver() if solver == "ipopt" else SchurSolver(), progress=say, **options)
    figures = {
        "status": result.status,
        "objective": result.objective,
        "plain_objective": result.plain.objective,
        "cost_of_security": result.cost_of_security,
        "k": k,
        "exhaustive": result.exhaustive,
        "rounds": result.rounds,
    }
    deliver(
        result.tables(), out, as_json, figures, lambda: f"{problem.case}\n{_summary(result, problem.rule)}"
    )


def _summary(result: SCOPFResult, rule: Rule) -> str:
    share = (
        f" ({result.cost_of_security / abs(result.plain.objective):.2%})" if result.plain.objective else ""
    )
    lines = [
        f"{result.status}: {result.objective:,.2f} $/h after {result.rounds} rounds",
        f"Security costs {result.cost_of_security:,.2f} $/h{share} over the plain optimal power flow",
        f"After an outage, flows may reach {rule.loading:g} times rateA, "
        f"and voltages {rule.voltage_margin:g} p.u. beyond their bounds",
    ]
    row: Any
    for row in result.counts.itertuples():
        scope = (
            f"all {row.outages:,}" if row.exhaustive else f"a sample of {row.checked:,} of {row.outages:,}"
        )
        lines += [
            "",
            f"N-{row.Index}, {'exhaustive' if row.exhaustive else 'sampled'}: {scope} outages",
            f"  {row.safe:,} are safe, {row.islanded:,} only split the network, "
            f"and {row.unfiltered:,} violate ({row.plain_unfiltered:,} at the plain dispatch)",
        ]
        if row.not_converged:
            lines.append(f"  {row.not_converged:,} of those have a power flow that does not converge")
        if row.certified:
            lines.append(
                f"  Without the {row.certified:,} that no dispatch survives, {row.violating:,} violate "
                f"({row.plain_violating:,} at the plain dispatch)"
            )
    violating = result.outages[result.outages["outcome"] != "islanded"]
    for title, table, column in (
        ("Violating, with no certificate", violating[violating["certificate"] == ""], "detail"),
        ("No dispatch survives", violating[violating["certificate"] != ""], "certificate"),
    ):
        if shown := _smallest(table, column):
            lines += ["", f"{title}: {len(shown)} of the {len(table):,} found", *shown]
    return "\n".join(lines)


def _smallest(outages: pd.DataFrame, column: str) -> list[str]:
    """A line for each of the first outages that hold no earlier one."""
    shown: dict[frozenset[str], str] = {}
    for branches, generators, cause in outages[["branches", "generators", column]].to_numpy():
        devices = [f"branch {number}" for number in branches.split()]
        devices += [f"generator {number}" for number in generators.split()]
        if len(shown) < MOST_ROWS and not any(earlier.issubset(devices) for earlier in shown):
            shown[frozenset(devices)] = f"  {' + '.join(devices)}: {cause}"
    return list(shown.values())
