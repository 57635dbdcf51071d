"""A power flow after outages that shares no code with graphopt's, to check its counts.

It works on the complex admittance matrix, with SciPy's LU. The imbalance is one unknown for each island, and
the reactive limits are a median of three residuals. Devices are the branches in service, then the generators.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

#: Only "certified" is left out of a count: an island's load is more than its generators can give.
VIOLATING = "certified", "not_converged", "unbalanced", "overload", "voltage"


class OutageFlow:
    def __init__(self, case, buses, generators, loading=1.2, margin=0.03):
        """`buses` and `generators` are a result's tables."""
        base, bus = case.base_mva, case.buses.loc[buses.index]
        unit, line = case.generators.loc[generators.index], case.branches
        line = line[(line.status != 0) & line.from_bus.isin(bus.index) & line.to_bus.isin(bus.index)]
        self.f, self.t, self.site = map(bus.index.get_indexer, (line.from_bus, line.to_bus, unit.bus))
        y, tap = 1 / (line.r + 1j * line.x).to_numpy(), np.where(line.tap == 0, 1, line.tap)
        tap, tt = tap * np.exp(1j * np.radians(line["shift"].to_numpy())), y + 0.5j * line.b.to_numpy()
        self.y = np.array([tt / abs(tap) ** 2, -y / tap.conj(), -y / tap, tt])
        self.load, self.shunt = (
            (bus[p] + 1j * bus[q]).to_numpy() / base for p, q in (("Pd", "Qd"), ("Gs", "Bs"))
        )
        self.limits = unit[["Pmin", "Pmax", "Qmin", "Qmax"]].to_numpy().T / base
        # A dispatchable load keeps its power factor.
        fixed = (self.limits[0] < 0) & (self.limits[1] == 0) & ((self.limits[2:] == 0).sum(axis=0) == 1)
        self.limits[2:, fixed] = generators.Qg.to_numpy()[fixed] / base
        self.most = loading * np.where(line.rateA == 0, np.inf, line.rateA) / base
        self.low, self.high = bus.Vmin.to_numpy() - margin, bus.Vmax.to_numpy() + margin
        self.real, self.Vm, self.Va = (
            generators.Pg.to_numpy() / base,
            buses.Vm.to_numpy(),
            np.radians(buses.Va.to_numpy()),
        )
        self.n, self.m = len(bus), len(line)
        self.n_devices, self.passive = self.m + len(unit), (line.r >= 0).all() and (bus.Gs >= 0).all()
        self.Y = self._admittances(np.arange(self.m)) + sp.diags_array(self.shunt)
        self.parts = self._parts(np.ones(self.m, bool))[0]
        self._shortcut = None
        if self.parts == 1:
            self._shortcut = _Island(self, self.Y, np.arange(self.n), np.arange(len(unit))).base_factors()

    def _admittances(self, lines):
        f, t = self.f[lines], self.t[lines]
        return sp.csr_array((self.y[:, lines].ravel(), (np.r_[f, f, t, t], np.r_[f, t, f, t])), (self.n,) * 2)

    def _parts(self, closed):
        graph = sp.csr_array((np.ones(closed.sum()), (self.f[closed], self.t[closed])), (self.n,) * 2)
        return connected_components(graph, directed=False)

    def outcome(self, devices):
        """One of VIOLATING, "islanded" or "safe", and the voltages if there are any."""
        closed, running = np.split(~np.isin(np.arange(self.n_devices), devices), [self.m])
        count, labels = self._parts(closed)
        islands = []
        for label in range(count):
            buses, units = (
                np.flatnonzero(labels == label),
                np.flatnonzero(running & (labels[self.site] == label)),
            )
            if self.load[buses].any() or (self.limits[0, units] < 0).any():
                if not len(units) or (
                    self.passive and self.load[buses].real.sum() > self.limits[1, units].sum()
                ):
                    return "certified", None
                islands.append((buses, units))
        Y, V = self.Y - self._admittances(np.flatnonzero(~closed)), np.zeros(self.n, complex)
        quick = count == 1 and self._shortcut and _Island(self, Y, *islands[0]).accelerated(*self._shortcut)
        # That solution is rough, so it counts only if no limit is near.
        if np.ndim(quick) and len(near := {self._judged(quick, closed, by) for by in (-0.003, 0.003)}) == 1:
            return near.pop(), quick
        for buses, units in islands:
            if isinstance(found := _Island(self, Y[buses][:, buses], buses, units).newton(), str):
                return found, None
            V[buses] = found
        outcome = self._judged(V, closed)
        return "islanded" if outcome == "safe" and count > self.parts else outcome, V

    def _judged(self, V, closed, clearance=0.0):
        f, t, Vm = V[self.f], V[self.t], abs(V)
        flows = np.maximum(
            abs(f * (self.y[0] * f + self.y[1] * t).conj()), abs(t * (self.y[2] * f + self.y[3] * t).conj())
        )
        if (flows > (1 - clearance) * self.most)[closed].any():
            return "overload"
        outside = (Vm < self.low + clearance / 4) | (Vm > self.high - clearance / 4)
        return "voltage" if outside[Vm > 0].any() else "safe"


