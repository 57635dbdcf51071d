"""Reads a plant's dynamics from a CasADi function, one scalar instruction at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import casadi as ca
import numpy as np
import pyomo.environ as pyo

from ...compile.expressions.formulas import Formulas, expression_of
from ...compile.expressions.functions import FUNCTIONS
from ...errors import ModelError
from ..policy.signals import read_box
from .named_formulas import NamedFormulas, signal_names
from .user_functions import objects

# Each step of a horizon holds several copies of the function, so a larger one would fill the memory.
_MOST_INSTRUCTIONS = 200_000

# In traced code a comparison is named by its symbol, and by whether it is strict.
_less = partial(expression_of, ("<=", (True,)))
_at_most = partial(expression_of, ("<=", (False,)))


def _choose(condition: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` where the condition holds. A constant condition is decided at once."""
    if isinstance(condition, float):
        return then if condition else otherwise
    return pyo.Expr_if(condition, then, otherwise)


def _if_not_zero(value: Any, then: Any, otherwise: Any) -> Any:
    """Choose by a number, as CasADi's truth values are. If it came from a comparison, choose by that."""
    if isinstance(value, pyo.expr.Expr_ifExpression) and all(
        isinstance(arg, float) for arg in value.args[1:]
    ):
        condition, *branches = value.args
        return _choose(condition, *(then if branch else otherwise for branch in branches))
    return _choose(expression_of("==", value, 0.0), otherwise, then)


def _power(base: Any, exponent: Any) -> Any:
    return expression_of("**", base, exponent)


#: By the name of CasADi's operation, without "OP_".
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name.upper(): partial(expression_of, name) for name, item in FUNCTIONS.items() if not item.fixed_only},
    "ASSIGN": lambda a: a,
    "ADD": lambda a, b: a + b,
    "SUB": lambda a, b: a - b,
    "MUL": lambda a, b: a * b,
    "DIV": partial(expression_of, "/"),
    "NEG": lambda a: -a,
    "TWICE": lambda a: 2 * a,
    "INV": partial(expression_of, "/", 1.0),
    "SQ": lambda a: a**2,
    "POW": _power,
    "CONSTPOW": _power,
    "FABS": abs,
    "FMIN": partial(expression_of, "min"),
    "FMAX": partial(expression_of, "max"),
    "HYPOT": lambda a, b: expression_of("sqrt", a**2 + b**2),
    "LOG1P": lambda a: expression_of("log", 1 + a),
    "EXPM1": lambda a: expression_of("exp", a) - 1,
    "SIGN": lambda a: _choose(_less(0.0, a), 1.0, _choose(_less(a, 0.0), -1.0, 0.0)),
    "COPYSIGN": lambda a, b: _choose(_less(b, 0.0), -abs(a), abs(a)),
    "LT": lambda a, b: _choose(_less(a, b), 1.0, 0.0),
    "LE": lambda a, b: _choose(_at_most(a, b), 1.0, 0.0),
    "EQ": lambda a, b: _choose(expression_of("==", a, b), 1.0, 0.0),
    "NE": lambda a, b: _choose(expression_of("==", a, b), 0.0, 1.0),
    "NOT": lambda a: _if_not_zero(a, 0.0, 1.0),
    "AND": lambda a, b: _if_not_zero(a, _if_not_zero(b, 1.0, 0.0), 0.0),
    "OR": lambda a, b: _if_not_zero(a, 1.0, _if_not_zero(b, 1.0, 0.0)),
    "IF_ELSE_ZERO": lambda a, b: _if_not_zero(a, b, 0.0),
}
_OPERATION_NAMES = {
    code: name.removeprefix("OP_") for name, code in vars(ca).items() if name.startswith("OP_")
}


