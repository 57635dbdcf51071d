"""Problems from Dolan, Moré and Munson, "Benchmarking Optimization Software with COPS 3.0" (2004).

Each is cut into nodes: one for each particle, piece of time or tile of a mesh. The control problems all
use the trapezoid rule.
"""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pyomo.environ as pyo
from pyomo.environ import cos, exp, sin, sqrt

from graphopt import ModelGraph

FREE, POSITIVE = (None, None), (0, None)


def _spans(intervals, pieces):
    """Ranges of points that cover the intervals. Each begins at the last point of the one before."""
    cuts = np.linspace(0, intervals, min(pieces, intervals) + 1).astype(int).tolist()
    return [range(first, last + 1) for first, last in itertools.pairwise(cuts)]


def polygon(size=8):
    """The polygon of unit diameter with the largest area, in polar coordinates about its last vertex."""
    graph = ModelGraph()
    nodes = [graph.add_node(f"vertex{i}") for i in range(size)]
    for i, node in enumerate(nodes, 1):
        node.r = pyo.Var(bounds=(0, 1), initialize=4 * i * (size + 1 - i) / (size + 1) ** 2)
        node.angle = pyo.Var(bounds=(0, math.pi), initialize=math.pi * (i / size))
    nodes[-1].r.fix(0), nodes[-1].angle.fix(math.pi)
    graph.link(a.angle <= b.angle for a, b in itertools.pairwise(nodes))
    graph.link(
        a.r**2 + b.r**2 - 2 * a.r * b.r * cos(a.angle - b.angle) <= 1
        for a, b in itertools.combinations(nodes, 2)
    )
    area = sum(a.r * b.r * sin(b.angle - a.angle) for a, b in itertools.pairwise(nodes)) / 2
    graph.set_objective(area, pyo.maximize)
    return graph


def electrons(size=12):
    """Charges on a sphere. Any rotation of a solution is another."""
    graph = ModelGraph()
    for i, start in enumerate(np.random.default_rng(0).normal(size=(size, 3))):
        node = graph.add_node(f"electron{i}")
        node.x = pyo.Var(range(3), initialize=dict(enumerate((start / np.linalg.norm(start)).tolist())))
        node.on_sphere = pyo.Constraint(expr=sum(x**2 for x in node.x.values()) == 1)
    pairs = itertools.combinations(graph.nodes.values(), 2)
    graph.set_objective(sum(1 / sqrt(sum((a.x[k] - b.x[k]) ** 2 for k in range(3))) for a, b in pairs))
    return graph


def cam_shape(size=100, pieces=5):
    """The convex cam that opens a valve the most. Rows that straddle two arcs are links."""
    graph, step = ModelGraph(), 2 * math.pi / (5 * (size + 1))
    radii, owners = [1, 1], [None, None]
    for piece, points in enumerate(_spans(size, pieces)):
        node = graph.add_node(f"arc{piece}")
        node.r, node.rows = pyo.Var(points[1:], bounds=(1, 2), initialize=1.5), pyo.ConstraintList()
        node.area = pyo.Objective(expr=math.pi / size * sum(node.r.values()), sense=pyo.maximize)
        radii += node.r.values()
        owners += [node] * len(node.r)
    radii += [2, radii[-1]]
    owners += [None, node]

    def add(relation, among):
        first, *others = {owner for owner in among if owner is not None}
        (graph.link if others else first.rows.add)(relation)

    for i in range(size + 2):
        a, b, c = radii[i : i + 3]
        add(2 * math.cos(step) * a * c - b * (a + c) <= 0, owners[i : i + 3])
        if i <= size:
            add(pyo.inequality(-1.5 * step, c - b, 1.5 * step), owners[i + 1 : i + 3])
    return graph


def _trajectory(size, pieces, variables, rates, first, last, duration):
    """A graph with a node for each piece of time, and the variables at its last point.

    `variables` gives each name its bounds and its start as a function of the fraction of time gone.
    `duration` is a number, or the bounds and start of a variable `duration` that every piece copies.
    """
    graph, points = ModelGraph(), {}
    for piece, span in enumerate(_spans(size, pieces)):
        node, previous = graph.add_node(f"piece{piece}"), points
        for name, (bounds, start) in variables.items():
            node.add_component(
                name, pyo.Var(span, bounds=bounds, initialize={k: start(k / size) for k in span})
            )
        points, shared = {k: {name: node.component(name)[k] for name in variables} for k in span}, {}
        if isinstance(duration, tuple):
            node.duration = shared["duration"] = pyo.Var(bounds=duration[0], initialize=duration[1])
        step = shared.get("duration", duration) / size
        slopes, node.steps = {k: rates(SimpleNamespace(**points[k])) for k in span}, pyo.ConstraintList()
        for k, name in itertools.product(span[:-1], slopes[span[0]]):
            change = step / 2 * (slopes[k][name] + slopes[k + 1][name])
            node.steps.add(points[k + 1][name] == points[k][name] + change)
        for k in span[0], span[-1]:
            points[k] |= shared
        if previous:
            graph.link(x == previous[span[0]][name] for name, x in points[span[0]].items())
        else:
            for name, value in first.items():
                points[0][name].fix(value)
    for name, value in last.items():
        points[size][name].fix(value)
    return graph, SimpleNamespace(**points[size])


