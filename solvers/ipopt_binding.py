"""IPOPT's C interface (IpStdCInterface.h), driven by a PyNumero NLP."""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, c_bool, c_double, c_int, c_void_p
from numbers import Real
from typing import Any

import numpy as np
from numpy.ctypeslib import as_array

from .arrays import Floats
from .blocks import Sparsity
from .interface import Result, Status
from .native import bundled_library, mumps_lock
from .pynumero import FlatNLP

Option = str | int | float

_Reals, _Indices = POINTER(c_double), POINTER(c_int)
_Objective = CFUNCTYPE(c_bool, c_int, _Reals, c_bool, _Reals, c_void_p)
_Constraints = CFUNCTYPE(c_bool, c_int, _Reals, c_bool, c_int, _Reals, c_void_p)
_Jacobian = CFUNCTYPE(c_bool, c_int, _Reals, c_bool, c_int, c_int, _Indices, _Indices, _Reals, c_void_p)
_Hessian = CFUNCTYPE(
    c_bool,
    c_int,
    _Reals,
    c_bool,
    c_double,
    c_int,
    _Reals,
    c_bool,
    c_int,
    _Indices,
    _Indices,
    _Reals,
    c_void_p,
)
_Intermediate = CFUNCTYPE(c_bool, c_int, c_int, *[c_double] * 8, c_int, c_void_p)

_STATUSES = {
    0: Status.OPTIMAL,
    1: Status.ACCEPTABLE,
    2: Status.INFEASIBLE,
    4: Status.UNBOUNDED,
    6: Status.ACCEPTABLE,
    -1: Status.ITERATION_LIMIT,
    -4: Status.TIME_LIMIT,
    -5: Status.TIME_LIMIT,
    -13: Status.EVALUATION_ERROR,
}
_FAILURES = {
    3: "IPOPT's steps became too small",
    -2: "IPOPT's restoration phase failed",
    -3: "IPOPT could not compute a step",
    -102: "IPOPT ran out of memory",
}
# This is IPOPT's return code `Invalid_Option`.
_INVALID_OPTION = -12
# Its integer options are C's ints.
_LARGEST_INT = 2**31 - 1
# Those of IPOPT 3.14. Its C interface cannot be asked for an option's type, and complains of a wrong guess.
_INTEGER_OPTIONS = frozenset(
    """
    accept_after_max_steps acceptable_iter adaptive_mu_kkterror_red_iters derivative_test_first_index
    file_print_level filter_reset_trigger limited_memory_max_history limited_memory_max_skipping
    ma27_print_level ma57_block_size ma57_node_amalgamation ma57_pivot_order ma57_print_level
    ma57_small_pivot_flag ma77_buffer_lpage ma77_buffer_npage ma77_file_size ma77_maxstore ma77_nemin
    ma77_print_level ma86_nemin ma86_print_level ma97_nemin ma97_print_level max_filter_resets max_iter
    max_refinement_steps max_resto_iter max_soc max_soft_resto_iters min_refinement_steps mumps_mem_percent
    mumps_permuting_scaling mumps_pivot_order mumps_print_level mumps_scaling num_linear_variables
    pardiso_iter_coarse_size pardiso_iter_max_levels pardiso_iter_max_row_fill
    pardiso_max_droptol_corrections pardiso_max_iter pardiso_max_iterative_refinement_steps pardiso_msglvl
    print_frequency_iter print_level quality_function_max_section_steps soc_method spral_cpu_block_size
    spral_nemin spral_print_level watchdog_shortened_iter_trigger watchdog_trial_iter_max
    """.split()  # noqa: SIM905
)


def _address(array: Floats) -> c_void_p:
    return c_void_p(array.ctypes.data)


class _Callbacks:
    """The functions that IPOPT calls. An exception cannot cross C, so it is kept and ends the solve."""

    def __init__(self, nlp: FlatNLP) -> None:
        self._nlp = nlp
        self._jacobian = nlp.evaluate_jacobian()
        self.error: BaseException | None = None
        self.all = (
            _Objective(self.guarded(self._objective)),
            _Constraints(self.guarded(self._constraints)),
            _Objective(self.guarded(self._gradient)),
            _Jacobian(self.guarded(self._first_derivatives)),
            _Hessian(self.guarded(self._second_derivatives)),
        )

    def guarded(self, function: Callable[..., bool | None]) -> Callable[..., bool]:
        def call(*arguments: Any) -> bool:
            # IPOPT is outside MUMPS now, so other threads may use it.
            mumps_lock.release()
            try:
                return self.error is None and function(*arguments[:-1]) is not False
            except BaseException as error:
                self.error = error
                return False
            finally:
                mumps_lock.acquire()

        return call

    def _move(self, n: int, x: Any, is_new: bool) -> None:
        if is_new:
            self._nlp.set_primals(as_array(x, (n,)))

    def _objective(self, n: int, x: Any, is_new: bool, out: Any) -> None:
        self._move(n, x, is_new)
        out[0] = self._nlp.evaluate_objective()

    def _gradient(self, n: int, x: Any, is_new: bool, out: Any) -> None:
        self._move(n, x, is_new)
        self._nlp.evaluate_grad_objective(as_array(out, (n,)))

    def _constraints(self, n: int, x: Any, is_new: bool, m: int, out: Any) -> None:
        self._move(n, x, is_new)
        if m:
            self._nlp.evaluate_constraints(as_array(out, (m,)))

    def _first_derivatives(self, n: int, x: Any, is_new: bool, _: int, count: int, *out: Any) -> None:
        self._move(n, x, is_new and bool(x))
        if count > self._nlp.nnz_jacobian():
            # IPOPT refuses rows with no entry at all, so it is given one that is zero.
            for pointer in filter(None, out):
                pointer[0] = 0
        elif out[2] and count:
            as_array(out[2], (count,))[:] = self._nlp.evaluate_jacobian(self._jacobian).data
        elif count:
            _write(self._nlp.jacobian_sparsity, out)

    def _second_derivatives(
        self, n: int, x: Any, is_new: bool, factor: float, m: int, y: Any, _: bool, count: int, *out: Any
    ) -> None:
        self._move(n, x, is_new and bool(x))
        if out[2] and count:
            self._nlp.set_obj_factor(factor)
            self._nlp.set_duals(as_array(y, (m,)) if m else np.empty(0))
            self._nlp.evaluate_hessian_triangle(as_array(out[2], (count,)))
        elif count:
            _write(self._nlp.triangle_sparsity, out)


