"""`graphopt train`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..control import TrainingProgress, TrainingResult, Trajectories, train
from ..control.report import Report
from ..files import write_atomically
from ..solvers import Status
from ..solvers.comm import Communicator
from . import findings
from .output import check_writable, console, print_json, set_aside, stdout_kept_for
from .problems import load_problem

_FILES = {"controller": "controller.json", "plot": "trajectories.png", "report": "report.html"}
_SECONDS_BETWEEN_LINES = 0.5
_ENDINGS = {
    Status.OPTIMAL: "Converged to a local optimum",
    Status.ACCEPTABLE: "Converged, to a looser tolerance than was asked for,",
    Status.STALLED: "Stopped near a local optimum",
    Status.INTERRUPTED: "Interrupted, keeping the best controller so far,",
    Status.TIME_LIMIT: "Reached the time limit, keeping the best controller so far,",
    Status.ITERATION_LIMIT: "Reached the limit on iterations or rounds, keeping the best controller so far,",
}
_SETBACKS = {
    Status.INFEASIBLE: "Could not meet the counterexamples, and kept the safest controller",
    Status.FAILED: "Found no optimum, as happens with abs or Expr_if, and kept the best controller",
}


def run(reference: str, out: Path | None, as_json: bool, **options: Any) -> bool:
    """Whether the controller is proved, or else is not violated and comes from a solve that did not fail."""
    log = console(stderr=True)
    with stdout_kept_for(as_json):
        name, problem = load_problem(reference)
        folder = out or Path("runs", name)
        check_writable(folder)
        log.print(
            f"Training {name} from {len(problem.training_starts())} starts over {problem.horizon} steps"
        )
        with _progress(log) as show:
            result = train(problem, callback=show, **options)
        verdict = result.verdict
        succeeded = verdict.status == "proved" or (verdict.status == "unknown" and result.status in _ENDINGS)
        if Communicator.world().rank > 0:
            return succeeded
        paths = {key: folder / file for key, file in _FILES.items()}
        set_aside(list(paths.values()))
        result.controller.save(paths["controller"])
        log.print(f"Saved {paths['controller']}. Writing the report")
        report = Report(result.problem, result.controller, verdict, name)
        write_atomically(paths["plot"], report.pictures["trajectories"])
        write_atomically(paths["report"], report.html())
    if as_json:
        asked = {"problem": name, "seed": options["seed"], "hidden": options["hidden"]}
        print_json(
            asked | _summary(result, report.test) | findings.summary(problem, verdict, report.late) | paths
        )
    else:
        findings.print_verdict(verdict, report.late)
        _print_results(result, report.test)
        if verdict.status != "violated" and report.test.violation > 0:
            warning = f"From the test starts it breaks a limit by up to {report.test.violation:.3g}."
            console().print(warning, style="bold yellow")
        findings.print_details(verdict, report.late)
        console().print(f"Saved {paths['controller']}, {paths['report']} and {paths['plot']}")
    return succeeded


@contextmanager
def _progress(log: Console) -> Iterator[Callable[[TrainingProgress], None]]:
    """One line that a terminal updates in place, and that a log gets now and then."""
    printed = -math.inf
    with log.status("Building the model") as status:

        def show(now: TrainingProgress) -> None:
            nonlocal printed
            stage = f"round {now.round:<3}" if now.round else f"attempt {now.attempt}"
            line = (
                f"{now.seconds:6.1f} s  iteration {now.iteration:4}  {stage}  {now.phase:9}  "
                f"cost {now.cost:<10.6g}  violation {now.violation:.2g}"
            )
            if log.is_terminal:
                status.update(line)
            elif now.seconds - printed >= _SECONDS_BETWEEN_LINES:
                printed = now.seconds
                log.print(line)

        yield show


def _summary(result: TrainingResult, test: Trajectories) -> dict[str, Any]:
    return {
        "status": result.status,
        "training_cost": result.cost,
        "training_violation": result.violation,
        "test_cost": test.cost,
        "test_violation": test.violation,
        "published": result.problem.published,
        "iterations": result.iterations,
        "rounds": result.rounds,
        "diagnosis": result.diagnosis,
        "seconds": result.seconds,
    }


def _print_results(result: TrainingResult, test: Trajectories) -> None:
    out, published = console(), result.problem.published
    if result.diagnosis:
        out.print(result.diagnosis.describe(result.problem))
    ending = (_ENDINGS | _SETBACKS).get(result.status, _SETBACKS[Status.FAILED])
    rounds = f", {result.rounds} round{'s' * (result.rounds > 1)} of retraining" * bool(result.rounds)
    out.print(f"{ending} after {result.iterations} iterations{rounds} and {result.seconds:.1f} s.")
    table = Table("")
    for starts, n in ("Training", len(result.starts)), ("Test", len(test.costs)):
        table.add_column(f"{starts} cost\n({n} starts)", justify="right")
        table.add_column(f"{starts}\nviolation", justify="right")
    rows = [("This controller", result.cost, result.violation, test.cost, test.violation)]
    if published:
        rows.append((f"Paper ({published.source})", *published[1:]))
    for label, *figures in rows:
        table.add_row(label, *map(format, figures, [".5g", ".3g"] * 2))
    out.print(table)
