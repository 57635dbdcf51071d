"""The proof that a linear gain is robustly stabilising, checked without the solver that found it."""

from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import eigvalsh

from graphopt import ModelError

from .system import Floats, System


@dataclass(frozen=True, eq=False)
class Certificate:
    """With u = Kx and V = xᵀPx, V̇ ≤ −rate·V under every allowed disturbance, and rate > α.

    Making one checks this, and raises `ModelError` if it does not hold. `mu` is the S-procedure's multiplier.
    """

    system: System = field(repr=False)
    P: Floats
    K: Floats
    mu: float
    rate: float = field(init=False)

    def __post_init__(self) -> None:
        n, m = self.system.B.shape
        P, K = np.array(self.P, float), np.array(self.K, float)
        if (P.shape, K.shape) != ((n, n), (m, n)):
            raise ModelError(f"P must be {n} × {n} and K {m} × {n}, not {P.shape} and {K.shape}")
        if not (np.isfinite(P).all() and np.isfinite(K).all() and 0 < self.mu < np.inf):
            raise ModelError("P and K must be finite, and mu positive")
        P = (P + P.T) / 2
        rate = _proven_rate(self.system, P, K, self.mu)
        P.flags.writeable = K.flags.writeable = False
        for name, value in ("P", P), ("K", K), ("rate", rate):
            object.__setattr__(self, name, value)


def _proven_rate(system: System, P: Floats, K: Floats, mu: float) -> float:
    def growth(A: Floats, B: Floats, G: Floats, C: Floats, D: Floats, P: Floats, K: Floats) -> Floats:
        """V̇ ≤ xᵀ(this)x, since 2xᵀPGw ≤ μ‖GᵀPx‖² + ‖w‖²/μ."""
        drift, exposure, bound = P @ (A + B @ K), P @ G, C + D @ K
        return drift + drift.T + mu * exposure @ exposure.T + bound.T @ bound / mu

    if not _definite(P, abs(P)):
        raise ModelError("The certificate does not hold: P is not positive definite")
    matrices = system.A, system.B, system.G, system.C, system.D, P, K
    rate = -float(eigvalsh(growth(*matrices), P)[-1])
    sizes = growth(*map(np.abs, matrices)) + system.alpha * abs(P)
    if rate <= system.alpha or not _definite(-growth(*matrices) - system.alpha * P, sizes):
        raise ModelError(
            f"The certificate does not hold: it gives the rate {rate:.6g}, which must exceed "
            f"alpha = {system.alpha:g} by more than rounding"
        )
    return rate


def _definite(matrix: Floats, sizes: Floats) -> bool:
    """Whether it is positive definite, allowing for the rounding of sums of terms as large as `sizes`."""
    if (matrix.diagonal() <= 0).any():
        return False
    units = np.sqrt(np.outer(sizes.diagonal(), sizes.diagonal()))
    rounding = 32 * len(matrix) * np.finfo(float).eps * np.linalg.norm(sizes / units)
    return bool(eigvalsh(matrix / units)[0] > rounding)
