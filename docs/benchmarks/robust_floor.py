"""The least cost that safe actions can reach in the robust-control study, as a share of robust LQR's.

IPOPT improves each run of a trained policy by choosing all its actions. It knows the ordinary disturbance,
which points nearly the same way everywhere, and so keeps the directions of the policy's run. The plans are
local optima, so the figure is evidence and no proof.
"""

import argparse

import casadi as ca
import numpy as np
import torch
from scipy.linalg import expm
from scipy.stats import qmc

from graphopt.models import robust

#: It rounds off the tip of a norm.
_TIP = 1e-6
#: Plans slide along GᵀPx = 0, where IPOPT needs a rounder tip. It is rounded so that more actions are safe.
_ROUNDING = 0.02


def length(vector):
    return ca.sqrt(ca.sumsqr(vector) + _TIP)


def step_of(certificate, simulator):
    """Return the function that gives a step's next state, its cost, and V̇ + αV at worst."""
    system, P = certificate.system, certificate.P
    x, u = ca.SX.sym("x", system.states), ca.SX.sym("u", system.actions)
    heading = ca.SX.sym("heading", system.disturbances)
    bound, rates = length(system.C @ x + system.D @ u), np.hstack([system.A, system.B, system.G])
    flow = expm(simulator.step * np.pad(rates, ((0, rates.shape[1] - len(rates)), (0, 0))))[: len(rates)]
    following = flow @ ca.vertcat(x, u, bound * heading / length(heading))
    cost = simulator.step * (ca.bilin(system.Q, x, x) + ca.bilin(system.R, u, u))
    calm = ca.dot(P @ x, 2 * (system.A @ x + system.B @ u) + system.alpha * x)
    exposure, tip = system.G.T @ P @ x, _ROUNDING * np.linalg.norm(system.G.T @ P, 2) * length(x)
    growth = (calm + 2 * bound * (length(ca.vertcat(exposure, tip)) - tip)) / np.linalg.norm(P, 2)
    return ca.Function("step", [x, u, heading], [following, cost, growth])


@torch.no_grad()
def costs_of(policy, simulator, count):
    """Return those of robust LQR, of the policy, and of the best plan or else NaN, from each start."""
    certificate, system = policy.certificate, simulator.system
    steps, n = simulator.steps, system.states
    start, plan = ca.MX.sym("start", n), ca.MX.sym("plan", n + system.actions, steps)
    x, u = plan[:n, :], plan[n:, :]
    headings = ca.MX.sym("headings", system.disturbances, steps)
    following, costs, growths = step_of(certificate, simulator).map(steps)(x, u, headings)
    rows = ca.vertcat(ca.vec(ca.horzcat(start, following[:, :-1]) - x), growths.T)
    nlp = {"x": ca.vec(plan), "p": ca.vertcat(start, ca.vec(headings)), "f": ca.sum2(costs), "g": rows}
    options = {"print_level": 0, "sb": "yes", "tol": 1e-4, "max_iter": 100}
    solver = ca.nlpsol("plan", "ipopt", nlp, {"print_time": False, "ipopt": options})

    def planned(run):
        actions = policy(run)
        data = np.append(run[0], simulator.disturbance.heading(run, actions))
        lower = np.repeat([0.0, -np.inf], [n * steps, steps])
        found = solver(x0=torch.hstack([run, actions]).numpy().ravel(), p=data, lbg=lower, ubg=0)
        return float(found["f"]) if solver.stats()["success"] else np.nan

    starts = torch.tensor(qmc.Sobol(n, rng=0).random(count))
    linear, learned = (
        simulator.run(each, starts, held=True) for each in (robust.linear(certificate.K), policy)
    )
    plans = [planned(run) for run in learned.states[:-1].transpose(0, 1)]
    return np.array([linear.costs.numpy(), learned.costs.numpy(), plans])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[11, 15])
    parser.add_argument("--starts", type=int, default=16)
    arguments = parser.parse_args()
    certificate = robust.synthesize(system := robust.synthetic())
    for seed in arguments.seeds:
        simulator = robust.Simulator(system, robust.Ordinary(system, seed))
        robust.train(policy := robust.Policy(certificate, seed=seed), simulator, seed=seed)
        found = costs_of(policy, simulator, arguments.starts)
        found = found[:, np.isfinite(found[2])]
        linear, learned, plans = found.sum(axis=1)
        print(
            f"Seed {seed}, {found.shape[1]} starts: the policy costs {learned / linear:.3f} of robust LQR, "
            f"and the best plans {plans / linear:.3f}"
        )
