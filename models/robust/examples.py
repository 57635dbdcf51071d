"""The systems of Donti, Roderick, Fazlyab and Kolter (ICLR 2021), drawn by NumPy's legacy generator."""

import numpy as np

from .system import System


def synthetic(feedthrough: bool = False) -> System:
    """Five states, three actions and two disturbances. With `feedthrough`, D ≠ 0."""
    draw = np.random.RandomState(10).randn
    A, B, G, C = draw(5, 5), draw(5, 3), 1.5 * draw(5, 2), draw(2, 5)
    D = 0.01 * draw(2, 3) if feedthrough else None
    root_q, root_r = draw(5, 5), draw(3, 3)
    return System(A, B, G, C, D, root_q.T @ root_q, root_r.T @ root_r)


def microgrid() -> System:
    """A storage unit that steadies the frequency of a diesel-fed grid, per unit."""
    base_voltage, base_power, base_frequency = 585, 1.0015, 3.5
    base_current = base_power / base_voltage
    base_resistance = base_voltage / base_current
    link_resistance, link_capacitance = 50 / base_resistance, 500e-6 * base_resistance
    diesel_lag, droop, inertia, damping = 0.01, 0.04, 0.7305, 0.9
    storage_resistance, storage_current = 0.03 / base_resistance, -2.5 / base_current
    charging, swing = base_frequency / link_capacitance, 1 / (2 * inertia)
    A = [
        [-charging / link_resistance, 0, 0],
        [0, -1 / diesel_lag, -1 / (diesel_lag * droop)],
        [0, swing, -damping * swing],
    ]
    B = [
        [0.585 * charging, -0.4 * charging],
        [0, 0],
        [(1 - 2 * storage_resistance * storage_current) * swing, 0],
    ]
    C = 5 * np.random.RandomState(10).randn(3)
    return System(
        0.001 * np.array(A), np.array(B), [0, 0, -swing], C, Q=np.diag([1, 0.1, 1]), R=0.1 * np.eye(2)
    )
