"""`graphopt scopf`."""

from pathlib import Path
from typing import Any

import pandas as pd

from ..io.results import check_writable
from ..power.security import SCOPF, Rule, SCOPFResult
from ..power.security.outage_lists import TABLES
from ..solvers.monitor import has_few_solves
from .opf import solver_named
from .output import progress
from .tables import MOST_ROWS, deliver


def run(
    file: Path,
    k: int,
    outages: Path | None,
    margins: tuple[float, float],
    solver: str,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    problem = SCOPF(file, k, Rule(*margins), outages)
    if out is not None:
        check_writable(out)
    with progress("Compiling") as say, has_few_solves.set(True):
        result = problem.solve(solver_named(solver), progress=say, **options)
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
    for row in result.counts.itertuples():
        lines += ["", *(_counted(row, "label" in result.outages) if row.exhaustive else _estimated(row))]
    violating = result.outages[result.outages["outcome"] != "islanded"]
    for title, table, column in (
        ("Violating, with no certificate", violating[violating["certificate"] == ""], "detail"),
        ("No dispatch survives", violating[violating["certificate"] != ""], "certificate"),
    ):
        if shown := _smallest(table, column):
            lines += ["", f"{title}: {len(shown)} of the {len(table):,} found", *shown]
    return "\n".join(lines)


def _counted(row: Any, is_listed: bool) -> list[str]:
    lines = [
        f"N-{row.Index}, exhaustive: all {row.outages:,} {'listed ' * is_listed}outages",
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
    return lines


def _estimated(row: Any) -> list[str]:
    def in_words(estimate: float, low: float, high: float) -> str:
        if not estimate:
            return f"none was found to violate, and at most {_rounded(high)} do"
        return f"about {_rounded(estimate)} violate ({_rounded(low)} to {_rounded(high)})"

    lines = [
        f"N-{row.Index}, sampled: {row.checked:,} of {row.outages:,} outages, with 95% confidence intervals",
        f"  At this dispatch, {in_words(row.estimate, row.low, row.high)}",
        f"  At the plain one, {in_words(row.plain_estimate, row.plain_low, row.plain_high)}",
    ]
    if row.certified_estimate:
        lines.append(f"  Both leave out about {_rounded(row.certified_estimate)} that no dispatch survives")
    return lines


def _rounded(count: float) -> str:
    """Return three significant digits of an estimated count."""
    return f"{float(f'{count:.3g}'):,.0f}"


def _smallest(outages: pd.DataFrame, column: str) -> list[str]:
    """A line for each of the first outages that hold no earlier one."""
    shown: dict[frozenset[str], str] = {}
    for row in outages.to_dict("records"):
        devices = [
            f"{element} {number}"
            for element, table in TABLES.items()
            for number in row.get(table, "").split()
        ]
        if len(shown) < MOST_ROWS and not any(earlier.issubset(devices) for earlier in shown):
            name = " + ".join(devices)
            label = "" if row.get("label", name) == name else f" ({row['label']})"
            shown[frozenset(devices)] = f"  {name}{label}: {row[column]}"
    return list(shown.values())
