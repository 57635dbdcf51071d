"""Problems from Hock and Schittkowski, "Test Examples for Nonlinear Programming Codes" (1981).

Each is (start, bounds, statement, optimum). A statement gives the objective, then the constraints.
"""

import math

import pyomo.environ as pyo
from pyomo.environ import cos, exp, log, sin

from graphopt import ModelGraph

FREE, POSITIVE, ROOT2 = (None, None), (0, None), math.sqrt(2)

PROBLEMS = {
    1: ((-2, 1), [FREE, (-1.5, None)], lambda a, b: [100 * (b - a**2) ** 2 + (1 - a) ** 2], 0),
    4: ((1.125, 0.125), [(1, None), POSITIVE], lambda a, b: [(a + 1) ** 3 / 3 + b], 8 / 3),
    5: (
        (0, 0),
        [(-1.5, 4), (-3, 3)],
        lambda a, b: [sin(a + b) + (a - b) ** 2 - 1.5 * a + 2.5 * b + 1],
        -math.sqrt(3) / 2 - math.pi / 3,
    ),
    6: ((-1.2, 1), FREE, lambda a, b: [(1 - a) ** 2, 10 * (b - a**2) == 0], 0),
    7: ((2, 2), FREE, lambda a, b: [log(1 + a**2) - b, (1 + a**2) ** 2 + b**2 == 4], -math.sqrt(3)),
    8: ((2, 1), FREE, lambda a, b: [-1, a**2 + b**2 == 25, a * b == 9], -1),
    9: ((0, 0), FREE, lambda a, b: [sin(math.pi * a / 12) * cos(math.pi * b / 16), 4 * a == 3 * b], -0.5),
    10: ((-10, 10), FREE, lambda a, b: [a - b, -3 * a**2 + 2 * a * b - b**2 + 1 >= 0], -1),
    11: ((4.9, 0.1), FREE, lambda a, b: [(a - 5) ** 2 + b**2 - 25, b >= a**2], -8.498464223),
    12: ((0, 0), FREE, lambda a, b: [a**2 / 2 + b**2 - a * b - 7 * a - 7 * b, 4 * a**2 + b**2 <= 25], -30),
    14: (
        (2, 2),
        FREE,
        lambda a, b: [(a - 2) ** 2 + (b - 1) ** 2, a**2 / 4 + b**2 <= 1, a - 2 * b == -1],
        9 - 2.875 * math.sqrt(7),
    ),
    15: (
        (-2, 1),
        [(None, 0.5), FREE],
        lambda a, b: [100 * (b - a**2) ** 2 + (1 - a) ** 2, a * b >= 1, a + b**2 >= 0],
        306.5,
    ),
    18: ((2, 2), [(2, 50), (0, 50)], lambda a, b: [a**2 / 100 + b**2, a * b >= 25, a**2 + b**2 >= 25], 5),
    19: (
        (20.1, 5.84),
        [(13, 100), (0, 100)],
        lambda a, b: [
            (a - 10) ** 3 + (b - 20) ** 3,
            (a - 5) ** 2 + (b - 5) ** 2 >= 100,
            (b - 5) ** 2 + (a - 6) ** 2 <= 82.81,
        ],
        -6961.81388,
    ),
    26: ((-2.6, 2, 2), FREE, lambda a, b, c: [(a - b) ** 2 + (b - c) ** 4, (1 + b**2) * a + c**4 == 3], 0),
    27: ((2, 2, 2), FREE, lambda a, b, c: [(a - 1) ** 2 / 100 + (b - a**2) ** 2, a + c**2 == -1], 0.04),
    29: ((1, 1, 1), FREE, lambda a, b, c: [-a * b * c, a**2 + 2 * b**2 + 4 * c**2 <= 48], -16 * ROOT2),
    32: (
        (0.1, 0.7, 0.2),
        POSITIVE,
        lambda a, b, c: [(a + 3 * b + c) ** 2 + 4 * (a - b) ** 2, 6 * b + 4 * c - a**3 >= 3, a + b + c == 1],
        1,
    ),
    34: (
        (0, 1.05, 2.9),
        [(0, 100), (0, 100), (0, 10)],
        lambda a, b, c: [-a, b >= exp(a), c >= exp(b)],
        -math.log(math.log(10)),
    ),
    37: (
        (10, 10, 10),
        (0, 42),
        lambda a, b, c: [-a * b * c, pyo.inequality(0, a + 2 * b + 2 * c, 72)],
        -3456,
    ),
    39: ((2, 2, 2, 2), FREE, lambda a, b, c, d: [-a, b == a**3 + c**2, a**2 == b + d**2], -1),
    40: (
        (0.8,) * 4,
        FREE,
        lambda a, b, c, d: [-a * b * c * d, a**3 + b**2 == 1, a**2 * d == c, d**2 == b],
        -0.25,
    ),
    46: (
        (ROOT2 / 2, 1.75, 0.5, 2, 2),
        FREE,
        lambda a, b, c, d, e: [
            (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6,
            a**2 * d + sin(d - e) == 1,
            b + c**4 * d**2 == 2,
        ],
        0,
    ),
    61: (
        (0, 0, 0),
        FREE,
        lambda a, b, c: [
            4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c,
            3 * a - 2 * b**2 == 7,
            4 * a - c**2 == 11,
        ],
        -143.6461422,
    ),
    63: (
        (2, 2, 2),
        POSITIVE,
        lambda a, b, c: [
            1000 - a**2 - 2 * b**2 - c**2 - a * b - a * c,
            8 * a + 14 * b + 7 * c == 56,
            a**2 + b**2 + c**2 == 25,
        ],
        961.7151721,
    ),
    64: (
        (1, 1, 1),
        (1e-5, None),
        lambda a, b, c: [
            5 * a + 5e4 / a + 20 * b + 7.2e4 / b + 10 * c + 1.44e5 / c,
            4 / a + 32 / b + 120 / c <= 1,
        ],
        6299.842428,
    ),
    65: (
        (-5, 5, 0),
        [(-4.5, 4.5), (-4.5, 4.5), (-5, 5)],
        lambda a, b, c: [(a - b) ** 2 + (a + b - 10) ** 2 / 9 + (c - 5) ** 2, a**2 + b**2 + c**2 <= 48],
        0.9535288567,
    ),
    77: (
        (2,) * 5,
        FREE,
        lambda a, b, c, d, e: [
            (a - 1) ** 2 + (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6,
            a**2 * d + sin(d - e) == 2 * ROOT2,
            b + c**4 * d**2 == 8 + ROOT2,
        ],
        0.24150513,
    ),
    78: (
        (-2, 1.5, 2, -1, -1),
        FREE,
        lambda a, b, c, d, e: [
            a * b * c * d * e,
            a**2 + b**2 + c**2 + d**2 + e**2 == 10,
            b * c == 5 * d * e,
            a**3 + b**3 == -1,
        ],
        -2.91970041,
    ),
    100: (
        (1, 2, 0, 4, 0, 1, 1),
        FREE,
        lambda a, b, c, d, e, f, g: [
            (a - 10) ** 2
            + 5 * (b - 12) ** 2
            + c**4
            + 3 * (d - 11) ** 2
            + 10 * e**6
            + 7 * f**2
            + g**4
            - 4 * f * g
            - 10 * f
            - 8 * g,
            2 * a**2 + 3 * b**4 + c + 4 * d**2 + 5 * e <= 127,
            7 * a + 3 * b + 10 * c**2 + d - e <= 282,
            23 * a + b**2 + 6 * f**2 - 8 * g <= 196,
            4 * a**2 + b**2 - 3 * a * b + 2 * c**2 + 5 * f - 11 * g <= 0,
        ],
        680.6300573,
    ),
    106: (
        (5000, 5000, 5000, 200, 350, 150, 225, 425),
        [(100, 1e4), (1e3, 1e4), (1e3, 1e4), *[(10, 1e3)] * 5],
        lambda a, b, c, d, e, f, g, h: [
            a + b + c,
            0.0025 * (d + f) <= 1,
            0.0025 * (e + g - d) <= 1,
            0.01 * (h - e) <= 1,
            a * f - 833.33252 * d - 100 * a + 83333.333 >= 0,
            b * g - 1250 * e - b * d + 1250 * d >= 0,
            c * h - 1250000 - c * e + 2500 * e >= 0,
        ],
        7049.248,
    ),
}


def build(number, split, start=None):
    """The problem on one node, or split into a node for each variable. Also returns its optimum."""
    usual_start, bounds, statement, optimum = PROBLEMS[number]
    graph, x = ModelGraph(), []
    for index, value in enumerate(usual_start if start is None else start):
        node = graph.add_node(f"n{index}") if split or not index else graph.nodes["n0"]
        x.append(pyo.Var(bounds=bounds[index] if isinstance(bounds, list) else bounds))
        node.add_component(f"x{index}", x[-1])
        x[-1].set_value(value, skip_validation=True)
    objective, *relations = statement(*x)
    graph.set_objective(objective)
    graph.link(relations)
    return graph, optimum
