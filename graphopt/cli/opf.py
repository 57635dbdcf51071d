"""`graphopt opf`."""

from pathlib import Path

from ..graph import Progress
from ..power import OPF, OPFResult
from ..solvers import IpoptSolver, SchurSolver
from .output import check_writable, console, print_json, save

_MOST_ROWS = 12


def run(file: Path, solver: str, out: Path | None, as_json: bool) -> None:
    problem = OPF(file)
    if out is not None:
        check_writable(out)
    with console(stderr=True).status("Compiling") as status:

        def show(now: Progress) -> None:
            status.update(
                f"Iteration {now.iteration}: {now.objective:,.2f} $/h, violation {now.violation:.1e}"
            )

        result = problem.solve(IpoptSolver() if solver == "ipopt" else SchurSolver(), callback=show)
    tables = result.tables()
    files = (
        {}
        if out is None
        else {out / f"{name}.csv": table.to_csv().encode() for name, table in tables.items()}
    )
    save(files)
    if as_json:
        records = {name: table.reset_index().to_dict("records") for name, table in tables.items()}
        print_json(
            {
                "status": result.status,
                "objective": result.objective,
                "iterations": result.solution.iterations,
                "files": list(files),
            }
            | records
        )
    else:
        console().print(f"{problem.case}\n{_summary(result)}")
        console().print(
            f"Saved {', '.join(map(str, files))}" if files else "--out FOLDER saves the full tables as CSV."
        )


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
                table.nlargest(_MOST_ROWS, column).reset_index().round(3).to_string(index=False),
            ]
    return "\n".join(lines)
