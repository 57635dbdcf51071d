"""The quadruple tank for the baselines, in formulas that take NumPy, JAX or Pyomo values alike."""

import itertools

import numpy as np

LOW, HIGH = np.array([-6.5, -6.5, -10.7, -16.8]), np.array([14.0, 14.0, 13.8, 6.7])
V_LOW, V_HIGH = np.array([-43.4, -35.4]), np.array([16.6, 24.6])
HORIZON, HIDDEN, N_WEIGHTS = 20, 10, 72
TARGET_COST, TARGET_VIOLATION = 582.29, 1e-4
STARTS = np.array(list(itertools.product(*np.linspace(LOW, HIGH, 3).T)))

_LEVELS, _FLOWS = np.array([14, 14, 14.2, 21.3]), np.array([43.4, 35.4])
_OUTLETS = np.array([0.233, 0.242, 0.127, 0.127]) * np.sqrt(2 * 981)
_STEP_OVER_AREA = 3 / np.array([50.27, 50.27, 28.27, 28.27])
_FROM_ROOTS = _OUTLETS[:, None] * (np.eye(4, k=-2) - np.eye(4)) * _STEP_OVER_AREA
_FROM_PUMPS = np.array([[0.4, 0, 0, 0.6], [0, 0.4, 0.6, 0]]) * _STEP_OVER_AREA


def control(weights, z, tanh=np.tanh):
    scaled = (z - (HIGH + LOW) / 2) / ((HIGH - LOW) / 2)
    hidden = tanh(scaled @ weights[:40].reshape(HIDDEN, 4).T + weights[40:50])
    return 30 * tanh(hidden @ weights[50:70].reshape(2, HIDDEN).T + weights[70:]) + (30 - _FLOWS)


def advance(z, v, sqrt=np.sqrt):
    return z + sqrt(z + _LEVELS) @ _FROM_ROOTS + (v + _FLOWS) @ _FROM_PUMPS


def stage_cost(z, v):
    return (z[..., :2] ** 2).sum() + 0.01 * (v**2).sum()


def score(controller):
    """The mean cost and the largest violation from the training starts."""
    z, cost, violation = STARTS, 0.0, 0.0
    for _ in range(HORIZON):
        v = controller(z)
        z = advance(z, v)
        cost += stage_cost(z, v) / len(z)
        violation = max(violation, (z - HIGH).max(), (LOW - z).max())
    return cost, violation


def good_enough(controller):
    cost, violation = score(controller)
    return cost <= TARGET_COST and violation <= TARGET_VIOLATION
