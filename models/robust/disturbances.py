"""Disturbances w(x, u) that lie on the bound ‖w‖ = ‖Cx + Du‖."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from .certificate import Certificate
from .system import System
from .tensors import polar, seeded


class Disturbance(ABC):
    """A disturbance w is as large as ‖Cx + Du‖ allows. Each subclass chooses its direction."""

    def __init__(self, system: System) -> None:
        self._C, self._D = torch.tensor(system.C), torch.tensor(system.D)

    @abstractmethod
    def heading(self, x: Tensor, u: Tensor) -> Tensor:
        """The way that w points, at any length."""

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        bound = torch.linalg.vector_norm(torch.addmm(x @ self._C.T, u, self._D.T), dim=1, keepdim=True)
        return torch.as_tensor(bound * polar(self.heading(x, u))[1])


class Ordinary(Disturbance):
    """A fixed random network of the state and the action sets its direction."""

    def __init__(self, system: System, seed: int = 0) -> None:
        super().__init__(system)
        with seeded(seed):
            self._network = nn.Sequential(
                nn.Linear(system.states + system.actions, 50),
                nn.Sigmoid(),
                nn.Linear(50, 50),
                nn.Sigmoid(),
                nn.Linear(50, system.disturbances),
            )
        self._network.double().requires_grad_(False)

    def heading(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.as_tensor(self._network(torch.cat([x, u], dim=1)))


class Adversary(Disturbance):
    """At each instant, the disturbance that makes the certificate's V grow fastest."""

    def __init__(self, certificate: Certificate) -> None:
        super().__init__(certificate.system)
        self._PG = torch.tensor(certificate.P @ certificate.system.G)

    def heading(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ self._PG