def read_casadi(
    function: Any, signals: Sequence[str] | None, declarations: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the declarations, with `dynamics` and any `equations` taken from the function."""
    if not isinstance(function, ca.Function):
        raise ModelError(f"The dynamics must be a casadi.Function, not {type(function).__name__}")
    for what in "states", "inputs":
        read_box(declarations.get(what, {}), what)
    x, u, z = (list(declarations.get(what, ())) for what in ("states", "inputs", "algebraic"))
    declared = signal_names(declarations)
    takes_signals = function.n_in() > 2 + bool(z)
    if signals is None:
        signals = declared if takes_signals else []
    p = list(signals)
    if unknown := [name for name in p if name not in declared]:
        raise ModelError(f"signals names {', '.join(unknown)}, which the problem does not declare")
    arguments = {"x": x, "u": u} | ({"z": z} if z else {}) | ({"p": p} if p or takes_signals else {})
    # Vectors with just these names may come in any order.
    if set(function.name_in()) == set(arguments):
        arguments = {name: arguments[name] for name in function.name_in()}
    results = {"ode": x} | ({"alg": z} if z else {})
    if set(function.name_out()) == set(results):
        results = {name: results[name] for name in function.name_out()}
    _check_sizes("take", arguments, [function.numel_in(index) for index in range(function.n_in())])
    _check_sizes("return", results, [function.numel_out(index) for index in range(function.n_out())])

    model = pyo.ConcreteModel()
    model.given = pyo.Var(range(len(x + z + u + p)))
    variables = objects(model.given.values())
    by_argument = dict(zip("xzup", np.split(variables, np.cumsum([len(x), len(z), len(u)])), strict=True))
    found = _expressions(_scalar_form(function), [by_argument[name] for name in arguments])
    formulas = {name: Formulas(rows, variables) for name, rows in zip(results, found, strict=True)}
    names = x + z, u, p
    functions = {"dynamics": NamedFormulas(formulas["ode"], names, x)}
    if z:
        functions["equations"] = NamedFormulas(formulas["alg"], names, z, "==")
    return dict(declarations, **functions)


def _check_sizes(verb: str, wanted: Mapping[str, list[str]], sizes: list[int]) -> None:
    if sizes != [len(names) for names in wanted.values()]:
        parts = ", ".join(f"{what} of size {len(names)}" for what, names in wanted.items())
        raise ModelError(
            f"For this problem the CasADi function must {verb} {parts}, but its sizes are {sizes}"
        )


def _scalar_form(function: ca.Function) -> ca.Function:
    """Return the same function with dense vectors, and no calls of others."""
    if function.has_free():
        raise ModelError(f"The CasADi function has the free symbols {', '.join(function.get_free())}")
    vectors = [ca.SX.sym(f"argument{index}", function.numel_in(index)) for index in range(function.n_in())]
    try:
        shaped = [ca.reshape(vector, *function.size_in(index)) for index, vector in enumerate(vectors)]
        results = [ca.densify(ca.vec(result)) for result in function.expand().call(shaped, True, False)]
    except RuntimeError as error:
        raise ModelError(_needs_formula(str(error).strip().rpartition("\n")[2])) from None
    scalar = ca.Function("scalar", vectors, results)
    if scalar.n_instructions() > _MOST_INSTRUCTIONS:
        raise ModelError(f"The CasADi function has more than the limit of {_MOST_INSTRUCTIONS:,} operations")
    return scalar


def _needs_formula(reason: str) -> str:
    return (
        f"The CasADi function is not a plain formula: {reason}. In place of an integrator, give the "
        "derivatives; of a root finder, `algebraic`; and of an interpolant, a graphopt.LookupTable"
    )


def _expressions(function: ca.Function, arguments: Sequence[Any]) -> list[list[Any]]:
    """Run the function's instructions on Pyomo's variables."""
    work: dict[int, Any] = {}
    results: list[list[Any]] = [[math.nan] * function.numel_out(index) for index in range(function.n_out())]
    for index in range(function.n_instructions()):
        name = _OPERATION_NAMES[function.instruction_id(index)]
        read, written = function.instruction_input(index), function.instruction_output(index)
        if name == "CONST":
            work[written[0]] = function.instruction_constant(index)
        elif name == "INPUT":
            work[written[0]] = arguments[read[0]][read[1]]
        elif name == "OUTPUT":
            results[written[0]][written[1]] = work[read[0]]
        elif name in _OPERATIONS:
            work[written[0]] = _OPERATIONS[name](*(work[place] for place in read))
        elif name == "CALL":
            raise ModelError(_needs_formula("it calls a function that cannot be expanded"))
        else:
            raise ModelError(f"The CasADi function uses {name.lower()}, which graphopt cannot differentiate")
    return results
