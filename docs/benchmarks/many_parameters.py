"""Two least-squares estimations of about 5,000 shared parameters, neither of which has a network.

Each has a graph, and a `rollout` for NumPy or JAX that gives the measured states.
"""

import numpy as np
import pyomo.environ as pyo

from graphopt import ModelGraph

NOISE = 0.01


class Estimation:
    """Subclasses give `true`, `guess`, `starts`, `steps`, and a step on arrays and on Pyomo objects."""

    #: The factor on the squared distance of the parameters from their guess.
    prior = 1e-2

    def __init__(self):
        clean = self.rollout(self.true, np)
        self.measured = clean + NOISE * np.random.default_rng(1).normal(size=clean.shape)
        #: What the true parameters cost. A fit is good once it is as close to the data.
        self.good = self.cost(self.true, np)

    def cost(self, theta, xp):
        misses = self.rollout(theta, xp) - self.measured
        return (misses**2).sum() + self.prior * ((theta - self.guess) ** 2).sum()

    def graph(self):
        graph, count = ModelGraph(), len(self.guess)
        master = graph.add_node("master")
        master.theta = pyo.Var(range(count), initialize=dict(enumerate(self.guess)))
        distances = (master.theta[i] - guess for i, guess in enumerate(self.guess.tolist()))
        master.prior = pyo.Objective(expr=self.prior * sum(distance**2 for distance in distances))
        m, shape = pyo.ConcreteModel(), self.measured.shape[1:]
        m.theta, m.x = pyo.Var(range(count)), pyo.Var(*map(range, shape), initialize=1.0)
        m.start = pyo.Param(range(shape[1]), mutable=True, initialize=0.0)
        m.measured = pyo.Param(*map(range, shape), mutable=True, initialize=0.0)
        m.dynamics, theta, state = pyo.ConstraintList(), list(m.theta.values()), list(m.start.values())
        for step in range(self.steps):
            reached = [m.x[step, i] for i in range(shape[1])]
            for variable, value in zip(reached, self.written_step(theta, state, step), strict=True):
                m.dynamics.add(variable == value)
            state = reached
        m.cost = pyo.Objective(expr=sum((m.x[key] - m.measured[key]) ** 2 for key in m.x))
        data = {"start": self.starts, "measured": self.measured}
        graph.add_scenarios("experiment", m, data, {"theta": master.theta})
        return graph

    def rollout(self, theta, xp):
        states = [self.starts]
        for step in range(self.steps):
            states.append(self.step(theta, states[-1], step, xp))
        return xp.stack(states[1:], axis=1)


class Community(Estimation):
    """The growth rates of 70 species and their effects on each other, from 64 runs of a Ricker model."""

    size, steps = 70, 5

    def __init__(self):
        random, n = np.random.default_rng(0), self.size
        self.guess = np.append(-0.5 * np.eye(n), np.full(n, 0.5))
        self.true = self.guess + 0.03 * random.normal(size=len(self.guess))
        self.starts = random.uniform(0.2, 1.8, (64, n))
        super().__init__()

    def step(self, theta, x, _, xp):
        return x * xp.exp(x @ theta[: -self.size].reshape(self.size, -1).T + theta[-self.size :])

    def written_step(self, theta, x, _):
        n = self.size
        effects = (sum(a * b for a, b in zip(theta[i * n : (i + 1) * n], x, strict=True)) for i in range(n))
        return [x[i] * pyo.exp(effect + theta[n * n + i]) for i, effect in enumerate(effects)]


class Ring(Estimation):
    """The conductivity and the reaction rate in each of 2,500 cells of a ring, from 16 experiments."""

    size, steps = 2500, 4

    def __init__(self):
        random = np.random.default_rng(0)
        self.guess = np.full(2 * self.size, -2.0)
        self.true = self.guess + 0.4 * random.normal(size=len(self.guess))
        self.starts = random.uniform(0.2, 1.8, (16, self.size))
        super().__init__()

    def step(self, theta, x, _, xp):
        flows = xp.exp(theta[: self.size]) * (xp.roll(x, -1, axis=1) - x)
        return x + flows - xp.roll(flows, 1, axis=1) - xp.exp(theta[self.size :]) * x**2

    def written_step(self, theta, x, _):
        n = self.size

        def flow(i):
            return pyo.exp(theta[i % n]) * (x[(i + 1) % n] - x[i])

        return [x[i] + flow(i) - flow(i - 1) - pyo.exp(theta[n + i]) * x[i] ** 2 for i in range(n)]
