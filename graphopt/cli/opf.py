"""`graphopt opf`."""

from pathlib import Path

from ..graph import Progress
from ..io.results import check_writable
from ..power import OPF, OPFResult
from ..solvers import IpoptSolver, SchurSolver
from .output import progress
from .tables import MOST_ROWS, deliver


def run(file: Path, solver: str, out: Path | None, as_json: bool) -> None:
    problem = OPF(file)
    if out is not None:
        check_writable(out)
    with progress("Compiling") as say:

        def show(now: Progress) -> None:
            say(f"Iteration {now.iteration}: {now.objective:,.2f} $/h, violation {now.violation:.1e}")

        result = problem.solve(IpoptSolver() if solver == "ipopt" else SchurSolver(), callback=show)
    figures = {
        "status": result.status,
        "objective": result.objective,
        "iterations": result.solution.iterations,
    }
    deliver(result.tables(), out, as_json, figures, lambda: f"{problem.case}\n{_summary(result)}")


def _summary(result: OPFResult) -> str:
    buses, generators, branches = result.buses, result.generators, result.branches
    losses = (branches["Pf"] + branches["Pt"]).sum()
    counts = result.limits.groupby(["element", "quantity"], sort=False).size()
    binding = ", ".join(f"{count} {' '.join(kind)}" for kind, count in zip(counts.index, counts, strict=True))
    lines = [
        f"{result.status}: {result.objective:,.2f} $/h after {result.solution.iterations} iterations",
        f"Generation {generators['Pg'].sum():,.2f} MW, of which {losses:,.2f} MW is lost in branches",
        f"Voltages {buses['Vm'].min():.4f} to {buses['Vm'].max():.4f} p.u.",
        f"Prices {buses['price'].min():.2f} to {buses['price'].max():.2f} $/MWh",
        f"Binding limits: {binding or 'none'}",
    ]
    for title, table, column in (
        ("Largest generators", generators, "Pg"),
        ("Most loaded branches", branches.dropna(), "loading"),
    ):
        if len(table):
            lines += [
                "",
                title,
                table.nlargest(MOST_ROWS, column).reset_index().round(3).to_string(index=False),
            ]
    return "\n".join(lines)
