"""The controller: a network's correction to the robust gain, projected onto the stabilising actions."""

import numpy as np
import torch
from torch import Tensor, nn

from graphopt import ModelError

from .certificate import Certificate
from .safety import SafeActions
from .synthesis import cost_to_go
from .tensors import polar, seeded

#: An output of 1 from the default network costs about this share, squared, of what the robust gain does.
CORRECTION_SHARE = 0.15


class _CostScaledNetwork(nn.Sequential):
    """Two ReLU layers of 64, which measure a state by its cost to go and an action by its own cost.

    In the plant's own coordinates, some directions matter a thousand times as much as others.
    """

    of_states: Tensor
    to_actions: Tensor

    def __init__(self, certificate: Certificate, reach: float) -> None:
        system, K, W = certificate.system, certificate.K, cost_to_go(certificate)
        n, m = system.B.shape
        super().__init__(nn.Linear(n, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, m))
        size = CORRECTION_SHARE * np.sqrt(np.trace(system.Q + K.T @ system.R @ K) / np.trace(W)) / reach
        self.register_buffer("of_states", torch.tensor(np.linalg.cholesky(W)))
        self.register_buffer("to_actions", torch.tensor(size * np.linalg.inv(np.linalg.cholesky(system.R))))

    def forward(self, input: Tensor) -> Tensor:
        length, direction = polar(input @ self.of_states)
        output: Tensor = super().forward(direction)  # type: ignore[no-untyped-call]
        return length * output @ self.to_actions


class Policy(nn.Module):
    """u is the projection of Kx + reach·‖x‖·network(x/‖x‖), for one state or a batch of rows.

    The action scales with the state, as the safe set does, so it is zero at rest. The default network has two
    ReLU layers of 64, and is scaled by the plant's costs. With `project=False` there is no guarantee.
    """

    def __init__(
        self, certificate: Certificate, network: nn.Module | None = None, project: bool = True, seed: int = 0
    ) -> None:
        super().__init__()
        self.certificate = certificate
        system = certificate.system
        # An output of 1 moves the state about as fast as the robust loop's fastest mode does.
        fastest = abs(np.linalg.eigvals(system.A + system.B @ certificate.K)).max()
        self.reach = float(fastest / (np.linalg.norm(system.B, 2) or 1.0))
        if network is None:
            with seeded(seed):
                network = _CostScaledNetwork(certificate, self.reach)
        self.network = network.double()
        self.safe_actions = SafeActions(certificate) if project else None
        self._gain = torch.tensor(certificate.K)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.as_tensor(x, dtype=torch.float64)
        if x.ndim not in (1, 2) or x.shape[-1] != self._gain.shape[1]:
            raise ModelError(
                f"A state has {self._gain.shape[1]} entries, but x has the shape {tuple(x.shape)}"
            )
        if x.ndim == 1:
            return self.forward(x[None])[0]
        length, direction = polar(x)
        return length * self.corrected(direction, self.network(direction))

    def corrected(self, direction: Tensor, correction: Tensor) -> Tensor:
        """The action at a state of length 1, given the network's output."""
        proposal = torch.addmm(correction, direction, self._gain.T, beta=self.reach)
        return (
            proposal if self.safe_actions is None else self.safe_actions.at_unit_length(direction, proposal)
        )