def _write(sparsity: Sparsity, pointers: tuple[Any, ...]) -> None:
    for indices, pointer in zip(sparsity, pointers, strict=False):
        as_array(pointer, indices.shape)[:] = indices


def _set_option(library: ctypes.CDLL, problem: c_void_p, name: str, value: Option) -> None:
    if isinstance(value, bool):
        value = "yes" if value else "no"
    # Python users write 10 for 10.0 and 1e3 for 1000, and IPOPT insists on the option's own type.
    converted: object = None
    if isinstance(value, str):
        setter, converted = library.AddIpoptStrOption, value.encode()
    elif isinstance(value, Real) and name.rpartition(".")[2] not in _INTEGER_OPTIONS:
        setter, converted = library.AddIpoptNumOption, c_double(float(value))
    elif (
        isinstance(value, Real)
        and (clipped := float(np.clip(float(value), -_LARGEST_INT, _LARGEST_INT))).is_integer()
    ):
        setter, converted = library.AddIpoptIntOption, int(clipped)
    if converted is not None:
        setter.restype = c_bool
        if setter(problem, name.encode(), converted):
            return
    raise ValueError(f"IPOPT has no option {name!r} that takes the value {value!r}")


def run_ipopt(
    nlp: FlatNLP,
    options: Mapping[str, Option],
    bound_multipliers: Floats,
    proceed: Callable[[int, Floats, dict[str, float]], bool],
) -> Result:
    """Solve from the NLP's initial values. `proceed` sees each iterate, and returns False to stop."""
    library = bundled_library("ipopt")
    library.CreateIpoptProblem.restype = c_void_p
    callbacks = _Callbacks(nlp)
    n, m = nlp.n_primals(), nlp.n_constraints()
    problem = c_void_p(
        library.CreateIpoptProblem(
            *(n, _address(nlp.primals_lb()), _address(nlp.primals_ub())),
            *(m, *((_address(nlp.constraints_lb()), _address(nlp.constraints_ub())) if m else (None, None))),
            *(max(nlp.nnz_jacobian(), min(m, 1)), len(nlp.triangle_sparsity.rows), 0, *callbacks.all),
        )
    )
    if not problem:
        raise ValueError("IPOPT refused the problem's dimensions")

    def after_iteration(_mode: int, iteration: int, *figures: float) -> bool:
        current = np.empty(n)
        library.GetIpoptCurrentIterate(
            problem, c_bool(False), n, _address(current), None, None, m, None, None
        )
        _, _, dual_error, barrier, _, regularisation, _, length, _ = figures
        named = {"dual_error": dual_error, "barrier": barrier, "regularisation": regularisation}
        return proceed(iteration, current, named | {"step_length": length})

    x, y = nlp.init_primals().copy(), nlp.init_duals().copy()
    at_lower, at_upper = np.maximum(bound_multipliers, 0.0), np.maximum(-bound_multipliers, 0.0)
    intermediate = _Intermediate(callbacks.guarded(after_iteration))
    try:
        for name, value in options.items():
            _set_option(library, problem, name, value)
        library.SetIntermediateCallback(problem, intermediate)
        with mumps_lock:
            code = library.IpoptSolve(
                problem, _address(x), None, None, *map(_address, (y, at_lower, at_upper)), None
            )
    finally:
        with mumps_lock:
            library.FreeIpoptProblem(problem)
    if callbacks.error is not None:
        raise callbacks.error
    if code == _INVALID_OPTION:
        raise ValueError(f"IPOPT cannot run with these options: {dict(options)}")
    if code in _STATUSES:
        return Result(_STATUSES[code], x, y)
    return Result(Status.FAILED, x, y, detail=_FAILURES.get(code, f"IPOPT returned the code {code}"))
