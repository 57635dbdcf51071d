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
from ..case import Case, as_case
from ..network import PowerNetwork
from ..opf import OPF
from . import storage
from .guess import Guess
from .prediction import FEASIBLE, REPAIRED, UNREPAIRABLE, VIOLATED, Assessment, Prediction
from .problem import EQUALITIES, LIMITS, ProxyProblem

#: A batch is taken in pieces whose y has about so many numbers, which stay in the cache.
_PIECE = 2**16
_MOST_ITERATIONS = 300


class Proxy:
    """Made by `train`, or by `Proxy.load`."""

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
        """From a proxy.json or its folder. The case may differ in its loads alone from that of training."""
        problem = ProxyProblem(PowerNetwork(as_case(case)), usable_device(device))
        return cls(
            problem, storage.read(Path(path, "proxy.json") if Path(path).is_dir() else Path(path), problem)
        )

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), self.encoded())

    def encoded(self) -> bytes:
        return storage.encode(self.network, self.guess)

    def predict(
        self,
        Pd: ArrayLike,
        Qd: ArrayLike,
        repair: bool = True,
        solver: Any = None,
        callback: Callable[[int, int], None] | None = None,
    ) -> Prediction:
        """For loads in MW and MVAr, by bus or by (sample, bus), in the order of `network.buses`.

        Args:
            repair: Solve the optimal power flow from each prediction that fails its check.
            solver: For that. IPOPT by default.
            callback: Called before each repair with the number done and the number needed.
        """
        x = self.problem.loads(Pd, Qd)
        y = np.vstack([self.answer(piece).cpu().numpy() for piece in self.pieces(x)])
        figures = self._figures(y, x)
        status = np.where(_passes(figures), FEASIBLE, UNREPAIRABLE if repair else VIOLATED).astype(object)
        for done, entry in enumerate(failed := np.flatnonzero(status == UNREPAIRABLE)):
            if callback is not None:
                callback(done, len(failed))
            # A prediction that is far from feasible can be a worse start than the usual optimum.
            if found := self._solved(x[entry], [y[entry], self._start], solver):
                status[entry], (y[entry], figures[:, entry]) = REPAIRED, found
        least, most = self.guess.least.cpu().numpy(), self.guess.most.cpu().numpy()
        is_familiar = (np.abs(x - (least + most) / 2) <= 0.6 * (most - least) + 1e-9).all(axis=1)
        cost, mismatch, violation = figures
        return Prediction(
            self.network, status, cost, mismatch, violation, is_familiar, **self.problem.quantities(y)
        )

    def assess(self, Pd: ArrayLike, Qd: ArrayLike, solver: Any = None) -> Assessment:
        """Compare the predictions for these loads with the solver's optima."""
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
        count = -(-len(x) // max(8, _PIECE // len(self._start)))
        return torch.as_tensor(x, device=self.problem.device).tensor_split(count)

    @torch.no_grad()
    def answer(self, x: Tensor) -> Tensor:
        """Guessed, completed and corrected, but not checked. NaN where there is no power flow."""
        z, pull = self.guess(x)
        y = self.layer(z, x, pull=pull)
        return torch.where(self.layer.solved[:, None], y, torch.nan)

    def _figures(self, y: Floats, x: Floats) -> Floats:
        """Cost, mismatch and violation, from the answer alone."""
        pieces = zip(self.pieces(y), self.pieces(x), strict=True)
        found = [torch.stack([self.problem.cost(*piece), *self.problem.errors(*piece)]) for piece in pieces]
        return torch.hstack(found).cpu().numpy()

    @cached_property
    def _opf(self) -> OPF:
        return OPF(self.network.case)

    def _solved(self, x: Floats, starts: list[Floats], solver: Any) -> tuple[Floats, Floats] | None:
        """y and its figures, from the first start that leads to an optimum which passes the check."""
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
    # Moving a relaxed answer back inside its bounds would spoil the balances.
    return IpoptSolver(max_iter=_MOST_ITERATIONS, bound_relax_factor=0.0, constr_viol_tol=EQUALITIES / 100)


def usable_device(name: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ModelError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from None
    return probe.device
