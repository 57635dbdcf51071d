"""Example 1 of Cao and Gopaluni, in which u = x and u = −x are both optimal.

A network that imitates optimal moves averages the two branches, and fails. One that is trained on the cost
picks a branch. `python -m graphopt.models.example1` draws both, as the paper's Figures 1 and 2 do.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from graphopt.control import NMPC, ControlProblem, imitate, simulate, train

HIDDEN, STARTS = 20, 100


def problem() -> ControlProblem:
    """Reach zero in one step, by either of two optimal laws."""
    return ControlProblem(
        states={"x": (-2, 2)},
        inputs={"u": (-3, 3)},
        dynamics=lambda x, u: {"x": x.x**2 - u.u**2},
        stage_cost=lambda x, u: x.x**2,
        horizon=1,
        integrator="discrete",
        terminal="none",
    )


def figures(seeds: int = 4) -> tuple[Figure, float, list[float]]:
    """The picture, and the mean cost between the training starts of the imitation and of each trained law."""
    plant = problem()
    starts, x = plant.grid(STARTS), plant.grid(401)
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    imitation = imitate(plant, HIDDEN, starts=starts)
    left.plot(starts, NMPC(plant)(starts), ".", label="NMPC's moves")
    left.plot(x, imitation(x), label="network")
    left.set(title="Optimize, then train", xlabel="x", ylabel="u")
    costs = []
    for seed in range(seeds):
        controller = train(plant, HIDDEN, starts=starts, seed=seed).controller
        right.plot(x, controller(x), linestyle=(0, (3, seed)), label=f"network from seed {seed}")
        costs.append(simulate(plant, controller, x).cost)
    right.plot(x, np.hstack([x, -x]), color="0.85", linewidth=5, zorder=0)
    right.set(title="Optimize and train", xlabel="x")
    left.legend()
    right.legend()
    return figure, simulate(plant, imitation, x).cost, costs


if __name__ == "__main__":
    picture, imitated, trained = figures()
    path = sys.argv[1] if len(sys.argv) > 1 else "example1.png"
    picture.savefig(path)
    print(f"Mean cost: imitation {imitated:.3g}, optimize and train at most {max(trained):.3g}. Saved {path}")
