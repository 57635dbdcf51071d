"""Times the layers beside their peers, on one core. Name the parts to run, or none for all of them."""

import os
import statistics
import sys
import time
from types import SimpleNamespace

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1")

import casadi as ca
import numpy as np
import pyomo.environ as pyo
import torch

from graphopt import ModelGraph
from graphopt.layers import GraphLayer, QPLayer

torch.set_default_dtype(torch.float64)
REPEATS = 3


def timed(work, *arguments):
    began = time.process_time()
    result = work(*arguments)
    return time.process_time() - began, result


def random_qps(batch, n, m):
    root, G = torch.rand(batch, n, n), torch.randn(batch, m, n)
    h = (G @ torch.randn(batch, n, 1))[..., 0] + torch.rand(batch, m)
    return root @ root.mT + 1e-3 * torch.eye(n), torch.randn(batch, n), G, h


def both_passes(layer, problem):
    z = layer(*(part.detach().requires_grad_() for part in problem))
    z.sum().backward()
    return z.detach()


def dense():
    """Each call gets new data, and all four arguments need gradients. Errors are the largest against ours."""
    from qp_peers import PEERS  # No other part needs these to be installed.

    for batch, n, m in (
        (64, 10, 10),
        (1024, 10, 20),
        (256, 30, 60),
        (1024, 50, 50),
        (128, 100, 100),
        (64, 200, 200),
    ):
        layers = {"graphopt": QPLayer()} | {name: make(batch, n, m) for name, make in PEERS.items()}
        seconds, errors = {name: [] for name in layers}, dict.fromkeys(layers, 0.0)
        for _ in range(1 + REPEATS):
            problem, found = random_qps(batch, n, m), {}
            for name, layer in layers.items():
                took, found[name] = timed(both_passes, layer, problem)
                seconds[name].append(took)
                errors[name] = max(errors[name], float((found[name] - found["graphopt"]).abs().max()))
        ours, *theirs = medians = [statistics.median(runs[1:]) for runs in seconds.values()]
        cells = (
            f"{name} {1e3 * took:.1f} ms ({errors[name]:.0e})"
            for name, took in zip(layers, medians, strict=True)
        )
        print(f"{batch} × {n} × {m}:", *cells, f"ratio {min(theirs) / ours:.1f}", sep="  ", flush=True)


def sparse(n=5000):
    """A smooth, bounded signal near a noisy one, with limited steps."""

    def bands(values, offsets, rows):
        return torch.sparse.spdiags(
            torch.tensor(values)[:, None].expand(-1, n), torch.tensor(offsets), (rows, n)
        )

    steps, layer = bands([1.0, -1.0], [0, 1], n - 1), QPLayer()
    Q, G = bands([-1.0, 3.0, -1.0], [-1, 0, 1], n), torch.cat([steps, -steps])
    for call in "first", "second":
        forward, z = timed(
            layer,
            *(
                part.detach().requires_grad_()
                for part in (Q, torch.randn(n), G, torch.full((2 * n - 2,), 0.3))
            ),
        )
        print(
            f"{call} call: forward {forward:.2f} s, backward {timed(z.sum().backward)[0]:.3f} s", flush=True
        )


def oscillator(x, u, _):
    return (1 - x[1] ** 2) * x[0] - x[1] + u, x[0]


def cart_pole(x, u, maths):
    sin, cos = maths.sin(x[2]), maths.cos(x[2])
    push = (u + 0.05 * x[3] ** 2 * sin) / 1.1
    spin = (9.81 * sin - cos * push) / (0.5 * (4 / 3 - cos**2 / 11))
    return x[1], push - 0.05 * spin * cos / 1.1, x[3], spin


PLANTS = (
    SimpleNamespace(slopes=oscillator, n=2, steps=20, dt=0.1, force=1.0, spread=1.0),
    SimpleNamespace(slopes=cart_pole, n=4, steps=40, dt=0.05, force=10.0, spread=0.3),
)


