"""`graphopt train`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..control import ControlProblem, TrainingProgress, TrainingResult, Trajectories, train
from ..control.model.lifetime import is_batch
from ..control.model.lqr import derived
from ..control.report import ControllerReport
from ..control.training.progress import LOGGER
from ..control.training.train import USUAL_WIDTH
from ..control.verification.verifier import refutation
from ..errors import CheckpointError
from ..io.results import check_writable, save
from ..solvers import Status
from ..solvers.comm import Communicator
from . import findings
from .output import console, print_json, progress, stdout_kept_for
from .problems import load_controller, load_problem

_FILES = {"controller": "controller.json", "plot": "trajectories.png", "report": "report.html"}
_SECONDS_BETWEEN_LINES = 0.5  # of progress, so that a log stays readable
_ENDINGS = {
    Status.OPTIMAL: "Converged to a local optimum",
    Status.ACCEPTABLE: "Converged, to a looser tolerance than was asked for,",
    Status.STALLED: "Stopped near a local optimum",
    Status.INTERRUPTED: "Interrupted, keeping the best controller so far,",
    Status.TIME_LIMIT: "Reached the time limit, keeping the best controller so far,",
    Status.ITERATION_LIMIT: "Reached the limit on iterations or rounds, keeping the best controller so far,",
}
_RESUMABLE = (Status.INTERRUPTED, Status.TIME_LIMIT)
_SETBACKS = {
    Status.INFEASIBLE: "Could not meet the counterexamples, and kept the safest controller",
    Status.FAILED: "Found no optimum, and kept the best controller",
}


def run(
    reference: str, out: Path | None, as_json: bool, resume: bool, initial: Path | None, **options: Any
) -> bool:
    """Train and save a controller.

    Return whether it is proved, or unknown after a sound solve, and no simulation has seen it fail.
    """
    log = console(stderr=True)
    with stdout_kept_for(as_json):
        with Communicator.world().together():
            name, problem = load_problem(reference)
            options["initial_controller"] = initial and load_controller(initial, problem)
        folder = out or Path("runs", name)
        check_writable(folder)
        log.print(f"Training {name} {_aim(problem, options['terminal'])}")
        checkpoint = _checkpoint(folder, problem, resume, options)
        result = _tested(_trained(problem, checkpoint, options))
        verdict = result.verdict
        succeeded = verdict.status == "proved" or (verdict.status == "unknown" and result.status in _ENDINGS)
        if Communicator.world().rank > 0:
            return succeeded
        paths = {key: folder / file for key, file in _FILES.items()}
        report = _saved(result, name, paths)
        if result.status in _RESUMABLE:
            log.print(f"The same command goes on from {checkpoint}")
        else:
            checkpoint.unlink(missing_ok=True)
    if as_json:
        asked = {"problem": name, "seed": options["seed"], "hidden": result.hidden}
        print_json(
            asked
            | _summary(result, report.test)
            | findings.summary(problem, verdict, report.late)
            | findings.long_costs(report)
            | paths
        )
    else:
        findings.print_verdict(verdict, report.late)
        _print_results(result, report.test)
        findings.print_details(verdict, report.late)
        findings.print_long_costs(report)
        console().print(f"Saved {paths['controller']}, {paths['report']} and {paths['plot']}")
    return succeeded and not report.late.failed


def _aim(problem: ControlProblem, terminal: str | None) -> str:
    if (terminal or problem.terminal) != "auto":
        return f"from {len(problem.training_starts())} starts over {problem.horizon} steps"
    if is_batch(derived(replace(problem, terminal="auto"))):
        return f"as a batch process of {problem.horizon} steps"
    return "to run for ever"


def _checkpoint(folder: Path, problem: ControlProblem, resume: bool, options: dict[str, Any]) -> Path:
    """Its name has the settings, so that runs with others can share the folder."""
    hidden, terminal = options["hidden"], options["terminal"]
    if (terminal or problem.terminal) == "auto":
        terminal = "auto"
    else:
        hidden, terminal = hidden or [USUAL_WIDTH], None if terminal == "none" else terminal
    words = [f"seed{options['seed']}", hidden and f"hidden{'x'.join(map(str, hidden))}", terminal]
    name = "-".join(filter(None, [*words, "" if options["verify"] else "unverified"]))
    path = folder / f"{name}.checkpoint.json"
    for other in sorted(set(folder.glob("*.checkpoint.json")) - {path}):
        console(stderr=True).print(f"Ignoring {other}, which is of a run with other settings")
    if not resume and Communicator.world().rank == 0:
        path.unlink(missing_ok=True)
    return path


def _trained(problem: ControlProblem, checkpoint: Path, options: dict[str, Any]) -> TrainingResult:
    with _progress(log := console(stderr=True), checkpoint) as show:
        try:
            return train(problem, callback=show, checkpoint=checkpoint, **options)
        except CheckpointError as error:
            log.print(f"Starting anew, because {error}")
            Communicator.world().on_first_rank(lambda: save({}, outdated=[checkpoint]))
        return train(problem, callback=show, checkpoint=checkpoint, **options)


def _tested(result: TrainingResult) -> TrainingResult:
    """A controller that was not verified is still violated if it fails from the test starts."""
    if result.verdict.status != "unknown":
        return result
    violated = refutation(result.problem, result.controller, result.problem.test_starts())
    if violated is None:
        return result
    return replace(result, verdict=violated, controller=result.controller.with_verdict(violated))


def _saved(result: TrainingResult, name: str, paths: dict[str, Path]) -> ControllerReport:
    """The files are saved together, so that another run's cannot get between them."""
    files = {paths["controller"]: result.controller.to_json()}
    try:
        console(stderr=True).print("Writing the report")
        report = ControllerReport(result.problem, result.controller, result.verdict, name)
        files |= {paths["plot"]: report.pictures["trajectories"], paths["report"]: report.html()}
    except BaseException:
        save(files, outdated=[paths["plot"], paths["report"]])
        console(stderr=True).print(f"Saved {paths['controller']}, with no report")
        raise
    save(files)
    return report


