"""Plants from textbooks, for `plants.py`.

Each takes a module of functions, so that Pyomo and CasADi share the equations. It returns the keywords of a
`ControlProblem`, the horizon of the NMPC, and the number of steps to judge.
"""


def servo(m):
    """A DC motor turns a load through a gear and an elastic shaft, whose torque is limited."""

    def torque(x):
        return 1280.2 * (x.load - x.motor / 20)

    def dynamics(x, u, p):
        return {
            "load": x.load_rate,
            "load_rate": (-torque(x) - 25 * x.load_rate) / 25,
            "motor": x.motor_rate,
            "motor_rate": (0.5 * (u.volts - 10 * x.motor_rate) - 0.1 * x.motor_rate + torque(x) / 20) / 0.5,
        }

    keywords = {
        "states": dict.fromkeys(["load", "load_rate", "motor", "motor_rate"]),
        "inputs": {"volts": (-220, 220)},
        "dynamics": dynamics,
        "stage_cost": lambda x, u, p: (x.load - p.target) ** 2 + 1e-6 * u.volts**2,
        "constraints": lambda x, u, p: {"forward": torque(x) <= 78.5, "backward": torque(x) >= -78.5},
        "references": {"target": (-1.5, 1.5)},
        "initial": {
            "load": (-0.01, 0.01),
            "load_rate": (-0.1, 0.1),
            "motor": (-0.2, 0.2),
            "motor_rate": (-2, 2),
        },
        "dt": 0.1,
        "horizon": 20,
    }
    return keywords, 20, 100


def evaporator(m):
    """Newell and Lee's evaporator. Its cost is the price of running it, which is least on a limit."""

    def flows(x, u):
        liquid, vapour = 0.5616 * x.P2 + 0.3126 * x.X2 + 48.43, 0.507 * x.P2 + 55
        heat = 9.6 * (0.1538 * u.P100 + 90 - liquid)
        boiled = (heat - 0.7 * (liquid - 40)) / 38.5
        return heat / 36.6, boiled, 6.84 * (vapour - 25) / (1 + 6.84 / (0.14 * u.F200)) / 38.5

    def dynamics(x, u):
        _, boiled, condensed = flows(x, u)
        return {"X2": (50 - (10 - boiled) * x.X2) / 20, "P2": (boiled - condensed) / 4}

    def price(x, u):
        steam, boiled, _ = flows(x, u)
        return 10.09 * (60 - boiled) + 600 * steam + 0.6 * u.F200

    keywords = {
        "states": {"X2": (25, 100), "P2": (40, 80)},
        "inputs": {"P100": (100, 400), "F200": (100, 400)},
        "dynamics": dynamics,
        "stage_cost": price,
        "initial": {"X2": (25, 35), "P2": (45, 60)},
        "dt": 1.0,
        "horizon": 30,
    }
    return keywords, 60, 150


def ball_and_beam(m):
    """A ball rolls on a beam, whose angular acceleration is the input."""
    keywords = {
        "states": {"r": (-0.5, 0.5), "v": (-0.6, 0.6), "angle": (-0.15, 0.15), "rate": (-1, 1)},
        "inputs": {"push": (-5, 5)},
        "dynamics": lambda x, u: {
            "r": x.v,
            "v": 5 / 7 * (x.r * x.rate**2 - 9.81 * m.sin(x.angle)),
            "angle": x.rate,
            "rate": u.push,
        },
        "stage_cost": lambda x, u: 100 * x.r**2 + x.v**2 + x.angle**2 + 0.01 * u.push**2,
        "initial": {"r": (-0.35, 0.35), "v": (-0.15, 0.15), "angle": (-0.05, 0.05), "rate": (-0.1, 0.1)},
        "dt": 0.05,
        "horizon": 30,
    }
    return keywords, 30, 150


def exothermic(m):
    """A cooled tank reactor, held at its unstable steady state."""

    def dynamics(x, u):
        rate = 7.2e10 * m.exp(-8750 / x.T) * x.c
        return {"c": 1 - x.c - rate, "T": 350 - x.T + 5e4 / 239 * rate + 500 / 239 * (u.coolant - x.T)}

    keywords = {
        "states": {"c": (0, 1), "T": (300, 356)},
        "inputs": {"coolant": (250, 350)},
        "dynamics": dynamics,
        "stage_cost": lambda x, u: (
            1000 * (x.c - 0.5) ** 2 + 0.1 * (x.T - 350) ** 2 + 0.01 * (u.coolant - 300) ** 2
        ),
        "initial": {"c": (0.4, 0.85), "T": (325, 352)},
        "dt": 0.05,
        "horizon": 20,
    }
    return keywords, 20, 100


def levitation(m):
    """An electromagnet holds a steel ball at a commanded gap, in metres, amperes and volts."""
    keywords = {
        "states": {"gap": (0.004, 0.014), "speed": (-0.1, 0.1), "current": (0, 2.5)},
        "inputs": {"volts": (-24, 24)},
        "dynamics": lambda x, u, p: {
            "gap": x.speed,
            "speed": 9.81 - 4.8e-4 * (x.current / x.gap) ** 2,
            "current": (u.volts - 11 * x.current) / 0.1,
        },
        "stage_cost": lambda x, u, p: (
            (x.gap - p.target) ** 2 + 1e-4 * x.speed**2 + 1e-9 * (u.volts - 1573 * p.target) ** 2
        ),
        "references": {"target": (0.007, 0.011)},
        "initial": {"gap": (0.008, 0.010), "speed": (-0.01, 0.01), "current": (1.2, 1.4)},
        "dt": 0.004,
        "horizon": 25,
    }
    return keywords, 25, 125


def thruster(m):
    """A satellite turns to its heading on little fuel. Its cost is a sum of absolute values."""
    size = getattr(m, "fabs", abs)
    keywords = {
        "states": {"angle": (-2, 2), "rate": (-0.5, 0.5)},
        "inputs": {"torque": (-0.5, 0.5)},
        "dynamics": lambda x, u: {"angle": x.rate, "rate": u.torque},
        "stage_cost": lambda x, u: size(x.angle) + 0.5 * size(u.torque),
        "initial": {"angle": (-1, 1), "rate": (-0.3, 0.3)},
        "dt": 0.25,
        "horizon": 20,
    }
    return keywords, 20, 100
