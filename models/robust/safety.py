"""The actions that keep V̇ ≤ −αV under every disturbance, the projection onto them, and its test."""

import numpy as np
import torch
from scipy.linalg import null_space
from torch import Tensor

from graphopt import ModelError
from graphopt.layers import ConeProjection, HalfSpaceProjection

from .certificate import Certificate
from .disturbances import Adversary
from .tensors import Controller, polar, quadratic


class SafeActions(torch.nn.Module):
    """`SafeActions(certificate)(x, u)` is the stabilising action at x that is nearest to u, row by row.

    The set is 2‖GᵀPx‖‖Cx + Du‖ ≤ −xᵀ(2PA + αP)x − 2xᵀPBu. Written so, it needs no division by ‖GᵀPx‖.
    """

    def __init__(self, certificate: Certificate) -> None:
        super().__init__()
        system, K = certificate.system, certificate.K
        P = certificate.P / np.linalg.norm(certificate.P, 2)
        # A little of the certificate's spare rate covers the projection's rounding. Kx stays inside.
        spare = min((certificate.rate - system.alpha) / 2, 1e-5 * np.linalg.norm(system.A + system.B @ K, 2))
        #: The rate that is enforced.
        self.rate = float(system.alpha + spare)
        decay = -(2 * P @ system.A + self.rate * P)
        self._widths = [system.states, system.actions, system.disturbances, len(system.C)]
        self._maps = torch.tensor(np.hstack([decay, 2 * P @ system.B, 2 * P @ system.G, system.C.T]))
        self._D = torch.tensor(system.D)
        self.layer = ConeProjection() if system.D.any() else HalfSpaceProjection()

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        n, m = self._widths[:2]
        if x.ndim != 2 or x.shape[1] != n or u.shape != (len(x), m):
            raise ModelError(
                f"x and u must be rows of {n} and {m}, not {tuple(x.shape)} and {tuple(u.shape)}"
            )
        # The set scales with x. Working at ‖x‖ = 1 keeps the accuracy as the state dies away.
        length, direction = polar(x.double())
        return length * self.at_unit_length(direction, u.double() / torch.where(length > 0, length, 1.0))

    def at_unit_length(self, x: Tensor, u: Tensor) -> Tensor:
        """The projection for states of length 1 or 0."""
        decay, push, exposure, bound = torch.split(x @ self._maps, self._widths, dim=1)
        room = (decay * x).sum(1)
        exposure = torch.linalg.vector_norm(exposure, dim=1)
        if isinstance(self.layer, HalfSpaceProjection):
            safe: Tensor = self.layer(u, push, room - exposure * torch.linalg.vector_norm(bound, dim=1))
        else:
            safe = self.layer(u, exposure[:, None, None] * self._D, exposure[:, None] * bound, -push, room)
        return safe


def decay_rates(certificate: Certificate, controller: Controller, x: Tensor) -> Tensor:
    """−V̇/V at each of the nonzero states x, under the worst disturbance. The guarantee is that it is ≥ α.

    It is computed from the plant's equation, and shares no formula with the projection.
    """
    system = certificate.system
    A, B, G, P = map(torch.tensor, (system.A, system.B, system.G, certificate.P))
    x = x.double()
    with torch.no_grad():
        u = torch.cat([controller(part) for part in torch.split(x, 5000)])
        velocity = x @ A.T + u @ B.T + Adversary(certificate)(x, u) @ G.T
        return -2 * (x @ P * velocity).sum(1) / quadratic(x, P)


def sample_states(certificate: Certificate, count: int = 100_000, seed: int = 0) -> Tensor:
    """States of lengths from 1e-6 to 1e6. A tenth each lie where GᵀPx = 0 and where BᵀPx = 0, if any do."""
    system, rng = certificate.system, np.random.default_rng(seed)
    x = rng.normal(size=(count, system.states))
    for offset, matrix in enumerate((system.G, system.B)):
        if (basis := null_space(matrix.T @ certificate.P)).size:
            x[offset::10] = x[offset::10] @ basis @ basis.T
    return polar(torch.tensor(x))[1] * torch.tensor(10 ** rng.uniform(-6, 6, (count, 1)))
