"""IPOPT on the flattened problem."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from .arrays import Floats, largest
from .comm import Communicator
from .interface import SETBACKS, Result, Solver, Status
from .ipopt_binding import Option, run_ipopt
from .monitor import Monitor
from .nlp import BlockNLP, Point
from .pynumero import FlatNLP
from .reduced.rounds import warm_starts
from .start import WarmStart, restart, starting_point

# IPOPT can stall this far out on an unbounded problem, and call that acceptable.
_RUNAWAY = 1e15
_DEFAULTS: dict[str, Option] = {
    "print_level": 0,
    "sb": "yes",
    # Otherwise a stray ipopt.opt in the working folder overrides the options that the user gives.
    "option_file_name": "",
    "honor_original_bounds": "yes",
    # Without this check, a NaN derivative goes on into MUMPS.
    "check_derivatives_for_naninf": "yes",
    # With MUMPS's own choice, IPOPT cannot take a first step on some models that repeat a constraint.
    "mumps_permuting_scaling": 0,
}


def _warm_options(warm: WarmStart) -> dict[str, Option]:
    options: dict[str, Option] = {"warm_start_init_point": "yes", "mu_init": warm.barrier}
    for name in "bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac":
        options[f"warm_start_{name}"] = warm.push
    return options | {"warm_start_mult_bound_push": warm.barrier}


def _best_warm_start(
    nlp: BlockNLP, cold: Floats, monitor: Monitor, firm_margin: float | None
) -> WarmStart | Result | None:
    """IPOPT's iterations are dear, so it waits for the second round of the feasible-path phase."""
    rounds = list(islice(warm_starts(nlp, cold, monitor, firm_margin), 2))
    # A phase that is stuck far from the limits ends at a worse start than the user's own.
    useful = [each for each in rounds if isinstance(each, Result) or each.ceiling < np.inf]
    return useful[-1] if useful else None


class IpoptSolver(Solver):
    """IPOPT with MUMPS, as CasADi's wheel ships them. Under MPI, every rank solves the whole problem.

    Args:
        options: IPOPT's options. They may also be given as keywords: `IpoptSolver(tol=1e-6)`.
        time_limit: The most seconds.
        reduced_start: Start IPOPT from the result of `SchurSolver`'s feasible-path phase.
    """

    def __init__(
        self,
        options: Mapping[str, Option] | None = None,
        *,
        time_limit: float | None = None,
        reduced_start: bool = False,
        **keywords: Option,
    ) -> None:
        super().__init__(np.inf, time_limit)
        self.reduced_start = reduced_start
        self.options = {**(options or {}), **keywords}
        tol = self.options.get("tol", self.tol)
        self.tol = float(tol) if isinstance(tol, int | float) else self.tol
        self._given_tol = self.tol

    def solve(self, nlp: BlockNLP, monitor: Monitor) -> Result:
        """Run IPOPT on the whole NLP, as `Solver.solve` describes."""
        cold = starting_point(nlp)
        if (earlier := restart(nlp)) is not None:
            with monitor.on_trial():
                result = self._run(nlp, cold, earlier, monitor)
            if result.status not in SETBACKS:
                return result
        warm = _best_warm_start(nlp, cold, monitor, self.firm_margin) if self.reduced_start else None
        return warm if isinstance(warm, Result) else self._run(nlp, cold, warm, monitor)

    def _run(self, nlp: BlockNLP, cold: Floats, warm: WarmStart | None, monitor: Monitor) -> Result:
        options = dict(_DEFAULTS)
        # A relaxed bound would let a root or a logarithm leave its domain.
        shares = np.where(nlp.fragile, 0.0, Point(nlp, cold).bound_relaxations())
        bounded = np.isfinite(nlp.lower) | np.isfinite(nlp.upper)
        options["bound_relax_factor"] = min(1e-8, self.tol) * float(shares[bounded].min(initial=1.0))
        if warm is not None:
            options |= _warm_options(warm)
        options |= self.options
        if self.tol < self._given_tol:
            options["tol"] = self.tol
        if Communicator.world().rank:
            options["print_level"] = 0

        earlier = monitor.iterations
        stopped: Status | None = None

        def proceed(iteration: int, x: Floats, figures: dict[str, float]) -> bool:
            nonlocal stopped
            monitor.iterations = earlier + iteration
            stopped = monitor.report("ipopt", Point(nlp, x), **figures)
            return stopped is None

        if ((equal := nlp.row_lower == nlp.row_upper).sum()) > len(cold):
            # IPOPT refuses more equalities than variables, even if they agree.
            nlp = replace(nlp, row_lower=nlp.row_lower - 1e-9 * equal, row_upper=nlp.row_upper + 1e-9 * equal)
        flat = FlatNLP(nlp, cold) if warm is None else FlatNLP(nlp, warm.x, warm.multipliers)
        result = run_ipopt(
            flat, options, np.zeros(len(cold)) if warm is None else warm.bound_multipliers, proceed
        )
        if result.status is Status.ACCEPTABLE and largest(result.x) > _RUNAWAY * max(1.0, largest(cold)):
            stopped = Status.UNBOUNDED
        return replace(result, status=stopped or result.status, iterations=monitor.iterations).checked(nlp)
