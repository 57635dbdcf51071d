"""Checks that share no code with graphopt."""

import cmath
import itertools
import json
import operator
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyomo.environ as pyo

TANK_LOW, TANK_HIGH = np.array([-6.5, -6.5, -10.7, -16.8]), np.array([14, 14, 13.8, 6.7])


_OPERATIONS = {
    "sum": lambda *terms: sum(terms),
    "prod": operator.mul,
    "mon": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
}


def _differentiate(node):
    """An expression's value and its (variable, slope) pairs, by the chain rule and complex steps."""
    if not hasattr(node, "is_expression_type") or not node.is_expression_type():
        free = hasattr(node, "fixed") and not node.fixed
        return pyo.value(node), [(node, 1.0)] * free
    if node.is_named_expression_type():
        return _differentiate(node.expr)
    operation = _OPERATIONS.get(node.getname()) or getattr(cmath, node.getname())
    values, parts = zip(*map(_differentiate, node.args), strict=True)
    pairs = []
    for index, part in enumerate(parts):
        if part:
            slope = (
                1.0
                if node.getname() == "sum"
                else operation(*values[:index], values[index] + 1e-30j, *values[index + 1 :]).imag * 1e30
            )
            pairs += [(variable, slope * inner) for variable, inner in part]
    return operation(*values).real, pairs


def kkt_error(model, dual):
    """The largest error in the KKT conditions of a Pyomo model at its values."""
    objective = next(model.component_data_objects(pyo.Objective, active=True))
    gradient, errors = pyo.ComponentMap(), [0.0]

    def accumulate(expression, factor):
        for variable, slope in _differentiate(expression)[1]:
            gradient[variable] = gradient.get(variable, 0.0) + factor * slope

    def complementary(value, lower, upper, force):
        """A force up needs an active lower bound, and a force down an active upper one."""
        below, above = (
            (np.inf if lower is None else value - lower),
            (np.inf if upper is None else upper - value),
        )
        errors.extend([-below, -above, abs(force) * min(1.0, abs(below if force > 0 else above))])

    accumulate(objective.expr, objective.sense)
    for row in model.component_data_objects(pyo.Constraint, active=True):
        force = objective.sense * dual(row)
        accumulate(row.body, -force)
        complementary(pyo.value(row.body), row.lb, row.ub, force)
    for variable, force in gradient.items():
        complementary(variable.value, variable.lb, variable.ub, force)
    return max(errors)


def relative_kkt_error(model, dual):
    """Like `kkt_error`, but each residual is divided by the size of the terms that it sums, if above 1."""
    objective = next(model.component_data_objects(pyo.Objective, active=True))
    rows = [
        (row, objective.sense * dual(row), *_differentiate(row.body))
        for row in model.component_data_objects(pyo.Constraint, active=True)
    ]
    terms, errors = pyo.ComponentMap(), [0.0]
    for factor, pairs in [
        (objective.sense, _differentiate(objective.expr)[1]),
        *((-force, pairs) for _, force, _, pairs in rows),
    ]:
        for variable, slope in pairs:
            terms.setdefault(variable, []).append(factor * slope)
    scale = pyo.ComponentMap((variable, max(1.0, *map(abs, own))) for variable, own in terms.items())

    def complementary(value, item, size, force):
        below = np.inf if item.lb is None else (value - item.lb) / size
        above = np.inf if item.ub is None else (item.ub - value) / size
        errors.extend([-below, -above, abs(force) * min(1.0, abs(below if force > 0 else above))])

    for row, force, value, pairs in rows:
        size = max([1.0, *(abs(slope * variable.value) for variable, slope in pairs)])
        reach = max((abs(slope) / scale[variable] for variable, slope in pairs), default=0.0)
        complementary(value, row, size, force * reach)
    for variable, own in terms.items():
        complementary(variable.value, variable, max(1.0, abs(variable.value)), sum(own) / scale[variable])
    return float(np.max(errors))


def tank_score(controller, points=3):
    """The mean cost and the largest violation of the paper's plant, on a grid of starts."""
    z = np.array(list(itertools.product(*np.linspace(TANK_LOW, TANK_HIGH, points).T)))
    cost = violation = 0.0
    for _ in range(20):
        v = controller(z)
        assert (v >= [-43.4, -35.4]).all() and (v <= [16.6, 24.6]).all()
        q1, q2, q3, q4 = (
            [0.233, 0.242, 0.127, 0.127] * np.sqrt(2 * 981 * (z + np.array([14, 14, 14.2, 21.3])))
        ).T
        p1, p2 = (v + np.array([43.4, 35.4])).T
        inflow = np.column_stack([q3 - q1 + 0.4 * p1, q4 - q2 + 0.4 * p2, 0.6 * p2 - q3, 0.6 * p1 - q4])
        z = z + 3 * inflow / [50.27, 50.27, 28.27, 28.27]
        cost += ((z[:, :2] ** 2).sum() + 0.01 * (v**2).sum()) / len(z)
        violation = max(violation, (z - TANK_HIGH).max(), (TANK_LOW - z).max())
    return cost, violation


def controller_from_file(path):
    """The function that a controller.json describes, as the docs define it, for inputs with two bounds."""
    file = json.loads(Path(path).read_text())
    (x_center, x_scale), (u_center, u_scale) = (
        np.array([(signal["center"], signal["scale"]) for signal in file[key]]).T
        for key in ("states", "inputs")
    )
    bounds = np.array([(signal["lower"], signal["upper"]) for signal in file["inputs"]]).T

    def control(x):
        signal = (x - x_center) / x_scale
        bypassed = 0 if file.get("bypass") is None else signal @ np.transpose(file["bypass"])
        for layer in file["layers"]:
            sums = signal @ np.transpose(layer["weights"]) + layer["biases"]
            signal = np.tanh(sums + bypassed if layer is file["layers"][-1] else sums)
        return np.clip(u_center + u_scale * signal, *bounds)

    return control


# MPICH's ranks spin while they wait, which starves the others where ranks outnumber the free cores.
_SLEEPING_RANKS = {
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "100",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
}


def run_python(*arguments, ranks=None, **options):
    launcher = [] if ranks is None else [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)]
    if ranks is not None:
        launcher += [word for setting in _SLEEPING_RANKS.items() for word in ("-genv", *setting)]
    command = [*launcher, sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
