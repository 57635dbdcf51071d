"""A linear plant with a norm-bounded disturbance, and its cost."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from graphopt import ModelError
from graphopt.io import in_order

Floats = NDArray[np.float64]
#: Of any matrix. The semidefinite program would be out of reach well before it.
LONGEST_SIDE = 1000
#: The square of a larger entry could overflow.
_LARGEST = 1e150


class System:
    """ẋ = Ax + Bu + Gw with ‖w‖ ≤ ‖Cx + Du‖, at the cost ∫ xᵀQx + uᵀRu.

    D is zero, and Q and R are identities, unless given. A flat list is the row or column that fits.
    `alpha` is the rate at which the Lyapunov function must decay.
    """

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike,
        G: ArrayLike,
        C: ArrayLike,
        D: ArrayLike | None = None,
        Q: ArrayLike | None = None,
        R: ArrayLike | None = None,
        alpha: float = 0.001,
    ) -> None:
        A, B, G, C, D, Q, R = _in_one_order(A=A, B=B, G=G, C=C, D=D, Q=Q, R=R)
        self.states = n = len(np.atleast_1d(_numbers("A", A)))
        self.A = _matrix("A", A, n, n, "be square")
        self.B = _matrix("B", B, n, None, f"have a row for each of A's {n} states")
        self.G = _matrix("G", G, n, None, f"have a row for each of A's {n} states")
        self.C = _matrix("C", C, None, n, f"have a column for each of A's {n} states")
        self.actions = m = self.B.shape[1]
        self.disturbances = self.G.shape[1]
        rows = len(self.C)
        D = np.zeros((rows, m)) if D is None else D
        self.D = _matrix("D", D, rows, m, f"be {rows} × {m}, as C's rows by B's columns")
        self.Q = _weight("Q", np.eye(n) if Q is None else Q, n, definite=False)
        self.R = _weight("R", np.eye(m) if R is None else R, m, definite=True)
        rate = _numbers("alpha", alpha)
        if rate.size != 1 or rate.item() < 0:
            raise ModelError(f"alpha must be one number, at least 0, not {rate.tolist()}")
        self.alpha: float = rate.item()


def _in_one_order(**matrices: Any) -> list[Any]:
    """Give the states, the inputs and the outputs of labelled matrices the order in which they first come."""
    meanings = {"A": "xx", "B": "xu", "G": "xw", "C": "yx", "D": "yu", "Q": "xx", "R": "uu"}
    orders: dict[str, list[Any]] = {}
    for name, matrix in matrices.items():
        if isinstance(matrix, pd.DataFrame):
            pairs = zip(meanings[name], matrix.axes, strict=True)
            matrices[name] = in_order(
                matrix, name, *(orders.setdefault(kind, list(axis)) for kind, axis in pairs)
            )
    return list(matrices.values())


def _has_text(rows: list[Any]) -> bool:
    return any(isinstance(row, str) or (isinstance(row, list) and _has_text(row)) for row in rows)


def _numbers(name: str, value: Any) -> Floats:
    try:
        # As an array, one long string would give its length to every entry.
        has_text = isinstance(value, list) and _has_text(value)
        given = np.asarray(value, object if has_text else None)
    except ValueError, RecursionError:
        raise ModelError(f"The rows of {name} are not equally long") from None
    if max(given.shape, default=0) > LONGEST_SIDE or given.size > LONGEST_SIDE**2:
        raise ModelError(f"{name} has the shape {given.shape}, and the limit is {LONGEST_SIDE:,} a side")
    if given.dtype.kind not in "iuf":
        odd = next(
            (entry for entry in np.asarray(value, object).ravel() if type(entry) not in (int, float)),
            given.dtype,
        )
        raise ModelError(f"{name} must hold real numbers, not {odd!r:.40}")
    if given.size == 0:
        raise ModelError(f"{name} is empty")
    if not np.isfinite(given).all():
        raise ModelError(f"{name} holds NaN or infinity")
    if np.abs(given := given.astype(float)).max() > _LARGEST:
        raise ModelError(f"{name} holds a number above {_LARGEST:g}, whose square would overflow")
    return given


def _matrix(name: str, value: ArrayLike, rows: int | None, columns: int | None, demand: str) -> Floats:
    given = _numbers(name, value)
    # MATLAB and Octave write both rows and columns as flat lists.
    for matrix in [given] if given.ndim > 1 else [given.reshape(1, -1), given.reshape(-1, 1)]:
        if matrix.ndim == 2 and rows in (None, matrix.shape[0]) and columns in (None, matrix.shape[1]):
            # A certificate is checked once, so the plant must not change under it.
            matrix.flags.writeable = False
            return matrix
    raise ModelError(f"{name} must {demand}, but its shape is {given.shape}")


def _weight(name: str, value: ArrayLike, size: int, definite: bool) -> Floats:
    weight = _matrix(name, value, size, size, f"be {size} × {size}")
    rounding = 1e-12 * abs(weight).max()
    if abs(weight - weight.T).max() > rounding:
        raise ModelError(f"{name} must be symmetric")
    least = np.linalg.eigvalsh(weight)[0]
    if least <= 0 if definite else least < -rounding:
        kind = "definite" if definite else "semidefinite"
        raise ModelError(f"{name} must be positive {kind}, but it has the eigenvalue {least:.3g}")
    return (weight + weight.T) / 2
