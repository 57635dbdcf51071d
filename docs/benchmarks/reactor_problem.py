"""Design of a cooled, stirred reactor for A → B → C, with start-up as the recourse. The data is synthetic.

The design is the volume, cooling area, pressure rating and pump size. A scenario draws the feed,
the catalyst's activity and the fouling, and has 3 states and 2 controls at each of 24 implicit Euler steps.
All quantities are dimensionless.
"""

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from two_stage import TwoStage, ranges

STEPS, STEP = 24, 0.25
INITIAL_STATE = (0.5, 0.0, 0.0)
#: By name, the start and the bounds.
OPERATION = {
    "a": (0.5, 0.0, 2.0),
    "b": (0.3, 0.0, 2.0),
    "temperature": (0.3, -2.0, 3.0),
    "feed": (0.8, 0.1, 3.0),
    "coolant": (0.0, -1.5, 1.0),
}
DESIGN_PRICES = (3.0, 1.0, 1.0, 1.5)


def stage(design, before, now, conditions, exp):
    """One step's cost, its residuals, and its limits (≤ 0). It takes Pyomo scalars or CasADi vectors."""
    volume, area, rating, pump = design
    a, b, temperature, feed, coolant = now
    feed_a, feed_temperature, activity, cleanliness = conditions
    dilution = feed / volume
    wanted, unwanted = activity * exp(temperature) * a, 0.1 * exp(1.5 * temperature) * b
    heat, cooling = 2 * wanted + unwanted, cleanliness * area / volume
    slopes = (
        dilution * (feed_a - a) - wanted,
        wanted - unwanted - dilution * b,
        dilution * (feed_temperature - temperature) + heat - cooling * (temperature - coolant),
    )
    residuals = [now[i] - before[i] - STEP * slope for i, slope in enumerate(slopes)]
    # The vapour pressure, the heat that the coldest coolant could remove with a margin, and the pump.
    limits = [
        exp(0.8 * temperature) * (1 + 0.3 * b) - rating,
        heat - 0.6 * cooling * (temperature + 1.5),
        feed - pump,
    ]
    return feed * (2 + 1.5 * feed - 10 * b) + 0.5 * coolant**2, residuals, limits


class Reactor(TwoStage):
    def __init__(self, scenarios=1000, seed=0):
        rng = np.random.default_rng(seed)
        self.data = {"conditions": rng.uniform([0.8, -0.3, 0.7, 0.7], [1.2, 0.3, 1.3, 1.0], (scenarios, 4))}
        self.first = ranges((4, [1.0, 2.0, 2.0, 1.0], 0.2, 10.0))
        self.own = ranges(*((STEPS, *item) for item in OPERATION.values()))

    def first_cost(self, x):
        return sum(price * x[i] for i, price in enumerate(DESIGN_PRICES))

    def add_scenario(self, block, x, conditions):
        for name, (start, *bounds) in OPERATION.items():
            block.add_component(name, pyo.Var(range(STEPS), initialize=start, bounds=tuple(bounds)))
        block.rows = pyo.ConstraintList()
        design, conditions = list(x.values()), [conditions[i] for i in range(4)]
        before, costs = INITIAL_STATE, []
        for now in zip(*(block.component(name).values() for name in OPERATION), strict=True):
            cost, residuals, limits = stage(design, before, now, conditions, pyo.exp)
            for residual in residuals:
                block.rows.add((residual, 0))
            for limit in limits:
                block.rows.add((None, limit, 0))
            costs.append(cost)
            before = now
        return 2 * sum(costs)

    def casadi_scenario(self, x, y, conditions):
        now = ca.vertsplit(y, STEPS)
        before = [ca.vertcat(initial, now[i][:-1]) for i, initial in enumerate(INITIAL_STATE)]
        cost, residuals, limits = stage(ca.vertsplit(x), before, now, ca.vertsplit(conditions), ca.exp)
        return 2 * ca.sum1(cost), [(ca.vertcat(*residuals), 0, 0), (ca.vertcat(*limits), -np.inf, 0)]