@contextmanager
def _progress(log: Console, checkpoint: Path) -> Iterator[Callable[[TrainingProgress], None]]:
    is_first = True
    with progress("Building the model", _SECONDS_BETWEEN_LINES) as say, _stages_told_to(say):

        def show(now: TrainingProgress) -> None:
            nonlocal is_first
            if now.phase == "planning":
                say(f"{now.seconds:6.1f} s  planning runs for the network to imitate")
                return
            if is_first and now.iteration:
                log.print(f"Going on from {checkpoint}. --no-resume starts anew")
            is_first = False
            stage = f"round {now.round:<3}" if now.round else f"attempt {now.attempt}"
            say(
                f"{now.seconds:6.1f} s  iteration {now.iteration:4}  {stage}  {now.phase:9}  "
                f"cost {now.cost:<10.6g}  violation {now.violation:.2g}"
            )

        yield show


@contextmanager
def _stages_told_to(say: Callable[[str], None]) -> Iterator[None]:
    """Show what training logs between its iterates, so that a long proof does not look like a hang."""

    class Teller(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(f"{'':10}{record.getMessage()}")

    teller, level = Teller(), LOGGER.level
    LOGGER.addHandler(teller)
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.removeHandler(teller)
        LOGGER.setLevel(level)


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
        "resumed": result.resumed,
        "smoothing": result.smoothing,
        "diagnosis": result.diagnosis,
        "seconds": result.seconds,
    }


def _print_results(result: TrainingResult, test: Trajectories) -> None:
    out, published = console(), result.problem.published
    if result.diagnosis:
        out.print(result.diagnosis.describe(result.problem))
    if price := result.smoothing.describe():
        out.print(price)
    ending = (_ENDINGS | _SETBACKS).get(result.status, _SETBACKS[Status.FAILED])
    rounds = ""
    if result.rounds:
        rounds = f", {result.rounds} {'rounds' if result.rounds > 1 else 'round'} of retraining"
    out.print(f"{ending} after {result.iterations} iterations{rounds} and {result.seconds:.1f} s.")
    table = Table("")
    for starts, n in ("Training", len(result.starts)), ("Test", len(test.costs)):
        table.add_column(f"{starts} cost\n({n} starts)", justify="right")
        table.add_column(f"{starts}\nviolation", justify="right")
    rows = [("This controller", result.cost, result.violation, test.cost, test.violation)]
    if published:
        rows.append((f"Paper ({published.source})", *published[1:]))
    for label, *figures in rows:
        table.add_row(label, *map(format, figures, [".5g", ".3g"] * 2, strict=True))
    out.print(table)
