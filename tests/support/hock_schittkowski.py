"""Problems from Hock and Schittkowski, "Test Examples for Nonlinear Programming Codes" (1981).

Each is (start, bounds, statement, optimum). A statement gives the objective, then the constraints.
"""

import math

import pyomo.environ as pyo
from pyomo.environ import cos, exp, log, sin

from graphopt import ModelGraph

FREE, POSITIVE, ROOT2 = (None, None), (0, None), math.sqrt(2)


def _transformer(a, b, c, d, e, f):
    first, second = a * d * (a + b + c), b * c * (a + 1.57 * b + d)
    return [
        (0.0204 + 0.0607 * e**2) * first + (0.0187 + 0.0437 * f**2) * second,
        0.001 * a * b * c * d * e * f >= 2.07,
        0.00062 * e**2 * first + 0.00058 * f**2 * second <= 1,
    ]


def _reactors(a, b, c, d, e, f, g, h):
    cost = 0.4 * a**0.67 * g**-0.67 + 0.4 * b**0.67 * h**-0.67 + 10 - a - b
    return [
        cost,
        0.0588 * e * g + 0.1 * a <= 1,
        0.0588 * f * h + 0.1 * (a + b) <= 1,
        4 * c / e + 2 * c**-0.71 / e + 0.0588 * c**-1.3 * g <= 1,
        4 * d / f + 2 * d**-0.71 / f + 0.0588 * d**-1.3 * h <= 1,
        pyo.inequality(1, cost, 4.2),
    ]


def _hexagon(a, b, c, d, e, f, g, h, i):
    areas = [a * d - b * c, c * i, -e * i, e * h - f * g]
    diagonals = [
        (c, d),
        (0, i),
        (e, f),
        (a, b - i),
        (a - e, b - f),
        (a - g, b - h),
        (c - e, d - f),
        (c - g, d - h),
        (g, h - i),
    ]
    return [-sum(areas) / 2, *(x**2 + y**2 <= 1 for x, y in diagonals), *(area >= 0 for area in areas)]


def _equilibrium(*x):
    energies = (-6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179)
    n = [exp(value) for value in x]
    return [
        sum(n[j] * (energy + x[j] - log(sum(n))) for j, energy in enumerate(energies)),
        n[0] + 2 * n[1] + 2 * n[2] + n[5] + n[9] == 2,
        n[3] + 2 * n[4] + n[5] + n[6] == 1,
        n[2] + n[6] + n[7] + 2 * n[8] + n[9] == 1,
    ]


def _wong(a, b, c, d, e, f, g, h, i, j):
    squares = [(1, c - 10), (4, d - 5), (1, e - 3), (2, f - 1), (5, g), (7, h - 11), (2, i - 10), (1, j - 7)]
    return [
        a**2 + b**2 + a * b - 14 * a - 16 * b + 45 + sum(weight * gap**2 for weight, gap in squares),
        4 * a + 5 * b - 3 * g + 9 * h <= 105,
        10 * a - 8 * b - 17 * g + 2 * h <= 0,
        -8 * a + 2 * b + 5 * i - 2 * j <= 12,
        3 * (a - 2) ** 2 + 4 * (b - 3) ** 2 + 2 * c**2 - 7 * d <= 120,
        5 * a**2 + 8 * b + (c - 6) ** 2 - 2 * d <= 40,
        (a - 8) ** 2 / 2 + 2 * (b - 4) ** 2 + 3 * e**2 - f <= 30,
        a**2 + 2 * (b - 2) ** 2 - 2 * a * b + 14 * e - 6 * f <= 0,
        -3 * a + 6 * b + 12 * (i - 8) ** 2 - 7 * j <= 0,
    ]


def _membranes(a, b, c, d, e, f, g, h, i, j, k, m, n):
    return [
        k + m + n,
        c >= b,
        b >= a,
        0.002 * (g - h) <= 1,
        pyo.inequality(50, k + m + n, 250),
        *(area >= (1.262626 - 1.231059 * x) * flow for area, x, flow in ((k, a, h), (m, b, i), (n, c, j))),
        *(y >= 0.03475 * x + 0.975 * x * y - 0.00975 * x**2 for x, y in ((a, d), (b, e), (c, f))),
        e * g - a * h - d * g + d * h >= 0,
        0.002 * (b * i + e * h - a * h - f * i) + e + f <= 1,
        b * i - c * j - f * i - 500 * b + 500 * f + b * j >= 0,
        b - 0.002 * (b * j - c * j) >= 0.9,
    ]


