"""The farmer of Birge and Louveaux, "Introduction to Stochastic Programming".

A farmer divides 500 acres among wheat, corn and sugar beets before the yields are known. After the harvest,
grain is bought or sold to leave enough for the cattle, and the beets are sold, at a low price above a quota.

    python -m graphopt.models.farmer [SCENARIOS]
"""

from typing import Annotated, Any

import numpy as np
import pyomo.environ as pyo
import typer
from numpy.typing import ArrayLike, NDArray

from graphopt import ModelGraph
from graphopt.io import in_order
from graphopt.solvers import rank

CROPS = ("wheat", "corn", "beets")
LAND = 500.0  # acres
PLANTING_COST = {"wheat": 150.0, "corn": 230.0, "beets": 260.0}  # $/acre
FEED = {"wheat": 200.0, "corn": 240.0, "beets": 0.0}  # t
PURCHASE_PRICE = {"wheat": 238.0, "corn": 210.0}  # $/t
SALE_PRICE = {"wheat": 170.0, "corn": 150.0, "beets": 36.0}  # $/t
BEET_QUOTA, PRICE_ABOVE_QUOTA = 6000.0, 10.0  # t, $/t
MEAN_YIELDS = (2.5, 3.0, 20.0)  # t/acre
TEXTBOOK_YIELDS = np.outer([0.8, 1.0, 1.2], MEAN_YIELDS)


def synthetic_yields(scenarios: int, seed: int = 0) -> NDArray[np.float64]:
    """Independent yields, each uniform within 20% of its mean."""
    low, _, high = TEXTBOOK_YIELDS
    return np.random.default_rng(seed).uniform(low, high, (scenarios, len(CROPS)))


def harvest() -> Any:
    """One scenario: the trade that follows the yields."""
    m = pyo.ConcreteModel()
    m.yields = pyo.Param(CROPS, mutable=True, initialize=0)
    m.acres = pyo.Var(CROPS)
    m.bought = pyo.Var(list(PURCHASE_PRICE), bounds=(0, None))
    m.sold = pyo.Var(CROPS, bounds=lambda _, crop: (0, BEET_QUOTA if crop == "beets" else None))
    m.above_quota = pyo.Var(bounds=(0, None))

    def feed(_: Any, crop: str) -> Any:
        other_trade = -m.above_quota if crop == "beets" else m.bought[crop]
        return m.yields[crop] * m.acres[crop] - m.sold[crop] + other_trade >= FEED[crop]

    m.feed = pyo.Constraint(CROPS, rule=feed)
    m.cost = pyo.Objective(
        expr=sum(price * m.bought[crop] for crop, price in PURCHASE_PRICE.items())
        - sum(price * m.sold[crop] for crop, price in SALE_PRICE.items())
        - PRICE_ABOVE_QUOTA * m.above_quota
    )
    return m


def graph(scenarios: int | None = None, seed: int = 0, *, yields: ArrayLike | None = None) -> ModelGraph:
    """The node "farm" and the equally likely scenarios "harvest".

    By default this is the textbook's instance, which costs −108390 at 170, 80 and 250 acres. Give a number of
    `scenarios` for synthetic yields, or your own `yields` with a row for each scenario.
    """
    if yields is None:
        yields = TEXTBOOK_YIELDS if scenarios is None else synthetic_yields(scenarios, seed)
    yields = np.asarray(in_order(yields, "yields", CROPS), float)
    model = ModelGraph()
    farm = model.add_node("farm")
    farm.acres = pyo.Var(CROPS, bounds=(0, None))
    farm.land = pyo.Constraint(expr=sum(farm.acres.values()) <= LAND)
    farm.cost = pyo.Objective(expr=sum(PLANTING_COST[crop] * farm.acres[crop] for crop in CROPS))
    weights = np.ones(len(yields)) / len(yields)
    model.add_scenarios("harvest", harvest(), {"yields": yields}, {"acres": farm.acres}, weights)
    return model


def main(scenarios: Annotated[int | None, typer.Argument(min=1)] = None) -> None:
    model = graph(scenarios)
    solution = model.solve()
    if rank() == 0:
        print(f"expected cost {solution.objective:.0f} ({'textbook' if scenarios is None else 'synthetic'})")
        for crop, acres in model.nodes["farm"].acres.items():
            print(f"{crop}: {solution.value(acres):.1f} acres")


if __name__ == "__main__":
    typer.run(main)