def rocket(size=50, pieces=5):
    """Goddard's problem: the greatest final height. The optimal thrust has a singular arc."""
    variables = {
        "h": ((1, None), lambda _: 1),
        "v": (POSITIVE, lambda t: t * (1 - t)),
        "m": ((0.6, 1), lambda t: 1 - 0.4 * t),
        "thrust": ((0, 3.5), lambda _: 1.75),
    }

    def rates(x):
        drag = 310 * x.v**2 * exp(-500 * (x.h - 1))
        return {"h": x.v, "v": (x.thrust - drag) / x.m - 1 / x.h**2, "m": -2 * x.thrust}

    graph, end = _trajectory(
        size, pieces, variables, rates, {"h": 1, "v": 0, "m": 1}, {"m": 0.6}, (POSITIVE, 1)
    )
    graph.set_objective(end.h, pyo.maximize)
    return graph


def robot_arm(size=50, pieces=5):
    """The least time in which an arm of length 5 turns between two points of rest."""
    turn = 2 * math.pi / 3
    variables = {
        "rho": ((0, 5), lambda _: 4.5),
        "theta": ((-math.pi, math.pi), lambda t: turn * t**2),
        "phi": ((0, math.pi), lambda _: math.pi / 4),
        "rho_rate": (FREE, lambda _: 0),
        "theta_rate": (FREE, lambda t: 2 * turn * t),
        "phi_rate": (FREE, lambda _: 0),
    } | dict.fromkeys(("push", "twist", "lift"), ((-1, 1), lambda _: 0))

    def rates(x):
        inertia = ((5 - x.rho) ** 3 + x.rho**3) / 3
        return {
            "rho": x.rho_rate,
            "theta": x.theta_rate,
            "phi": x.phi_rate,
            "rho_rate": x.push / 5,
            "theta_rate": x.twist / (inertia * sin(x.phi) ** 2),
            "phi_rate": x.lift / inertia,
        }

    rest = {"rho": 4.5, "theta": 0, "phi": math.pi / 4, "rho_rate": 0, "theta_rate": 0, "phi_rate": 0}
    graph, end = _trajectory(size, pieces, variables, rates, rest, rest | {"theta": turn}, (POSITIVE, 1))
    graph.set_objective(end.duration)
    return graph


def steering(size=50, pieces=5):
    """The least time in which a particle under constant thrust reaches a given height and velocity."""
    variables = {
        "x": (FREE, lambda _: 0),
        "y": (FREE, lambda t: 5 * t),
        "vx": (FREE, lambda t: 45 * t),
        "vy": (FREE, lambda _: 0),
        "angle": ((-math.pi / 2, math.pi / 2), lambda _: 0),
    }

    def rates(p):
        return {"x": p.vx, "y": p.vy, "vx": 100 * cos(p.angle), "vy": 100 * sin(p.angle)}

    first, last = {"x": 0, "y": 0, "vx": 0, "vy": 0}, {"y": 5, "vx": 45, "vy": 0}
    graph, end = _trajectory(size, pieces, variables, rates, first, last, (POSITIVE, 1))
    graph.set_objective(end.duration)
    return graph


def catalyst_mixing(size=100, pieces=10):
    """The best blend of two catalysts along a tube: bang, singular, bang."""
    variables = {"a": (FREE, lambda _: 1), "b": (FREE, lambda _: 0), "blend": ((0, 1), lambda _: 0)}

    def rates(x):
        exchange = x.blend * (10 * x.b - x.a)
        return {"a": exchange, "b": -exchange - (1 - x.blend) * x.b}

    graph, end = _trajectory(size, pieces, variables, rates, {"a": 1, "b": 0}, {}, 1)
    graph.set_objective(end.a + end.b - 1)
    return graph


