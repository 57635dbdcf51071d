"""Tells whether two control problems, or one at two times, state the same thing.

A problem's dictionaries cannot change, but its functions may read variables that do. So the functions are
called, and the expressions that they give are compared, with every constant in them.

Saved controllers hold these digests, so what goes into them must not change from one release to the next.
"""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from ...compile.expressions.trace import Unsupported, trace
from ...errors import ModelError
from ...solvers.arrays import Floats
from ..policy.records import ProblemRecord, digest
from ..policy.signals import read_box
from .local_law import LocalLaw
from .problem import ControlProblem


def fingerprints(problem: ControlProblem) -> dict[str, str]:
    """Return a digest of each part of the statement, as the functions give it now."""
    model, x, u, p = problem.symbols()

    def equations(expressions: Any, model: Any = model) -> Any:
        """Return their traced code, with the name of each variable and the value of each constant."""
        try:
            code, leaves = trace(expressions, literal_powers=True)
        except Unsupported:
            # Finding the scales compiles the functions, and names the one at fault.
            _ = problem.scales
            raise
        if boxes := [name[1] for name in code.names if name[0] == "call"]:
            raise ModelError(f"A control problem cannot be simulated or proved with the {boxes[0]}")
        values = [leaf.name if _belongs_to(model, leaf) else _number(leaf) for leaf in leaves]
        return code.steps, code.roots, values

    def inequalities(rows: list[tuple[str, Any]]) -> Any:
        return [name for name, _ in rows], equations(excess for _, excess in rows)

    stage, end, box = problem.stage(x, u, u, p), problem.end(x, u, p), problem.start_box
    measured = problem.measured(x, p)
    # A derived terminal set is the last row. It counts apart, since the user did not state it.
    n_derived = int(isinstance(problem.terminal, LocalLaw) and problem.terminal.imposed)
    n_stated = len(end.excesses) - n_derived
    parts = {
        "dynamics": [problem.integrator, equations(problem.rates(x, u, p))],
        "sensors": [list(measured), equations(measured.values()), list(problem.noise)],
        "sampling time": problem.sampling_time,
        "horizon": problem.horizon,
        "limits": [
            problem.declared_limits(),
            inequalities(stage.excesses),
            inequalities(end.excesses[:n_stated]),
        ],
        "starts": [box.names, box.lower, box.upper, problem.ranges, box.profiles.ravel(), box.profiled],
        "costs": equations([stage.cost, end.cost]),
    }
    if problem.algebraic:
        own_model, residuals = problem.stated_equations()
        parts["algebraic equations"] = [
            equations(residuals, own_model),
            read_box(problem.algebraic, "algebraic"),
        ]
    if n_derived:
        parts["derived terminal set"] = inequalities(end.excesses[n_stated:])
    return {part: digest(values) for part, values in parts.items()}


def _belongs_to(model: Any, leaf: Any) -> bool:
    return hasattr(leaf, "model") and leaf.model() is model


def _number(leaf: Any) -> float | None:
    value = pyo.value(leaf, exception=False)
    return None if value is None else float(value)


def record_of(problem: ControlProblem) -> ProblemRecord:
    """Return what a verdict keeps of a problem that `derived` has read. No verdict depends on the costs."""
    box, limits = problem.start_box, problem.limits
    n_before_signals = box.signals.start
    starts = _ranges(box.names[:n_before_signals], box.lower[:n_before_signals], box.upper[:n_before_signals])
    signals: dict[str, list[float | None]] = {
        name: [low, high] for name, (low, _, high) in problem.ranges.items()
    }
    return ProblemRecord(
        integrator=problem.integrator,
        dt=problem.sampling_time,
        horizon=int(problem.horizon),
        bounds=_ranges(tuple(problem.states), limits.lower, limits.upper),
        limits=list(limits.names),
        starts=starts | signals,
        fingerprints={part: value for part, value in fingerprints(problem).items() if part != "costs"},
    )


def _ranges(names: tuple[str, ...], lower: Floats, upper: Floats) -> dict[str, list[float | None]]:
    rows = zip(names, np.column_stack([lower, upper]).tolist(), strict=True)
    return {name: [side if np.isfinite(side) else None for side in sides] for name, sides in rows}


def check_unchanged(before: ProblemRecord, after: ProblemRecord) -> None:
    """Raise `ModelError` if a problem changed while it was being worked on."""
    if parts := before.differences(after):
        raise ModelError(
            f"The problem's {' and '.join(parts)} changed during the run. Its functions must give the same "
            "equations at each call, so declare what is random or uncertain in `parameters`."
        )
