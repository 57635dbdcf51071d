"""Says in words what a proof has shown and under which assumptions, or why there is none."""

from dataclasses import replace
from decimal import ROUND_CEILING, Context
from typing import Literal

import numpy as np

from ...solvers.arrays import Floats
from ..model.problem import ControlProblem
from .offsets import offsets_of
from .prover import Proof
from .settling import Settling
from .verdict import Statistics, Verdict, Witness, model_in_words

# A statement names only the largest few offsets, since the verdict has them all.
_NAMED_OFFSETS = 4
_NAMED_SIGNALS = 6  # of each kind, so that the sentence stays readable
# Bounds are shown rounded up.
_TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)
#: The words about where runs end begin so.
ABOUT_RUNS = " It is proved that runs"
_NOTHING_TO_PROVE = (
    "Unknown: the problem has no hard limit, so there is nothing to prove. "
    "Bound a state, or add a constraint that is not soft."
)


def proved(
    problem: ControlProblem,
    proof: Proof,
    precision: Literal["single", "double"],
    steps_sought: int,
    between_samples: bool,
) -> Verdict:
    if proof.settling is not None:
        precision = proof.settling.loop.precision
    is_invariant = proof.returning is not None and proof.returning.box is not problem.start_box
    if is_invariant:
        span = "for all time, since one step maps the box of all allowed states into itself."
    elif proof.returning is not None:
        span = f"for all time, since each start is back in that box within {proof.returning.steps} steps."
    elif proof.settling is not None:
        span = "for all time, since each run enters a region about the equilibrium, and never leaves it."
    else:
        sought = f", though a search found no violation up to step {steps_sought}"
        span = f"up to step {problem.horizon}. Nothing is proved of later steps"
        span += f"{sought * (steps_sought > problem.horizon)}."
    ending = f" It is in the terminal set after step {problem.horizon}." * bool(problem.limits.n_terminal)
    other = (
        "in single or double precision" if precision == "single" else "in double precision, but not in single"
    )
    statement = (
        f"Proved: on {model_in_words(problem, between_samples)}, the controller keeps every hard limit "
        f"from every start in the initial box {span}{ending}"
        f"{_assumptions(problem, is_invariant and not ending)} The proof covers the rounding of the "
        f"exported C {other}."
    )
    scope: Literal["all time", "horizon"] = "all time" if proof.is_for_all_time else "horizon"
    verdict = Verdict(
        "proved",
        statement,
        upper=proof.upper,
        scope=scope,
        precision=precision,
        between_samples=between_samples,
    )
    return _with_ending(verdict, proof.settling)


def about_no_limits(problem: ControlProblem, proof: Proof) -> Verdict:
    """Where runs end may be proved all the same."""
    statement = _NOTHING_TO_PROVE
    if proof.settling is not None:
        statement += f" What follows is about {model_in_words(problem)}."
    return _with_ending(Verdict("unknown", statement), proof.settling)


def why_unknown(
    problem: ControlProblem,
    steps_sought: int,
    touched: Witness | None,
    ambiguous: Floats | None,
    statistics: Statistics | None,
) -> str:
    """`ambiguous` is a start from which an implicit step may have several solutions."""
    reason = "and no proof within the budget."
    if touched is not None:
        reason = f"but the controller touches {touched.limit}."
    elif ambiguous is not None:
        reason = (
            f"but the implicit step from {problem.start_box.describe(ambiguous)} could not be shown to have "
            "only one solution. A smaller dt makes that easier."
        )
    sought = f"on {model_in_words(problem)}, no violation was found up to step {steps_sought}"
    return f"Unknown: {sought}, {reason}" + (f" {statistics.describe()}" if statistics else "")


def _with_ending(verdict: Verdict, settling: Settling | None) -> Verdict:
    if settling is None:
        return verdict
    problem, (offsets, set_point, origin) = settling.loop.problem, offsets_of(settling)
    names, settles = list(problem.states), np.isfinite(offsets)
    order = np.argsort(-offsets / problem.scales.states.scale, kind="stable")[(~settles).sum() :]
    words = f"{ABOUT_RUNS} end"
    if settling.converges:
        words = f"{ABOUT_RUNS}{' under the same noise' * bool(problem.noise)} merge, and end"
    words += f" near {origin}"
    if constants := [name for name in problem.ranges if name not in problem.noise]:
        words += f" for constant {_listed(constants)}"
    distances = (f"{_rounded_up(offsets[index])} in {names[index]}" for index in order[:_NAMED_OFFSETS])
    words += f": within {', '.join(distances)}" * bool(len(order))
    words += ", and nearer for their scales in the other states." if len(order) > _NAMED_OFFSETS else "."
    if not settles.all():
        words += f" These states run free: {_listed([names[index] for index in np.flatnonzero(~settles)])}."
    return replace(
        verdict,
        statement=verdict.statement + words,
        converges=settling.converges,
        offsets=offsets,
        set_point=set_point,
    )


def _rounded_up(value: float) -> str:
    return f"{float(_TWO_DIGITS_UP.create_decimal(value)):.2g}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED_SIGNALS} more" * (len(names) > _NAMED_SIGNALS)
    return ", ".join(names[:_NAMED_SIGNALS]) + more


def _assumptions(problem: ControlProblem, any_change: bool) -> str:
    if not problem.ranges:
        return ""
    if any_change:
        return f" This holds however the signals ({_listed(list(problem.ranges))}) vary in their ranges."
    constant = [name for name in problem.ranges if name not in problem.profiles and name not in problem.noise]
    parts = []
    if constant:
        parts.append(f"any constant values in the declared ranges ({_listed(constant)})")
    if problem.profiles:
        parts.append(f"the given profiles of {_listed(list(problem.profiles))}")
    if problem.noise:
        parts.append(f"any sequence of noise within its ranges ({_listed(list(problem.noise))})")
    return f" This holds for {', and '.join(parts)}."