def mpc_layer(p):
    graph, m = ModelGraph(), pyo.ConcreteModel()
    m.x, m.u = (
        pyo.Var(range(p.steps + 1), range(p.n), initialize=0),
        pyo.Var(range(p.steps), bounds=(-p.force, p.force)),
    )
    m.x[0, :].fix()
    m.dynamics = pyo.ConstraintList()
    for k in range(p.steps):
        for i, slope in enumerate(p.slopes(list(m.x[k, :]), m.u[k], pyo)):
            m.dynamics.add(m.x[k + 1, i] == m.x[k, i] + p.dt * slope)
    m.cost = pyo.Objective(expr=sum(x**2 for x in m.x.values()) + 0.1 * sum(u**2 for u in m.u.values()))
    graph.add_node("mpc", m)
    return GraphLayer(graph, [list(m.x[0, :])], [m.u])


def mpc_loop(p):
    """With CasADi and IPOPT."""
    start, x, u = ca.SX.sym("start", p.n), ca.SX.sym("x", p.n, p.steps), ca.SX.sym("u", p.steps)
    before = ca.horzcat(start, x)
    gaps = [
        x[:, k] - before[:, k] - p.dt * ca.vertcat(*p.slopes(before[:, k], u[k], ca)) for k in range(p.steps)
    ]
    nlp = {
        "x": ca.vertcat(u, ca.vec(x)),
        "p": start,
        "f": ca.sumsqr(x) + 0.1 * ca.sumsqr(u),
        "g": ca.vertcat(*gaps),
    }
    solver = ca.nlpsol("mpc", "ipopt", nlp, {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}})
    upper = np.append(np.full(p.steps, p.force), np.full(p.n * p.steps, np.inf))
    return lambda starts: np.array(
        [solver(p=each, lbx=-upper, ubx=upper, lbg=0, ubg=0)["x"].full()[: p.steps, 0] for each in starts]
    )


def fatrop_loop(p):
    """It needs the unknowns in the order x₀, u₀, x₁, …, and each step's rows together."""
    start, table, last = ca.SX.sym("start", p.n), ca.SX.sym("w", p.n + 1, p.steps), ca.SX.sym("last", p.n)
    x, u = ca.horzcat(table[:-1, :], last), table[-1, :]
    rows = [x[:, k + 1] - x[:, k] - p.dt * ca.vertcat(*p.slopes(x[:, k], u[k], ca)) for k in range(p.steps)]
    rows.insert(1, x[:, 0] - start)
    nlp = {
        "x": ca.vertcat(ca.vec(table), last),
        "p": start,
        "f": ca.sumsqr(x[:, 1:]) + 0.1 * ca.sumsqr(u),
        "g": ca.vertcat(*rows),
    }
    options = {
        "print_time": False,
        "calc_lam_p": False,
        "structure_detection": "auto",
        "equality": [True] * nlp["g"].numel(),
        "fatrop": {"print_level": 0, "tol": 1e-8},
    }
    solver = ca.nlpsol("mpc", "fatrop", nlp, options)
    upper = ca.DM(np.resize([np.inf] * p.n + [p.force], nlp["x"].numel()))
    bounds = {"lbx": -upper, "ubx": upper, "lbg": 0, "ubg": 0}
    return lambda starts: np.array(
        [solver(p=each, **bounds)["x"].full()[p.n :: p.n + 1, 0] for each in starts]
    )


def mpc():
    """256 new starts at each call, with all solvers built beforehand and started from zero."""
    for plant in PLANTS:
        layer, loops, rows = mpc_layer(plant), {"fatrop": fatrop_loop(plant), "IPOPT": mpc_loop(plant)}, []
        for _ in range(1 + REPEATS):
            starts = (plant.spread * (2 * torch.rand(256, plant.n) - 1)).requires_grad_()
            forward, (u,) = timed(layer, starts)
            rows.append([forward, timed(u.sum().backward)[0]])
            for loop in loops.values():
                seconds, expected = timed(loop, starts.detach().numpy())
                assert np.abs(u.detach().numpy() - expected).max() < 1e-3
                rows[-1].append(seconds)
        forward, backward, *theirs = np.median(rows[1:], axis=0)
        print(
            f"{plant.slopes.__name__:11} forward {1e3 * forward:.1f} ms (first {1e3 * rows[0][0]:.0f}), "
            f"backward {backward / forward:.0%} of it",
            *(
                f"{name} {1e3 * seconds:.0f} ms, ratio {seconds / forward:.1f}"
                for name, seconds in zip(loops, theirs, strict=True)
            ),
            sep="; ",
            flush=True,
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (dense, sparse, mpc)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}", flush=True)
        parts[name]()
