"""Other ways to control the tank."""

import math
import time
from functools import cache, partial

import numpy as np
import tank
from scipy.optimize import minimize


@cache
def _compiled_loss():
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def root(level):
        return jnp.sqrt(jnp.maximum(level, 1e-9))

    def loss(weights, penalty):
        def step(z, _):
            v = tank.control(weights, z, jnp.tanh)
            z = tank.advance(z, v, root)
            return z, (z, v)

        z, v = jax.lax.scan(step, tank.STARTS, length=tank.HORIZON)[1]
        over = jnp.maximum(jnp.maximum(z - tank.HIGH, tank.LOW - z) + 0.02, 0)
        return (tank.stage_cost(z, v) + penalty * (over**2).sum()) / len(
            tank.STARTS
        ) + 1e-4 * weights @ weights

    compiled = jax.jit(jax.value_and_grad(loss))
    compiled(np.zeros(tank.N_WEIGHTS), 1.0)
    return compiled


def jax_bfgs(seed):
    """Seconds for BFGS on a penalised rollout to reach the target, with JAX's compilation left out.

    It stops within 20 iterations of reaching it.
    """
    loss = _compiled_loss()
    weights = 0.3 * np.random.default_rng(seed).normal(size=tank.N_WEIGHTS)
    iterations, began = 0, time.perf_counter()

    def check(weights):
        nonlocal iterations
        iterations += 1
        if iterations % 20 == 0 and tank.good_enough(partial(tank.control, weights)):
            raise StopIteration

    for penalty in 10.0, 100.0, 1e3, 3e3, 3e3, 3e3:
        weights = minimize(
            loss, weights, (penalty,), "BFGS", jac=True, callback=check, options={"maxiter": 600}
        ).x
        if tank.good_enough(partial(tank.control, weights)):
            return time.perf_counter() - began
    return math.inf


def pyomo_ipopt():
    """Seconds for the full NLP in Pyomo with the ipopt program, from a safe, nearly constant controller."""
    import pyomo.environ as pyo

    began = time.perf_counter()
    guess = 0.3 * np.random.default_rng(0).normal(size=tank.N_WEIGHTS)
    guess[50:70] *= 0.03
    guess[70:] = np.arctanh(47 / 30 - 1)
    m = pyo.ConcreteModel()
    m.unknowns, m.rows = pyo.VarList(), pyo.ConstraintList()

    def variables(values, expressions=(), low=None, high=None):
        new = np.fromiter((m.unknowns.add() for _ in values), object)
        for index, (variable, value) in enumerate(zip(new, values, strict=True)):
            variable.value = float(value)
            variable.bounds = (None, None) if low is None else (low[index], high[index])
        for variable, expression in zip(new, expressions, strict=False):
            m.rows.add(variable == expression)
        return new

    tanh, sqrt = np.frompyfunc(pyo.tanh, 1, 1), np.frompyfunc(pyo.sqrt, 1, 1)
    weights, costs = variables(guess), []
    for z_guess in tank.STARTS:
        z = z_guess
        for _ in range(tank.HORIZON):
            v_guess = tank.control(guess, z_guess)
            z_guess = tank.advance(z_guess, v_guess)
            v = variables(v_guess, tank.control(weights, z, tanh))
            z = variables(z_guess, tank.advance(z, v, sqrt), tank.LOW, tank.HIGH)
            costs.append(tank.stage_cost(z, v))
    m.cost = pyo.Objective(expr=sum(costs) / len(tank.STARTS) + 1e-3 * sum(weights**2))
    pyo.SolverFactory("ipopt").solve(m, options={"tol": 1e-6})
    solved = np.array([weight.value for weight in weights])
    return time.perf_counter() - began, tank.score(partial(tank.control, solved))[0]


def casadi_nmpc():
    """The median seconds of a warm-started NMPC step from the training starts, and the states that it met."""
    import casadi as ca

    start, plan = ca.SX.sym("start", 4), ca.SX.sym("plan", 6, tank.HORIZON)
    z, cost, gaps = np.array(ca.vertsplit(start), object), 0, []
    for step in range(tank.HORIZON):
        v, following = np.split(np.array(ca.vertsplit(plan[:, step]), object), [2])
        gaps += list(following - tank.advance(z, v, np.frompyfunc(ca.sqrt, 1, 1)))
        z, cost = following, cost + tank.stage_cost(following, v)
    ipopt = {"print_level": 0, "sb": "yes", "warm_start_init_point": "yes", "mu_init": 1e-6, "tol": 1e-6}
    ipopt |= {"warm_start_bound_push": 1e-6, "warm_start_mult_bound_push": 1e-6}
    nlp = {"x": ca.vec(plan), "p": start, "f": cost, "g": ca.vertcat(*gaps)}
    solver = ca.nlpsol("nmpc", "ipopt", nlp, {"ipopt": ipopt, "print_time": False, "error_on_fail": True})
    sides = {"lbx": np.append(tank.V_LOW, tank.LOW), "ubx": np.append(tank.V_HIGH, tank.HIGH)}
    bounds = {key: ca.DM(np.tile(side, tank.HORIZON)) for key, side in sides.items()} | {"lbg": 0, "ubg": 0}
    seconds, states, total = [], [], 0.0
    for z in tank.STARTS:
        guess = {"x0": np.tile(np.append([0, 0], z), tank.HORIZON)}
        for step in range(tank.HORIZON):
            began = time.perf_counter()
            found = solver(p=z, **guess, **bounds)
            seconds += [time.perf_counter() - began] * (step > 0)
            rows = {key: found[key].full().reshape(tank.HORIZON, -1) for key in ("x", "lam_x", "lam_g")}
            guess = {f"{key}0": np.vstack([part[1:], part[-1:]]).ravel() for key, part in rows.items()}
            states.append(z)
            z = tank.advance(z, rows["x"][0, :2])
            total += tank.stage_cost(z, rows["x"][0, :2])
    assert abs(total / len(tank.STARTS) - 582.18) < 0.01
    return float(np.median(seconds)), states
