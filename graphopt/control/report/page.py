"""Gathers what is known of a controller, and renders it as one HTML file."""

import base64
import math
import os
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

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

# The number of runs that are drawn beside the NMPC's.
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
    def __init__(self, problem: ControlProblem, controller: Controller, verdict: Verdict, title: str) -> None:
        problem = derived(problem)
        self.problem, self.controller, self.verdict, self.title = problem, controller, verdict, title
        starts = problem.test_starts()
        self.test, self.late = simulate(problem, controller, starts), long_run(problem, controller)
        #: Test starts of rising cost, up to the dearest.
        ranks = np.linspace(0, len(starts) - 1, 2 if problem.is_large else _SHOWN + 1).astype(int)[1:]
        self.shown = starts[np.argsort(self.test.costs)[ranks]]
        self.few = simulate(problem, controller, self.shown)
        self.worst_start = (
            verdict.witness.start if verdict.witness else starts[self.test.violations().argmax()]
        )
        #: The stage costs of a long run from each of those, under this controller and under the NMPC.
        self.long_costs = stage_costs_of(simulate(problem, controller, self.shown, self.late.steps))
        self.nmpc_long_costs: Floats | None = None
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
        moves = list(self.nmpc.inputs[::-1])

        def continued(x: Floats, **others: Any) -> Floats:
            return moves.pop() if moves else nmpc(x, **others)

        vars(continued)["reads_states"] = True
        self.nmpc_long_costs = stage_costs_of(simulate(problem, continued, self.shown, self.late.steps))

    @cached_property
    def pictures(self) -> dict[str, bytes]:
        # Matplotlib takes half a second to load, and only reports need it.
        from matplotlib import rc_context

        from . import figures

        problem, worst = self.problem, simulate(self.problem, self.controller, self.worst_start)
        with _DRAWING, rc_context(figures.STYLE), np.errstate(all="ignore"):
            pictures = {
                "trajectories": figures.trajectories(problem, self.test, self.few, self.nmpc),
                "policy": figures.policy(problem, self.controller),
                "settling": figures.settling(problem, self.late),
            }
            if problem.limits.names:
                pictures["margins"] = figures.margins(problem, [self.test, worst])
                pictures["worst"] = figures.trajectories(problem, None, worst, None)
        return pictures

    def html(self) -> bytes:
        environment = Environment(
            loader=PackageLoader(__package__, "."),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
        )
        environment.filters["figure"] = _figure
        images = {name: base64.b64encode(png).decode() for name, png in self.pictures.items()}
        template = environment.get_template("page.jinja")
        return template.render(vars(self), images=images, model=model_in_words(self.problem)).encode()


def write_report(
    path: str | os.PathLike[str],
    problem: ControlProblem,
    controller: Controller,
    verdict: Verdict | None = None,
    title: str = "Controller",
) -> None:
    """Write a self-contained HTML report.

    The controller is verified first, unless `verdict` is about this controller and this problem.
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
    return "–" if math.isnan(value) else f"{value:.{digits}g}".replace("inf", "∞").replace("-", "−")
