"""Random power networks, as MATPOWER files."""

import numpy as np
import pytest


def grid_tables(n_buses, seed):
    """A ring with chords. It has gaps in the ids, taps, a phase shifter, shunts and twin elements."""
    rng = np.random.default_rng(seed)
    ids, places = np.sort(rng.choice(np.arange(1, 5 * n_buses), n_buses, replace=False)), np.arange(n_buses)
    loads = rng.uniform(5, 30, n_buses).round(1)
    bus = np.tile([0.0, 1, 0, 0, 0, 0, 1, 1, 0, 230, 1, 1.06, 0.94], (n_buses, 1))
    bus[:, 0], bus[:, 2], bus[:, 3] = ids, loads, (loads * rng.uniform(0.1, 0.3, n_buses)).round(1)
    bus[:, 6], bus[1, 4:6] = 1 + 2 * places // n_buses, (1.0, 4.0)
    sites = np.append(places[::3], 0)
    bus[sites, 1], bus[0, 1] = 2, 3
    gen = np.tile([0.0, 0, 0, 80, -60, 1, 100, 1, 0, 0], (len(sites), 1))
    gen[:, 0], gen[:, 8] = ids[sites], rng.uniform(100, 160, len(sites)).round()
    gencost = np.tile([2.0, 0, 0, 3, 0, 0, 50], (len(sites), 1))
    gencost[:, 4:6] = rng.uniform([0.01, 10], [0.05, 40], (len(sites), 2)).round(3)
    chords = places[: n_buses - 2 : 2]
    first = np.concatenate([places, chords, [0]])
    second = np.concatenate(
        [(places + 1) % n_buses, np.minimum(chords + rng.integers(2, 6, len(chords)), n_buses - 1), [1]]
    )
    branch = np.tile([0.0, 0, 0, 0, 0.02, 0, 0, 0, 0, 0, 1, -30, 30], (len(first), 1))
    branch[:, 0], branch[:, 1] = ids[first], ids[second]
    branch[:, 2:4] = rng.uniform([0.005, 0.05], [0.02, 0.15], (len(first), 2)).round(4)
    branch[:, 5], branch[1, 8], branch[2, 8:10] = rng.uniform(45, 70, len(first)).round(), 0.98, (1.01, 1.5)
    return {"bus": bus, "gen": gen, "branch": branch, "gencost": gencost}


def with_dc_line_and_curves(tables):
    """A DC line with losses across the ring, and curves that narrow each generator's Q as its P rises."""
    ids, gen = tables["bus"][:, 0], tables["gen"]
    line = [ids[1], ids[len(ids) // 2 + 1], 1, 8, 0, 0, 0, 1, 1, -15, 15, -5, 5, -4, 4, 0.2, 0.02]
    curves = np.tile([0.0, 100, -60, 25, -30, 0], (len(gen), 1))
    return tables | {"gen": np.hstack([gen, curves]), "dcline": np.array([line])}


def case_text(tables):
    matrices = (
        f"mpc.{name} = [\n"
        + "".join("\t" + "\t".join(f"{cell:.12g}" for cell in row) + ";\n" for row in rows)
        + "];\n"
        for name, rows in tables.items()
    )
    return "function mpc = grid\nmpc.version = '2';\nmpc.baseMVA = 100;\n" + "".join(matrices)


def grid_text(n_buses, seed):
    return case_text(grid_tables(n_buses, seed))


def check_physics(tables, result, has_limits=True, accuracy=3e-4):
    """Each branch is an ideal transformer in front of a π."""
    voltage = result.buses["Vm"] * np.exp(1j * np.radians(result.buses["Va"]))
    left = {
        int(bus[0]): -(bus[2] + 1j * bus[3]) - (bus[4] - 1j * bus[5]) * abs(voltage[bus[0]]) ** 2
        for bus in tables["bus"]
        if bus[1] != 4
    }
    for number, unit in result.generators.iterrows():
        left[unit["bus"]] += unit["Pg"] + 1j * unit["Qg"]
        most, least = tables["gen"][int(number) - 1, 8:10]
        assert not has_limits or least - 1e-5 <= unit["Pg"] <= most + 1e-5
    for number, line in result.dc_lines.iterrows():
        left[line["from_bus"]] -= line["Pf"] - 1j * line["Qf"]
        left[line["to_bus"]] += line["Pt"] + 1j * line["Qt"]
        fixed, share = tables["dcline"][number - 1, 15:17]
        assert line["Pf"] - line["Pt"] == pytest.approx(fixed + share * line["Pf"], abs=accuracy)
    for number, found in result.branches.iterrows():
        first, second, r, x, b, rating, _, _, tap, shift = tables["branch"][number - 1, :10]
        near, far = voltage[first] / ((tap or 1) * np.exp(1j * np.radians(shift))), voltage[second]
        current = (near - far) / (r + 1j * x)
        sent, received = (
            100 * near * np.conj(current + 0.5j * b * near),
            100 * far * np.conj(0.5j * b * far - current),
        )
        assert [found["Pf"] + 1j * found["Qf"], found["Pt"] + 1j * found["Qt"]] == pytest.approx(
            [sent, received]
        )
        assert not has_limits or max(abs(sent), abs(received)) <= (rating or np.inf) + 1e-5
        left[first], left[second] = left[first] - sent, left[second] - received
    assert max(map(abs, left.values())) < accuracy
