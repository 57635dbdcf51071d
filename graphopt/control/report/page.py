"""Gathers what is known of a controller, and renders it as one HTML file."""

import base64
import math
import os
from collections import deque
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ...errors import SolveError
from ...io.atomic import write_atomically
from ...solvers.arrays import Floats
from ..baselines.nmpc import NMPC
from ..model.lqr import derived
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..model.simulation import simulate
from ..policy.controller import Controller
from ..verification import Verdict, verify
from ..verification.long_run import long_run, stage_costs_of
from ..verification.verdict import model_in_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The number of runs that are drawn beside the NMPC's. A large plant gets only one.
_SHOWN = 3
# The NMPC is left out if its work passes this. One unit takes roughly a second on an idle core.
_MOST_NMPC_WORK = 45.0
# The work of a warm-started call, fitted to plants of 2 to 32 states and horizons of 15 to 200 steps.
_WORK_PER_CALL = 0.01
_WORK_PER_UNKNOWN = 1.5e-5
_WORK_PER_PAIR_OF_UNKNOWNS = 1.2e-6  # within one step
# Matplotlib's style is global, so threads take turns to draw.
_DRAWING = Lock()


class ControllerReport:
    """Runs the simulations that a report shows. `page.jinja` reads its attributes."""

    def __init__(self, problem: ControlProblem, controller: Controller, verdict: Verdict, title: str) -> None:
        problem = derived(problem)
        self.problem, self.controller, self.verdict, self.title = problem, controller, verdict, title
        starts = problem.test_starts()
        #: The runs from all the test starts over the horizon, and the long run.
        self.test, self.late = simulate(problem, controller, starts), long_run(problem, controller)
        n_shown = 1 if problem.is_large else _SHOWN
        ranks = np.linspace(0, len(starts) - 1, n_shown + 1).astype(int)[1:]
        #: A few test starts of rising cost, up to the dearest, and their runs.
        self.shown = starts[np.argsort(self.test.costs)[ranks]]
        self.few = simulate(problem, controller, self.shown)
        #: The start that comes nearest to breaking a limit, or breaks one most.
        self.worst_start = (
            verdict.witness.start if verdict.witness else starts[self.test.violations().argmax()]
        )
        #: The stage costs of a long run from each shown start, under this controller and under the NMPC.
        self.long_costs = stage_costs_of(simulate(problem, controller, self.shown, self.late.steps))
        self.nmpc_long_costs: Floats | None = None
        #: The NMPC's runs from the shown starts, and why those or its long run are missing.
        self.nmpc: Trajectories | None = None
        self.nmpc_failure = ""
        try:
            self._run_nmpc()
        except (SolveError, ValueError) as error:
            self.nmpc_failure = str(error)

    def _run_nmpc(self) -> None:
        """Run it over the horizon and then, with the same first moves, through the long run."""
        problem = self.problem
        work_per_call = _nmpc_work(problem, len(self.shown))
        if work_per_call * problem.horizon > _MOST_NMPC_WORK:
            self.nmpc_failure = "The NMPC is left out, since it would be slow on a problem of this size."
            return
        nmpc = NMPC(problem)
        self.nmpc = simulate(problem, nmpc, self.shown)
        if work_per_call * self.late.steps > _MOST_NMPC_WORK:
            self.nmpc_failure = "The NMPC's long run is left out, since it would be slow."
            return
        continued = _ContinuedNMPC(nmpc, self.nmpc.inputs)
        self.nmpc_long_costs = stage_costs_of(simulate(problem, continued, self.shown, self.late.steps))

    @cached_property
    def worst(self) -> Trajectories:
        """The run from the worst start. That of a witness has its noise, and lasts until its step."""
        witness, problem = self.verdict.witness, self.problem
        if witness is None:
            return simulate(problem, self.controller, self.worst_start)
        steps = max(problem.horizon, witness.step)
        return simulate(problem, self.controller, witness.start, steps, witness.noise)

    @cached_property
    def pictures(self) -> dict[str, bytes]:
        """The content of a PNG file for each picture, by name."""
        # Matplotlib takes half a second to load, and only reports need it.
        from matplotlib import rc_context

        from .figures import STYLE, png

        with _DRAWING, rc_context(STYLE), np.errstate(all="ignore"):
            return {name: png(figure) for name, figure in self._figures().items()}

    def _figures(self) -> dict[str, Figure]:
        from . import figures

        problem = self.problem
        drawn = {
            "trajectories": figures.trajectories(problem, self.test, self.few, self.nmpc),
            "policy": figures.policy(problem, self.controller),
            "settling": figures.settling(problem, self.late),
        }
        if problem.limits.names:
            drawn["margins"] = figures.margins(problem, [self.test, self.worst])
            drawn["worst"] = figures.trajectories(problem, None, self.worst, None)
        return drawn

    def html(self) -> bytes:
        """Return the page, with the pictures inside it."""
        environment = Environment(
            loader=PackageLoader(__package__, "."),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
        )
        environment.filters |= {"figure": _figure, "labelled": self.problem.labels.axis}
        images = {name: base64.b64encode(png).decode() for name, png in self.pictures.items()}
        template = environment.get_template("page.jinja")
        model = model_in_words(self.problem)
        return template.render(vars(self), images=images, model=model, infinity=math.inf).encode()


class _ContinuedNMPC:
    """Repeats the moves that an NMPC has already found, and then lets it go on."""

    reads_states = True

    def __init__(self, nmpc: NMPC, moves: Floats) -> None:
        self._nmpc, self._moves = nmpc, deque(moves)

    def __call__(self, x: Floats, **others: Any) -> Floats:
        return self._moves.popleft() if self._moves else self._nmpc(x, **others)


def write_report(
    path: str | os.PathLike[str],
    problem: ControlProblem,
    controller: Controller,
    verdict: Verdict | None = None,
    title: str = "Controller",
) -> None:
    """Write a report on a controller, as one HTML file that needs no network.

    It has the verdict, runs beside the NMPC's, the long run, the margins, the worst case and slices of the
    policy. Its plots and tables show the problem's `units` and `time_unit`.

    Args:
        path: The file, which is replaced atomically.
        verdict: From `verify` or `train`. The controller is verified first, unless this is about that very
            controller and problem.
        title: The heading of the page.

    Raises:
        ModelError: If the controller's signals are not the problem's.
        OSError: If the file cannot be written.
    """
    if verdict is None or not verdict.is_about(problem, controller):
        verdict = verify(problem, controller)
    write_atomically(Path(path), ControllerReport(problem, controller, verdict, title).html())


def _nmpc_work(problem: ControlProblem, runs: int) -> float:
    """Estimate the work of one call of the NMPC for so many runs, from the problem's size alone."""
    unknowns = problem.n_unknowns
    one_step = _WORK_PER_UNKNOWN * unknowns + _WORK_PER_PAIR_OF_UNKNOWNS * unknowns**2
    return _WORK_PER_CALL + runs * problem.horizon * one_step


def _figure(value: float, digits: int = 3) -> str:
    """Return a number as the page shows it, with a dash for NaN."""
    return "–" if math.isnan(value) else f"{value:.{digits}g}".replace("inf", "∞").replace("-", "−")
