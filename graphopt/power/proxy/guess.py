"""The neural network."""

import torch
from torch import Tensor, nn


class Guess(nn.Module):
    """From the loads to all of y: the partial answer, and where Newton's method starts for the rest."""

    #: Of the training loads.
    mean: Tensor
    least: Tensor
    most: Tensor
    gain: Tensor
    #: The optimum at the mean loads, and the size of a typical change from it.
    start: Tensor
    units: Tensor

    def __init__(self, n_loads: int, width: int, size: int) -> None:
        super().__init__()
        for name in "mean", "least", "most", "gain", "start", "units":
            length = size if name in ("start", "units") else n_loads
            self.register_buffer(name, torch.zeros(length, dtype=torch.float64))
        self.first = nn.Linear(n_loads, width, dtype=torch.float32)
        self.second = nn.Linear(width, width, dtype=torch.float32)
        self.head = nn.Linear(n_loads + width, size, dtype=torch.float32)

    def features(self, x: Tensor) -> Tensor:
        inputs, silu = ((x - self.mean) * self.gain).float(), nn.functional.silu
        return torch.hstack([inputs, silu(self.second(silu(self.first(inputs))))])

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.start, self.units, self.head(self.features(x)).double())