def hang_glider(size=30, pieces=5):
    """The longest flight through a thermal, for a fall of 100 m."""
    glide = {"vx": 13.23, "vy": -1.288}
    variables = {
        "x": (POSITIVE, lambda t: glide["vx"] * t),
        "y": (FREE, lambda t: 1000 - 100 * t),
        "vx": (POSITIVE, lambda _: glide["vx"]),
        "vy": (FREE, lambda _: glide["vy"]),
        "lift": ((0, 1.4), lambda _: 0.7),
    }

    def rates(p):
        distance = (p.x / 100 - 2.5) ** 2
        climb = p.vy - 2.5 * (1 - distance) * exp(-distance)
        air, drag = 1.13 * 14 / 200 * sqrt(p.vx**2 + climb**2), 0.034 + 0.069662 * p.lift**2
        return {
            "x": p.vx,
            "y": p.vy,
            "vx": -air * (p.lift * climb + drag * p.vx),
            "vy": air * (p.lift * p.vx - drag * climb) - 9.81,
        }

    first, last = glide | {"x": 0, "y": 1000}, glide | {"y": 900}
    graph, end = _trajectory(size, pieces, variables, rates, first, last, (POSITIVE, 1))
    graph.set_objective(end.x, pyo.maximize)
    return graph


def _surface(size, tiles, sides, bounds, start, edge, density):
    """Minimise an integral over a rectangle, on `size`² cells of two triangles each.

    Each of the `tiles`² nodes copies its rim from its neighbours, so the links round a corner are
    dependent. `density` takes a triangle's three x, its three heights and its squared slope.
    """
    graph, nodes, (hx, hy) = ModelGraph(), {}, (side / size for side in sides)
    for (a, across), (b, along) in itertools.product(enumerate(_spans(size, tiles)), repeat=2):
        node = nodes[a, b] = graph.add_node(f"tile{a}_{b}")
        node.v = v = pyo.Var(across, along)
        for i, j in v:
            if {i, j} & {0, size}:
                v[i, j].fix(edge(i * hx, j * hy))
            else:
                v[i, j].bounds = bounds(i * hx, j * hy)
                v[i, j].value = start(i * hx, j * hy)
        total = 0
        for i, j in itertools.product(across[:-1], along[:-1]):
            for p, q, way in (i, j, 1), (i + 1, j + 1, -1):
                corner, beside, above = v[p, q], v[p + way, q], v[p, q + way]
                slope = ((beside - corner) / hx) ** 2 + ((above - corner) / hy) ** 2
                total += density((p * hx, (p + way) * hx, p * hx), (corner, beside, above), slope)
        node.energy = pyo.Objective(expr=hx * hy / 2 * total)
        for other in (nodes[key] for key in ((a - 1, b), (a, b - 1)) if key in nodes):
            graph.link(v[at] == other.v[at] for at in v if at in other.v and not v[at].fixed)
    return graph


def torsion(size=12, tiles=3):
    """The stress in a twisted elastic-plastic bar of square section."""

    def depth(x, y):
        return min(x, 1 - x, y, 1 - y)

    return _surface(
        size,
        tiles,
        sides=(1, 1),
        bounds=lambda x, y: (-depth(x, y), depth(x, y)),
        start=depth,
        edge=lambda x, y: 0,
        density=lambda _, heights, slope: slope / 2 - 5 * sum(heights) / 3,
    )


def journal_bearing(size=12, tiles=3):
    """The pressure in the film of oil between two cylinders with an eccentricity of 0.1."""

    def density(xs, heights, slope):
        stiffness = sum((1 + 0.1 * math.cos(x)) ** 3 for x in xs) / 3
        return (
            stiffness * slope / 2 - sum(0.1 * math.sin(x) * v for x, v in zip(xs, heights, strict=True)) / 3
        )

    return _surface(
        size,
        tiles,
        sides=(2 * math.pi, 20),
        bounds=lambda x, y: POSITIVE,
        start=lambda x, y: max(math.sin(x), 0),
        edge=lambda x, y: 0,
        density=density,
    )


def minimal_surface(size=12, tiles=3):
    """The least area that spans two parabolas and clears a square obstacle."""

    def floor(x, y):
        return float(max(abs(x - 0.5), abs(y - 0.5)) <= 0.25 + 1e-12)

    def arch(x, _):
        return 1 - (2 * x - 1) ** 2

    return _surface(
        size,
        tiles,
        sides=(1, 1),
        bounds=lambda x, y: (floor(x, y), None),
        start=lambda x, y: max(arch(x, y), floor(x, y)),
        edge=arch,
        density=lambda xs, heights, slope: sqrt(1 + slope),
    )


PROBLEMS = [
    polygon,
    electrons,
    cam_shape,
    rocket,
    robot_arm,
    steering,
    catalyst_mixing,
    hang_glider,
    torsion,
    journal_bearing,
    minimal_surface,
]

#: The published optima, at the default sizes.
OPTIMA = {
    polygon: 0.726868,
    electrons: 49.165253,
    cam_shape: 4.28415,
    rocket: 1.01282,
    robot_arm: 9.14687,
    steering: 0.554669,
    catalyst_mixing: -0.0480694,
}
