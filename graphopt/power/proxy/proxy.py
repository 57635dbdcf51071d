"""A trained proxy: predicting, checking and repairing."""

from collections.abc import Callable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...errors import ModelError
from ...io.atomic import write_atomically
from ...solvers import IpoptSolver, Status
from ...solvers.arrays import Bools, Floats
from ...solvers.interface import SOLVED
from ...solvers.threads import in_threads
from ..case import Case, as_case
from ..network import PowerNetwork
from ..opf import OPF
from . import storage
from .guess import Guess
from .prediction import FEASIBLE, REPAIRED, UNREPAIRABLE, VIOLATED, Assessment, Prediction
from .problem import EQUALITIES, LIMITS, ProxyProblem

#: A batch is taken in pieces whose y has about so many numbers, which stay in the cache.
_PIECE = 2**16
#: Of a repair. Loads that cannot be served would else take IPOPT's 3,000.
_MOST_ITERATIONS = 300
#: A load is familiar up to this share of its range in training beyond that range.
_FAMILIAR_MARGIN = 0.1


class Proxy:
    """A trained network that answers one case's optimal power flow for any loads, and checks its answers.

    It is made by `train`, or by `Proxy.load`. The method follows Donti, Rolnick and Kolter's DC3. As there,
    x stands for the loads, y for a whole answer, and z for the part of y that the network gives.
    """

    def __init__(self, problem: ProxyProblem, guess: Guess) -> None:
        self.problem, self.network, self.guess = problem, problem.network, guess.to(problem.device)
        self._start = guess.start.cpu().numpy()
        self.layer = problem.layer(
            self._start, guess.is_completed.cpu().numpy() > 0, guess.scale.cpu().numpy()
        )

    @classmethod
    def load(
        cls, path: str | PathLike[str], case: Case | str | PathLike[str], device: str | torch.device = "cpu"
    ) -> Proxy:
        """Read a saved proxy. No code in the file is run.

        Args:
            path: A proxy.json, or its folder.
            case: The case of its training. Only the loads may differ.
            device: Where PyTorch runs the network.

        Raises:
            ModelError: If the file is damaged or is for another case, or if the device cannot be used.
        """
        problem = ProxyProblem(PowerNetwork(as_case(case)), usable_device(device))
        return cls(
            problem, storage.read(Path(path, "proxy.json") if Path(path).is_dir() else Path(path), problem)
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the proxy to a JSON file, atomically."""
        write_atomically(Path(path), self.encoded())

    def encoded(self) -> bytes:
        """Return the bytes that `save` writes."""
        return storage.encode(self.network, self.guess)

    def predict(
        self,
        Pd: ArrayLike,
        Qd: ArrayLike,
        repair: bool = True,
        solver: Any = None,
        callback: Callable[[int, int], None] | None = None,
    ) -> Prediction:
        """Find a dispatch for each set of loads, and check it against the true constraints.

        Args:
            Pd, Qd: In MW and MVAr, by bus or by (sample, bus). They are in the order of `network.buses`,
                or are labelled by bus.
            repair: Solve the optimal power flow from each prediction that fails its check.
            solver: For those repairs. IPOPT by default.
            callback: Called before each repair with the number done and the number needed.

        Returns:
            The dispatches. Only those whose `is_feasible` is true have passed the check.

        Raises:
            ModelError: If the loads have the wrong shape, or are not finite.
        """
        x = self.problem.loads(Pd, Qd)
        y = np.vstack([piece.cpu().numpy() for piece in in_threads(self.answer, self.pieces(x))])
        figures = self._figures(y, x)
        status = np.where(_passes(figures), FEASIBLE, UNREPAIRABLE if repair else VIOLATED).astype(object)
        for done, entry in enumerate(failed := np.flatnonzero(status == UNREPAIRABLE)):
            if callback is not None:
                callback(done, len(failed))
            # A prediction that is far from feasible can be a worse start than the usual optimum.
            if found := self._solved(x[entry], [y[entry], self._start], solver):
                status[entry], (y[entry], figures[:, entry]) = REPAIRED, found
        least, most = self.guess.least.cpu().numpy(), self.guess.most.cpu().numpy()
        reach = (0.5 + _FAMILIAR_MARGIN) * (most - least) + 1e-9
        is_familiar = (np.abs(x - (least + most) / 2) <= reach).all(axis=1)
        cost, mismatch, violation = figures
        return Prediction(
            self.network, status, cost, mismatch, violation, is_familiar, **self.problem.quantities(y)
        )

    def assess(self, Pd: ArrayLike, Qd: ArrayLike, solver: Any = None) -> Assessment:
        """Compare the predictions with the solver's optima. The arguments are as for `predict`."""
        predicted = self.predict(Pd, Qd, repair=False)
        solved = (self._solved(x, [self._start], solver) for x in self.problem.loads(Pd, Qd))
        optima, feasible = (
            np.array([found[1][0] if found else np.nan for found in solved]),
            predicted.is_feasible,
        )
        gaps = ((predicted.cost - optima) / np.maximum(np.abs(optima), 1e-9))[feasible & np.isfinite(optima)]
        counts = len(optima), int((feasible | np.isfinite(optima)).sum()), int(feasible.sum())
        return Assessment(
            *counts, *((float(gaps.mean()), float(gaps.max())) if len(gaps) else (np.nan, np.nan))
        )

    def pieces(self, x: Floats) -> tuple[Tensor, ...]:
        """Cut a batch into tensors on the proxy's device, each small enough for the processor's cache."""
        count = -(-len(x) // max(8, _PIECE // len(self._start)))
        return torch.as_tensor(x, device=self.problem.device).tensor_split(count)

    @torch.no_grad()
    def answer(self, x: Tensor) -> Tensor:
        """Return y for each row of x, corrected but not checked. It is NaN with no power flow."""
        z, pull = self.guess(x)
        y = self.layer(z, x, pull=pull)
        return torch.where(self.layer.solved[:, None], y, torch.nan)

    def _figures(self, y: Floats, x: Floats) -> Floats:
        """Return the cost, the mismatch and the violation, from the answer alone."""
        pieces = zip(self.pieces(y), self.pieces(x), strict=True)
        found = [torch.stack([self.problem.cost(*piece), *self.problem.errors(*piece)]) for piece in pieces]
        return torch.hstack(found).cpu().numpy()

    @cached_property
    def _opf(self) -> OPF:
        return OPF(self.network.case)

    def _solved(self, x: Floats, starts: list[Floats], solver: Any) -> tuple[Floats, Floats] | None:
        """Return y and its figures, from the first start that leads to an optimum which passes the check."""
        self._opf.set_loads(*self.network.case.base_mva * x.reshape(2, -1))
        for start in starts:
            if not np.isfinite(start).all():
                continue
            self._opf.start_at(self.problem.point_of(start))
            solution = self._opf.graph.solve(solver or default_solver(), check=False)
            if solution.status == Status.INTERRUPTED:
                raise KeyboardInterrupt
            if solution.status in SOLVED:
                y = self.problem.y_of(self._opf.point_of(solution))
                if _passes(figures := self._figures(y[None], x[None])).item():
                    return y, figures[:, 0]
        return None


def _passes(figures: Floats) -> Bools:
    return np.asarray((figures[1] <= EQUALITIES) & (figures[2] <= LIMITS))


def default_solver() -> IpoptSolver:
    """Return IPOPT, set up so that its answers pass a proxy's check."""
    # Moving a relaxed answer back inside its bounds would spoil the balances.
    return IpoptSolver(max_iter=_MOST_ITERATIONS, bound_relax_factor=0.0, constr_viol_tol=EQUALITIES / 100)


def usable_device(name: str | torch.device) -> torch.device:
    """Return the device of this name, if PyTorch can hold float64 numbers there."""
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ModelError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from None
    return probe.device
