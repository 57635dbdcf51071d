"""Gathers what is known of a controller, and renders it as one HTML file."""

import base64
import math
import os
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ...errors import LimitError, SolveError
from ...io.atomic import write_atomically
from ..baselines.nmpc import NMPC
from ..model.lqr import derived
from ..model.plant import Trajectories
from ..model.problem import ControlProblem
from ..model.simulation import simulate
from ..policy.controller import Controller
from ..verification import Verdict, verify
from ..verification.long_run import long_run
from ..verification.verdict import model_in_words

_SHOWN, _NMPC_SECONDS = 3, 45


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
        self.nmpc: Trajectories | None = None
        self.nmpc_failure = ""
        try:
            self.nmpc = simulate(problem, _hurried(NMPC(problem), problem.horizon), self.shown)
        except (SolveError, ValueError) as error:
            self.nmpc_failure = str(error)

    @cached_property
    def pictures(self) -> dict[str, bytes]:
        # Matplotlib takes half a second to load, and only reports need it.
        from matplotlib import rc_context

        from . import figures

        problem, worst = self.problem, simulate(self.problem, self.controller, self.worst_start)
        with rc_context(figures.STYLE), np.errstate(all="ignore"):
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
    """Write a self-contained HTML report. Without a verdict, the controller is verified first."""
    write_atomically(
        Path(path),
        ControllerReport(problem, controller, verdict or verify(problem, controller), title).html(),
    )


def _hurried(nmpc: NMPC, steps: int) -> Callable[..., Any]:
    """It gives up once its warm calls show that all the steps would take too long."""
    seconds: list[float] = []

    def timed(x: Any, **extras: Any) -> Any:
        if len(seconds) > 1 and min(seconds) * steps > _NMPC_SECONDS:
            raise LimitError(f"The NMPC is left out, since it would take {min(seconds) * steps:.0f} s.")
        began = time.perf_counter()
        u = nmpc(x, **extras)
        seconds.append(time.perf_counter() - began)
        return u

    return timed


def _figure(value: float, digits: int = 3) -> str:
    return "–" if math.isnan(value) else f"{value:.{digits}g}".replace("inf", "∞").replace("-", "−")
