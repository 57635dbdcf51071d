"""`graphopt train`."""

import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..control import ControlProblem, TrainingProgress, TrainingResult, Trajectories, simulate, train
from ..control.plot import plot_trajectories
from ..solvers import Status
from ..solvers.comm import Communicator
from .problems import load_problem

_CONTROLLER, _PLOT = "controller.json", "trajectories.png"
_SECONDS_BETWEEN_LINES = 0.5
_ENDINGS = {
    Status.OPTIMAL: "Converged to a local optimum",
    Status.ACCEPTABLE: "Converged, to a looser tolerance than was asked for,",
    Status.INTERRUPTED: "Interrupted, keeping the best controller so far,",
    Status.TIME_LIMIT: "Reached the time limit, keeping the best controller so far,",
    Status.ITERATION_LIMIT: "Reached the iteration limit, keeping the best controller so far,",
}


def run(
    reference: str,
    hidden: tuple[int, ...],
    seed: int,
    out: Path | None,
    time_limit: float | None,
    verify: bool,
    as_json: bool,
) -> bool:
    """Whether the solve did not fail, and the controller keeps the bounds from all the training starts."""
    comm = Communicator.world()
    log = Console(stderr=True, quiet=comm.rank > 0, markup=False, highlight=False, soft_wrap=True)
    # What a user's file prints must not get into the JSON.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        name, problem = load_problem(reference)
        folder = out or Path("runs", name)
        with comm.together():
            if comm.rank == 0:
                # A folder that cannot be written should fail now, not after the training.
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        log.print(
            f"Training {name} from {len(problem.training_starts())} starts over {problem.horizon} steps"
        )
        with _progress(log) as show:
            result = train(problem, hidden, seed=seed, time_limit=time_limit, verify=verify, callback=show)
        succeeded = result.feasible and result.status in _ENDINGS
        if comm.rank > 0:
            return succeeded
        for earlier in _set_aside([folder / _CONTROLLER, folder / _PLOT]):
            log.print(f"An earlier result is now {earlier}")
        result.controller.save(folder / _CONTROLLER)
        test = simulate(problem, result.controller)
        plot_trajectories(problem, test, folder / _PLOT, f"{name}: closed loop from the test starts")
    if as_json:
        print(
            json.dumps(
                {"problem": name, "seed": seed, "hidden": hidden} | _summary(problem, result, test, folder)
            )
        )
    else:
        _report(problem, result, test, folder)
    return succeeded


@contextmanager
def _progress(log: Console) -> Iterator[Callable[[TrainingProgress], None]]:
    """One line that a terminal updates in place, and that a log gets now and then."""
    printed = -math.inf
    with log.status("Building the model") as status:

        def show(now: TrainingProgress) -> None:
            nonlocal printed
            line = (
                f"{now.seconds:6.1f} s  iteration {now.iteration:4}  attempt {now.attempt}  {now.phase:9}  "
                f"cost {now.cost:<10.6g}  violation {now.violation:.2g}"
            )
            if log.is_terminal:
                status.update(line)
            elif now.seconds - printed >= _SECONDS_BETWEEN_LINES:
                printed = now.seconds
                log.print(line)

        yield show


def _set_aside(paths: list[Path]) -> list[Path]:
    """Rename those that exist with the first number that is free for all of them."""
    numbered = ([path.with_suffix(f".{number}{path.suffix}") for path in paths] for number in count(1))
    free = next(names for names in numbered if not any(name.exists() for name in names))
    return [path.rename(name) for path, name in zip(paths, free, strict=True) if path.exists()]


def _summary(
    problem: ControlProblem, result: TrainingResult, test: Trajectories, folder: Path
) -> dict[str, Any]:
    figures = {
        "training_cost": result.cost,
        "training_violation": result.violation,
        "test_cost": test.cost,
        "test_violation": test.violation,
    }
    return {
        "status": result.status,
        "verdict": result.verdict.status,
        "statement": result.verdict.statement,
        **{key: value if math.isfinite(value) else None for key, value in figures.items()},
        "published": problem.published and problem.published._asdict(),
        "iterations": result.iterations,
        "seconds": result.seconds,
        "controller": str(folder / _CONTROLLER),
        "plot": str(folder / _PLOT),
    }


def _report(problem: ControlProblem, result: TrainingResult, test: Trajectories, folder: Path) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    ending = _ENDINGS.get(
        result.status, "Found no optimum, as happens with abs or Expr_if, and kept the best controller"
    )
    console.print(f"{ending} after {result.iterations} iterations and {result.seconds:.1f} s.")
    table = Table("")
    for starts, n in ("Training", len(result.starts)), ("Test", len(test.costs)):
        table.add_column(f"{starts} cost\n({n} starts)", justify="right")
        table.add_column(f"{starts}\nviolation", justify="right")
    rows = [("This controller", result.cost, result.violation, test.cost, test.violation)]
    if problem.published:
        rows.append((f"Paper ({problem.published.source})", *problem.published[1:]))
    for label, *figures in rows:
        table.add_row(label, *map(format, figures, [".5g", ".3g"] * 2))
    console.print(table)
    console.print(result.verdict.statement, style="bold yellow")
    if test.violation > 0:
        console.print(
            f"From the test starts it breaks a state bound by up to {test.violation:.3g}.",
            style="bold yellow",
        )
    console.print(f"Saved {folder / _CONTROLLER} and {folder / _PLOT}")