class _Island:
    """The unknowns are the angles, with the imbalance in place of the first, and the magnitudes."""

    def __init__(self, flow, Y, buses, units):
        self.Y, self.n, self.load, self.set_points = Y, len(buses), flow.load[buses], flow.Vm[buses]
        self.site, self.real = np.searchsorted(buses, flow.site[units]), flow.real[units]
        least, most, *reactive = flow.limits[:, units]
        self.range = least, most
        self.share = np.maximum(most, 0)
        self.held = np.unique(self.site)
        self.Qmin, self.Qmax = (np.bincount(self.site, side, self.n)[self.held] for side in reactive)
        self.scale = 3 / (abs(Y.diagonal()[self.held]) + 1)
        self.start = np.r_[flow.Va[buses] - flow.Va[buses[0]], self.set_points]
        # The total is piecewise linear in the shift, so its inverse is found by interpolation.
        sharing = self.share > 0
        kinks = np.r_[(least - self.real)[sharing], (most - self.real)[sharing]] / np.tile(
            self.share[sharing], 2
        )
        order, slopes = np.argsort(kinks), np.r_[self.share[sharing], -self.share[sharing]]
        self.kinks = kinks[order] if sharing.any() else np.zeros(1)
        steps = np.diff(self.kinks) * np.maximum(np.cumsum(slopes[order])[:-1], 0)
        self.totals = np.where(sharing, least, self.real).sum() - self.real.sum() + np.r_[0, np.cumsum(steps)]

    def outputs(self, imbalance):
        """What the generators cannot give is spread over them all the same, and found out at the end."""
        outputs = np.clip(self.real + np.interp(imbalance, self.totals, self.kinks) * self.share, *self.range)
        return outputs + (imbalance - np.clip(imbalance, self.totals[0], self.totals[-1])) / len(outputs)

    def voltages(self, x):
        return x[self.n :] * np.exp(1j * np.r_[0, x[1 : self.n]])

    def residual(self, x):
        V = self.voltages(x)
        S = V * (self.Y @ V).conj() + self.load
        Q, off = S.imag.copy(), (x[self.n :] - self.set_points)[self.held]
        Q[self.held] = np.clip(
            off, self.scale * (Q[self.held] - self.Qmax), self.scale * (Q[self.held] - self.Qmin)
        )
        self.holding = (Q[self.held] == off) & (self.Qmax > self.Qmin)
        return np.r_[S.real - np.bincount(self.site, self.outputs(x[0]), self.n), Q]

    def blocks(self, x):
        V = self.voltages(x)
        along, current = sp.diags_array(V), sp.diags_array(V * (self.Y @ V).conj())
        across = along @ (self.Y @ along).conj()
        by_angle, by_size = 1j * (current - across), (current + across) @ sp.diags_array(1 / x[self.n :])
        rates = (self.outputs(x[0] + 1e-6) - self.outputs(x[0] - 1e-6)) / 2e-6
        by_angle = sp.hstack(
            [sp.csr_array(-np.bincount(self.site, rates, self.n)[:, None]), by_angle.tocsc()[:, 1:]]
        )
        return sp.hstack([by_angle, by_size], "csr")

    def factors(self, blocks):
        weights, pinned = np.ones(self.n), self.held[self.holding]
        weights[self.held] = self.scale * ~self.holding
        pins = sp.csr_array((np.ones(len(pinned)), (pinned, self.n + pinned)), blocks.shape)
        matrix = sp.vstack([blocks.real, sp.diags_array(weights) @ blocks.imag + pins], "csc")
        return splu(matrix, "MMD_AT_PLUS_A", 1e-3, options={"SymmetricMode": True})

    def newton(self):
        x = self.start
        for number in range(50):
            if (error := abs(r := self.residual(x)).max()) < 1e-8:
                return (
                    self.voltages(x)
                    if self.totals[0] - 1e-7 <= x[0] <= self.totals[-1] + 1e-7
                    else "unbalanced"
                )
            if error > 1e5 or x[self.n :].min() < 0.1:
                break
            try:
                step = self.factors(self.blocks(x)).solve(r)
            except RuntimeError:
                break
            # Full steps can cycle through the reactive limits.
            x = x - step * min(1 if number < 10 else 0.7, 0.1 / max(abs(step[self.n :]).max(), 1e-12))
        return "not_converged"

    def base_factors(self):
        """With every voltage held, and the change of each that one unit of reactive power needs."""
        self.holding = self.Qmax > self.Qmin
        blocks = self.blocks(self.start)
        factors, sides = self.factors(blocks), np.zeros((2 * self.n, len(self.held)))
        sides[self.n + self.held, np.arange(len(self.held))] = 1
        scales = np.ones(self.n)
        stiffness = (blocks.imag[self.held] @ factors.solve(sides)).diagonal()
        scales[self.held] = np.where(self.holding, 1 / abs(stiffness), self.scale)
        return factors, scales

    def accelerated(self, factors, scales):
        """Anderson's method on the base case's factors. It may give up."""
        x, self.scale, points, steps = self.start, scales[self.held], [], []
        for _ in range(25):
            step = factors.solve(r := self.residual(x))
            if abs(r).max() < 1e-4 and abs(step[1:]).max() < 1e-4:
                return self.voltages(x) if self.totals[0] < x[0] < self.totals[-1] else None
            if not abs(step[1:]).max() < 3:
                break
            points, steps = [*points[-8:], x - step], [*steps[-8:], step]
            changes = np.diff(steps, axis=0)
            weights = (
                np.linalg.lstsq(changes @ changes.T, changes @ step, rcond=1e-12)[0] if len(changes) else []
            )
            x = points[-1] - weights @ np.diff(points, axis=0)
        return None
