"""The power flow after outages, from one dispatch."""

from typing import NamedTuple

import numpy as np

from ...errors import SolveError
from ...solvers.arrays import Bools, Floats, Ints
from ...solvers.comm import Communicator
from ...solvers.threads import in_threads
from ..flow.factors import transfer_angles
from ..flow.newton import restart
from ..flow.state import DEAD, STEPS, GridArrays, in_rows, state_at
from ..network import End, PowerNetwork
from .aftermath import Aftermath
from .islands import cycle_marks, find_islands
from .rule import OutageResult, Rule
from .verdicts import OutageRules, judge

#: A batch has this many outages times buses, which take about 20 ms. Threads share the batches, and between
#: them Ctrl-C is heard.
_BATCH_WORK = 100_000
#: But it has at least this many outages, beside which its copy of the factors is cheap.
_LEAST_BATCH = 64
#: A rough solution's mismatch is this share of a typical load.
_ROUGH_SHARE = 0.02
#: But it lies in this range, which ends at 0.1 MVA on the usual base.
_ROUGH_RANGE = 1e-5, 1e-3


def rules_of(network: PowerNetwork, rule: Rule) -> OutageRules:
    """Return a rule as the kernels take it."""
    (n_buses, n_branches), loads = (len(network.buses), len(network.branches)), network.buses["Pd"].abs()
    typical = loads[loads > 0].median() / network.case.base_mva if loads.any() else 0.0
    return OutageRules(
        in_rows(network.ratings),
        float(rule.loading),
        in_rows(network.buses[["Vmin", "Vmax"]].to_numpy() + rule.voltage_margin * np.array([-1, 1])),
        float(np.clip(_ROUGH_SHARE * typical, *_ROUGH_RANGE)),
        cycle_marks(network.ends, n_buses),
        np.zeros((3, max(n_buses, n_branches)), np.int64),
        np.zeros(n_branches + n_buses),
    )


class Verdicts(NamedTuple):
    outcomes: Ints
    #: The worst limit: a branch, or a bus after all the branches. It is -1 if there is none.
    limits: Ints
    #: By how much it is passed. Infinite with no power flow.
    excesses: Floats
    #: The excess if the outage had four times its effect. It ranks those that another dispatch may spoil.
    risks: Floats

    @property
    def violating(self) -> Bools:
        return self.outcomes >= OutageResult.OVERLOAD

    def at(self, places: Ints | Bools) -> Verdicts:
        return Verdicts._make(part[places] for part in self)


class PowerFlow:
    """From a solved base case, per unit and in radians. `real` has the P of each source."""

    def __init__(
        self, grid: GridArrays, rules: OutageRules, magnitudes: Floats, angles: Floats, real: Floats
    ) -> None:
        self.grid, self.rules = grid._replace(real=in_rows(real), set_points=in_rows(magnitudes)), rules
        self._base, self._excesses = state_at(self.grid, magnitudes, angles), rules.excesses
        self.n_devices = len(self._base.service)
        stranded = find_islands(self.grid, self._base, rules.work)
        self._base.modes[self._base.islands < 0] = DEAD
        restart(self.grid, self._base)
        if stranded >= 0 or (solved := self.relaxed(np.zeros(self.n_devices), is_precise=True)) is None:
            raise SolveError("This dispatch has no power flow even with no outage")
        self._base, self._excesses = solved.state, solved.excesses
        restart(self.grid, self._base)
        # A copy of it has taken no steps, and has nothing to restore.
        self._base.counts[STEPS], self._base.factors.changed[:] = 0, False

    def _run(self, outages: Ints, services: Floats, is_precise: bool) -> tuple[Floats, Aftermath]:
        """Return the verdicts, and the last outage's power flow. Each call has its own room to work in."""
        found, state = np.empty((len(outages), len(Verdicts._fields))), self._base.copy()
        rules = self.rules._replace(work=self.rules.work.copy(), excesses=self.rules.excesses.copy())
        judge(self.grid, rules, self._base, state, self._excesses, outages, services, is_precise, found)
        return found, Aftermath(self.grid, self.rules, state, rules.excesses)

    def judge(self, outages: Ints) -> Verdicts:
        """For rows of devices, in which -1 is none. The ranks share the work, so all must call it."""
        comm, merged = Communicator.world(), np.empty((len(outages), len(Verdicts._fields)))
        mine = np.array(outages[comm.rank :: comm.size], np.int64, order="C")
        size = max(_BATCH_WORK // len(self.grid.loads), _LEAST_BATCH)
        batches = np.split(mine, np.arange(size, len(mine), size))
        found = np.vstack(
            list(in_threads(lambda rows: self._run(rows, np.zeros(rows.shape), False)[0], batches))
        )
        for rank, part in enumerate(comm.gather(found)):
            merged[rank :: comm.size] = part
        return Verdicts(merged[:, 0].astype(int), merged[:, 1].astype(int), merged[:, 2], merged[:, 3])

    def own_shares(self) -> Floats:
        """Return the share of a transfer between each branch's ends that the branch itself carries."""
        angles = np.empty(len(self.rules.ratings))
        transfer_angles(self.grid.pattern, self._base.factors, self.grid.ends, angles)
        susceptances = End(*self.grid.admittances[:, 0].T).other_b
        return np.asarray(angles * susceptances * self.grid.set_points[self.grid.ends].prod(axis=0))

    def relaxed(self, lost: Floats, is_precise: bool = False) -> Aftermath | None:
        """With a share of each device lost. None if there is no power flow that serves the load."""
        devices = np.flatnonzero(lost)[None]
        found, aftermath = self._run(devices, 1 - lost[devices], is_precise)
        return None if found[0, Verdicts._fields.index("excesses")] == np.inf else aftermath
