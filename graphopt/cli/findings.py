"""A verdict and a long run, for the terminal and as JSON."""

import math
from typing import Any

from ..control import ControlProblem, LongRun, Verdict
from ..control.report import ControllerReport
from .output import STYLES, console


def print_verdict(verdict: Verdict, late: LongRun) -> None:
    out = console()
    out.print(verdict.statement, style=STYLES[verdict.status])
    for flag in late.flags:
        out.print(flag, style="bold yellow")


def print_details(verdict: Verdict, late: LongRun) -> None:
    out = console()
    if verdict.witness:
        seen = "The worst run that was found " + (
            f"breaks a limit by {verdict.lower:.3g}."
            if verdict.lower > 0
            else f"keeps the limits by {abs(verdict.lower):.3g}."
        )
        bound = f" No run's excess is above {verdict.upper:.3g}." if verdict.upper < math.inf else ""
        out.print(seen + bound)
    if verdict.statistics:
        out.print("For a proof, try a smaller initial box or network, or more work by --time-limit 600.")
    for label, ending in (f"After {late.steps} steps", late.model), ("On a finer integrator", late.finer):
        if ending:
            out.print(
                f"{label}: largest offset of a state {ending.offset:.3g}, violation {ending.violation:.3g}"
            )
    shown = ", ".join(f"{value if value.imag else value.real:.4g}" for value in late.eigenvalues[:6])
    more = ", ..." if len(late.eigenvalues) > 6 else ""
    out.print(f"Closed-loop eigenvalues: {shown}{more}")


def print_long_costs(report: ControllerReport) -> None:
    line = f"Cost over {report.late.steps} steps: {report.late.cost:.5g}"
    if report.nmpc_long_costs is not None:
        ours, theirs = report.long_costs.mean(), report.nmpc_long_costs.mean()
        line += f". From {len(report.shown)} of the test starts it is {ours:.5g}, and the NMPC's {theirs:.5g}"
    console().print(line)


def long_costs(report: ControllerReport) -> dict[str, Any]:
    """Return the cost of a long run from each of the starts that the report shows."""
    return {"long_costs": {"controller": report.long_costs, "nmpc": report.nmpc_long_costs}}


def summary(problem: ControlProblem, verdict: Verdict, late: LongRun) -> dict[str, Any]:
    witness, statistics = verdict.witness, verdict.statistics
    endings = {
        name: ending and {"offset": ending.offset, "offsets": ending.offsets, "violation": ending.violation}
        for name, ending in (("model", late.model), ("finer", late.finer))
    }
    return {
        "verdict": verdict.status,
        "statement": verdict.statement,
        "scope": verdict.scope,
        "between_samples": verdict.between_samples,
        "converges": verdict.converges,
        "offsets": verdict.offsets,
        "precision": verdict.precision,
        "lower": verdict.lower,
        "upper": verdict.upper,
        "witness": witness
        and witness._asdict() | {"start": dict(zip(problem.start_box.names, witness.start, strict=True))},
        "statistics": statistics and {"samples": statistics.samples, "probability": statistics.probability},
        "flags": late.flags,
        "long_run": {
            "steps": late.steps,
            "cost": late.cost,
            **endings,
            "eigenvalues": [(z.real, z.imag) for z in late.eigenvalues],
        },
    }
