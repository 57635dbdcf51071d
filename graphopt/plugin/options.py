"""Reads solver options, which have IPOPT's names."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from ..solvers import HighsSolver
from ..solvers.interface import BaseSolver
from ..solvers.schur import SerialSchurSolver

logger = logging.getLogger("graphopt")

# These steer IPOPT's own path or its printing. None of them changes what counts as a solution.
_WITHOUT_EFFECT = """
    linear_solver linear_system_scaling linear_scaling_on_demand hsllib pardisolib ma[0-9][0-9]_* mumps_*
    pardiso_* pardisomkl_* spral_* wsmp_* mu_init mu_strategy mu_oracle mu_min mu_max mu_max_fact
    mu_linear_decrease_factor mu_superlinear_decrease_power adaptive_mu_* barrier_tol_factor
    mehrotra_algorithm bound_push bound_frac slack_bound_push slack_bound_frac bound_mult_init_val
    bound_mult_init_method constr_mult_init_max least_square_init_* bound_relax_factor honor_original_bounds
    warm_start_bound_* warm_start_slack_bound_* warm_start_mult_* acceptable_* hessian_approximation
    limited_memory_* hessian_constant jac_c_constant jac_d_constant nlp_scaling_max_gradient
    nlp_scaling_min_value alpha_for_y recalc_y max_soc watchdog_* line_search_method accept_every_trial_step
    expect_infeasible_problem* start_with_resto required_infeasibility_reduction max_resto_iter
    max_refinement_steps min_refinement_steps fixed_variable_treatment check_derivatives_for_naninf
    halt_on_ampl_error print_user_options print_timing_statistics print_frequency_* print_info_string
    file_print_level inf_pr_output sb wantsol
""".split()  # noqa: SIM905


def _positive(value: Any) -> float:
    if not float(value) > 0:
        raise ValueError("it must be positive")
    return float(value)


def _count(value: Any) -> int:
    if not (float(value) >= 0 and float(value).is_integer()):
        raise ValueError("it must be a whole number, zero or more")
    return int(float(value))


def _one_of(*choices: str) -> Callable[[Any], str]:
    def chosen(value: Any) -> str:
        word = ("no", "yes")[value] if isinstance(value, bool) else str(value).lower()
        if word not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}")
        return word

    return chosen


_READERS: dict[str, Callable[[Any], Any]] = {
    "tol": _positive,
    "constr_viol_tol": _positive,
    "dual_inf_tol": _positive,
    "compl_inf_tol": _positive,
    "max_iter": _count,
    "max_cpu_time": _positive,
    "max_wall_time": _positive,
    "print_level": _count,
    "output_file": str,
    "warm_start_init_point": _one_of("yes", "no"),
    "nlp_scaling_method": _one_of("none", "user-scaling", "gradient-based", "equilibration-based"),
    "structure": _one_of("yes", "no"),
    "method": _one_of("auto", "explicit", "clustering", "lbfgs"),
    "reduced_start": _one_of("yes", "no"),
}


@dataclass(frozen=True)
class Options:
    """The options of one solve. Their defaults are here, and their meanings are in the manual."""

    tol: float = 1e-8
    constr_viol_tol: float = math.inf
    dual_inf_tol: float = math.inf
    compl_inf_tol: float = math.inf
    max_iter: int = 3000
    max_cpu_time: float = math.inf
    max_wall_time: float = math.inf
    print_level: int = 5
    output_file: str | None = None
    #: None leaves it to the solver, which resumes from its own last solution of the model.
    warm_start_init_point: str | None = None
    nlp_scaling_method: str = "user-scaling"
    structure: str = "yes"
    method: Any = "auto"
    reduced_start: str = "yes"

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Options:
        """Numbers may be given as text, as they may to the ipopt program."""
        values = {}
        for key, value in given.items():
            # Pyomo sends an option with this prefix to IPOPT's options file.
            name = str(key).removeprefix("OF_")
            if value is None:
                continue
            if name not in _READERS:
                _pass_over(name)
                continue
            try:
                values[name] = _READERS[name](value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"The option {name} cannot be {value!r}: {error}") from None
        return cls(**values)

    @property
    def seconds(self) -> float:
        """A solve uses one thread, so both limits are taken on the clock."""
        return min(self.max_cpu_time, self.max_wall_time)

    def solver(self, has_integers: bool, seconds: float) -> BaseSolver:
        """It runs on this rank alone, since under MPI each rank has a model of its own, as in mpi-sppy."""
        if has_integers:
            return HighsSolver(time_limit=seconds)
        return SerialSchurSolver(
            self.method,
            tol=min(self.tol, self.constr_viol_tol, self.dual_inf_tol, self.compl_inf_tol),
            max_iter=self.max_iter,
            time_limit=seconds,
            reduced_start=self.reduced_start == "yes",
        )


@cache
def _pass_over(name: str) -> None:
    """Warn of an option that has no effect, once in a program. Refuse any other, every time."""
    if not any(fnmatchcase(name, pattern) for pattern in _WITHOUT_EFFECT):
        close = get_close_matches(name, [*_READERS, *filter(str.isidentifier, _WITHOUT_EFFECT)], 1)
        advice = f"Did you mean {close[0]}?" if close else f"It has {', '.join(_READERS)}."
        raise ValueError(f"graphopt has no option {name}. {advice}")
    logger.warning("The option %s tunes IPOPT's own method, and has no effect on graphopt.", name)