def _dispatch(*x):
    prices = [(2.3, 1e-4), (1.7, 1e-4), (2.2, 1.5e-4)] * 5
    return [
        sum(price * v + growth * v**2 for (price, growth), v in zip(prices, x, strict=True)),
        *(pyo.inequality(-7, x[k + 3] - x[k], (6, 7, 6)[k % 3]) for k in range(12)),
        *(sum(x[3 * k : 3 * k + 3]) >= demand for k, demand in enumerate((60, 50, 70, 85, 100))),
    ]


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
    13: ((-2, -2), POSITIVE, lambda a, b: [(a - 2) ** 2 + b**2, (1 - a) ** 3 - b >= 0], 1),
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
    17: (
        (-2, 1),
        [(-0.5, 0.5), (None, 1)],
        lambda a, b: [100 * (b - a**2) ** 2 + (1 - a) ** 2, b**2 >= a, a**2 >= b],
        1,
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
    30: (
        (1, 1, 1),
        [(1, 10), (-10, 10), (-10, 10)],
        lambda a, b, c: [a**2 + b**2 + c**2, a**2 + b**2 >= 1],
        1,
    ),
    32: (
        (0.1, 0.7, 0.2),
        POSITIVE,
        lambda a, b, c: [(a + 3 * b + c) ** 2 + 4 * (a - b) ** 2, 6 * b + 4 * c - a**3 >= 3, a + b + c == 1],
        1,
    ),
    33: (
        (0, 0, 3),
        [POSITIVE, POSITIVE, (0, 5)],
        lambda a, b, c: [(a - 1) * (a - 2) * (a - 3) + c, c**2 >= a**2 + b**2, a**2 + b**2 + c**2 >= 4],
        ROOT2 - 6,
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
    47: (
        (2, ROOT2, -1, 2 - ROOT2, 0.5),
        FREE,
        lambda a, b, c, d, e: [
            (a - b) ** 2 + (b - c) ** 3 + (c - d) ** 4 + (d - e) ** 4,
            a + b**2 + c**3 == 3,
            b - c**2 + d == 1,
            a * e == 1,
        ],
        0,
    ),
    55: (
        (1, 2, 0, 0, 0, 2),
        [(0, 1), POSITIVE, POSITIVE] * 2,
        lambda a, b, c, d, e, f: [
            a + 2 * b + 4 * e + exp(a * d),
            a + 2 * b + 5 * e == 6,
            a + b + c == 3,
            d + e + f == 2,
            a + d == 1,
            b + e == 2,
            c + f == 2,
        ],
        19 / 3,
    ),
    56: (
        (1, 1, 1, *[math.asin(math.sqrt(1 / 4.2))] * 3, math.asin(math.sqrt(5 / 7.2))),
        FREE,
        lambda a, b, c, d, e, f, g: [
            -a * b * c,
            a == 4.2 * sin(d) ** 2,
            b == 4.2 * sin(e) ** 2,
            c == 4.2 * sin(f) ** 2,
            a + 2 * b + 2 * c == 7.2 * sin(g) ** 2,
        ],
        -3.456,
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
    62: (
        (0.7, 0.2, 0.1),
        (0, 1),
        lambda a, b, c: [
            -32.174
            * (
                255 * log((a + b + c + 0.03) / (0.09 * a + b + c + 0.03))
                + 280 * log((b + c + 0.03) / (0.07 * b + c + 0.03))
                + 290 * log((c + 0.03) / (0.13 * c + 0.03))
            ),
            a + b + c == 1,
        ],
        -26272.51448,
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
    72: (
        (1, 1, 1, 1),
        [(1e-3, most) for most in (4e5, 3e5, 2e5, 1e5)],
        lambda a, b, c, d: [
            1 + a + b + c + d,
            4 / a + 2.25 / b + 1 / c + 0.25 / d <= 0.0401,
            0.16 / a + 0.36 / b + 0.64 / c + 0.64 / d <= 0.010085,
        ],
        727.67937,
    ),
    75: (
        (0, 0, 0, 0),
        [(0, 1200), (0, 1200), (-0.48, 0.48), (-0.48, 0.48)],
        lambda a, b, c, d: [
            3 * a + 1e-6 * a**3 + 2 * b + 2e-6 / 3 * b**3,
            pyo.inequality(-0.48, d - c, 0.48),
            1000 * (sin(-c - 0.25) + sin(-d - 0.25)) + 894.8 == a,
            1000 * (sin(c - 0.25) + sin(c - d - 0.25)) + 894.8 == b,
            1000 * (sin(d - 0.25) + sin(d - c - 0.25)) == -1294.8,
        ],
        5174.4129,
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
    79: (
        (2,) * 5,
        FREE,
        lambda a, b, c, d, e: [
            (a - 1) ** 2 + (a - b) ** 2 + (b - c) ** 2 + (c - d) ** 4 + (d - e) ** 4,
            a + b**2 + c**3 == 2 + 3 * ROOT2,
            b - c**2 + d == 2 * ROOT2 - 2,
            a * e == 2,
        ],
        0.0787768209,
    ),
    80: (
        (-2, 2, 2, -1, -1),
        [(-2.3, 2.3)] * 2 + [(-3.2, 3.2)] * 3,
        lambda a, b, c, d, e: [
            exp(a * b * c * d * e),
            a**2 + b**2 + c**2 + d**2 + e**2 == 10,
            b * c == 5 * d * e,
            a**3 + b**3 == -1,
        ],
        0.0539498478,
    ),
    81: (
        (-2, 2, 2, -1, -1),
        [(-2.3, 2.3)] * 2 + [(-3.2, 3.2)] * 3,
        lambda a, b, c, d, e: [
            exp(a * b * c * d * e) - (a**3 + b**3 + 1) ** 2 / 2,
            a**2 + b**2 + c**2 + d**2 + e**2 == 10,
            b * c == 5 * d * e,
            a**3 + b**3 == -1,
        ],
        0.0539498478,
    ),
    93: ((5.54, 4.4, 12.02, 11.82, 0.702, 0.852), POSITIVE, _transformer, 135.075961),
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
    104: ((6, 3, 0.4, 0.2, 6, 6, 1, 0.5), (0.1, 10), _reactors, 3.9511634396),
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
    108: ((1,) * 9, [*[FREE] * 8, POSITIVE], _hexagon, -math.sqrt(3) / 2),
    111: ((-2.3,) * 10, (-100, 100), _equilibrium, -47.76109026),
    113: ((2, 3, 5, 5, 1, 2, 7, 3, 6, 10), FREE, _wong, 24.3062091),
    116: (
        (0.5, 0.8, 0.9, 0.1, 0.14, 0.5, 489, 80, 650, 450, 150, 150, 150),
        [
            *[(0.1, 1)] * 3,
            (1e-4, 0.1),
            *[(0.1, 0.9)] * 2,
            *[(0.1, 1e3)] * 2,
            (500, 1e3),
            (0.1, 500),
            (1, 150),
            *[(1e-4, 150)] * 2,
        ],
        _membranes,
        97.588409,
    ),
    118: (
        (20, 55, 15, *(20, 60, 20) * 4),
        [(8, 21), (43, 57), (3, 16), *[(0, 90), (0, 120), (0, 60)] * 4],
        _dispatch,
        664.82045,
    ),
}

#: From the usual start, a local method may end at another KKT point, with this objective.
OTHER_OPTIMA = {47: -0.0267141825, 55: 20 / 3, 108: -0.674981435}

#: Relative errors to allow in the objective. HS13 and HS72 are sensitive to bounds relaxed by 1e-8, and
#: HS116's published figure is a little high.
TOLERANCES = {13: 1e-2, 72: 1e-5, 116: 2e-5}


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
