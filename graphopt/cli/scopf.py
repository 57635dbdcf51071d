"""`graphopt scopf`."""

from pathlib import Path
from typing import Any

from ..power.security import SCOPF, Rule, SCOPFResult
from ..solvers import IpoptSolver, SchurSolver
from .output import check_writable, console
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
    with console(stderr=True).status("Compiling") as status:
        result = problem.solve(
            IpoptSolver() if solver == "ipopt" else SchurSolver(), progress=status.update, **options
        )
    figures = {
        "status": result.status,
        "objective": result.objective,
        "plain_objective": result.plain.objective,
        "cost_of_security": result.cost_of_security,
        "k": k,
        "exhaustive": result.exhaustive,
        "rounds": result.rounds,
    }
    deliver(result.tables(), out, as_json, figures, lambda: f"{problem.case}\n{_summary(result)}")


def _summary(result: SCOPFResult) -> str:
    share = (
        f" ({result.cost_of_security / abs(result.plain.objective):.2%})" if result.plain.objective else ""
    )
    lines = [
        f"{result.status}: {result.objective:,.2f} $/h after {result.rounds} rounds",
        f"Security costs {result.cost_of_security:,.2f} $/h{share} over the plain optimal power flow",
    ]
    row: Any
    for row in result.counts.itertuples():
        scope = (
            f"all {row.outages:,}" if row.exhaustive else f"a sample of {row.checked:,} of {row.outages:,}"
        )
        lines += [
            "",
            f"N-{row.Index}, {'exhaustive' if row.exhaustive else 'sampled'}: {scope} outages",
            f"  {row.violating:,} violate, against {row.plain_violating:,} at the plain dispatch",
            f"  {row.unfiltered:,} against {row.plain_unfiltered:,} unfiltered:"
            f" no dispatch survives {row.certified:,}, and {row.not_converged:,} do not converge",
            f"  {row.islanded:,} more split the network, and {row.safe:,} are safe",
        ]
    outages = result.outages
    remaining = outages[(outages["certificate"] == "") & (outages["outcome"] != "islanded")]
    for title, table, column in (
        ("Violating, with no certificate", remaining, "detail"),
        ("No dispatch survives", outages[outages["certificate"] != ""], "certificate"),
    ):
        if len(table):
            lines += ["", f"{title}: {min(len(table), MOST_ROWS)} of the {len(table):,} found"]
            for _, row in table.head(MOST_ROWS).iterrows():
                devices = ", ".join(f"{kind} {row[kind]}" for kind in ("branches", "generators") if row[kind])
                lines.append(f"  {devices}: {row[column]}")
    return "\n".join(lines)
