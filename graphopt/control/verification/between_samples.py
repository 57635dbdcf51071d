"""What a verification of the differential equations themselves needs, besides a `Flow`."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..model.integrators import integrator_named
from ..model.plant import plant_of
from ..model.problem import ControlProblem
from ..policy.controller import Controller
from .claims import Claim, starts_anywhere
from .flow import Flow
from .search import corners
from .statements import ABOUT_RUNS
from .verdict import Verdict, Witness

# A flow is chosen for so many points along the runs from the corners.
_POINTS = 256
# A violation is simulated again with so many times the substeps, which leaves little integration error.
_FINER = 4
_AGREEMENT = 0.25  # if the excess changes by less than this share, that error cannot have caused it


def flow_for(problem: ControlProblem, controller: Controller, generator: np.random.Generator) -> Flow | str:
    """Return a validated step that suits this closed loop, or the reason why there is none."""
    if not integrator_named(problem.integrator).continuous:
        return "the model is discrete"
    if unknowns := problem.algebraic_system.unknowns:
        return f"no formula gives {', '.join(unknowns[:3])}"
    claim = Claim.over_the_horizon(problem, controller)
    run = claim.run(claim.at(corners(claim, generator)))
    points = np.concatenate([run.states[:-1], run.inputs, run.signals], axis=2)
    # Early steps are the fastest, so half of the points are taken from the first.
    chosen = [
        rows[generator.permutation(len(rows))[: _POINTS // 2]]
        for rows in (points[0], np.vstack(list(points)))
    ]
    finite = np.vstack([rows[np.isfinite(rows).all(axis=1)] for rows in chosen])
    if not len(finite):
        return "the controller's output is not finite"
    steps = 1 if starts_anywhere(problem) else problem.horizon
    return Flow.suited_to(problem, finite, steps) or "the plant is too stiff, or too large, for Taylor series"


def is_confirmed(problem: ControlProblem, controller: Controller, flow: Flow, witness: Witness) -> bool:
    """Return whether a far finer simulation shows the same failure, so that it is not the integrator's."""
    start, steps = witness.start[None], witness.step
    noise = witness.noise and {name: series[:steps] for name, series in witness.noise.items()}
    signals = problem.start_box.schedule(start, steps, noise)
    run = plant_of(problem, _FINER * flow.simulated_substeps).run(controller, start, steps, signals)
    if witness.excess == np.inf:
        return not run.defined.all()
    # At the same instants, since a peak may lie between them.
    excesses = run.excesses[_FINER - 1 :: _FINER][-flow.simulated_substeps :, 0]
    excess = excesses[:, np.equal(problem.limits.names, witness.limit)].max()
    return bool(abs(excess - witness.excess) < _AGREEMENT * witness.excess)


def combined(sampled: Verdict, continuous: Verdict) -> Verdict:
    """Return the verdict on the sampled model, with all that was found of the differential equations."""
    covers = continuous.status == "proved" and (continuous.scope == "all time" or sampled.scope != "all time")
    effort: dict[str, Any] = {
        "boxes": sampled.boxes + continuous.boxes,
        "seconds": sampled.seconds + continuous.seconds,
    }
    if not covers:
        words = continuous.statement.partition(": ")[2]
        if continuous.status == "proved":
            words = "the limits are proved to hold over the horizon only."
        return replace(sampled, statement=f"{sampled.statement} Between samples, {words}", **effort)
    if not sampled.converges or sampled.offsets is None:
        return replace(continuous, **effort)
    ending = " merge." if continuous.offsets is not None else sampled.statement.partition(ABOUT_RUNS)[2]
    return replace(
        continuous,
        statement=f"{continuous.statement} On the sampled model, it is also proved that runs{ending}",
        converges=True,
        set_point=continuous.set_point or sampled.set_point,
        offsets=sampled.offsets
        if continuous.offsets is None
        else np.maximum(sampled.offsets, continuous.offsets),
        **effort,
    )
