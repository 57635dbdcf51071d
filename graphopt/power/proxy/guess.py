"""The neural network."""

import torch
from torch import Tensor, nn

#: An output of 1 is this share of its variable's scale.
UNIT = 0.3


class Guess(nn.Module):
    """From the loads to the partial answer, and to the pull of the cost on it."""

    #: Of the training loads.
    mean: Tensor
    least: Tensor
    most: Tensor
    gain: Tensor
    #: The optimum at the mean loads, and the members of the `Division`.
    start: Tensor
    is_completed: Tensor
    scale: Tensor

    def __init__(self, n_loads: int, width: int, size: int, n_given: int) -> None:
        super().__init__()
        for names, length in (
            (("mean", "least", "most", "gain"), n_loads),
            (("start", "is_completed", "scale"), size),
        ):
            for name in names:
                self.register_buffer(name, torch.zeros(length, dtype=torch.float64))
        self.first = nn.Linear(n_loads, width, dtype=torch.float32)
        self.second = nn.Linear(width, width, dtype=torch.float32)
        #: The partial answer has a linear part and the network's. The pull has only the network's.
        self.linear = nn.Linear(n_loads, n_given, bias=False, dtype=torch.float32)
        self.head = nn.Linear(width, 2 * n_given, dtype=torch.float32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inputs, silu, given = ((x - self.mean) * self.gain).float(), nn.functional.silu, self.scale > 0
        change, pull = self.head(silu(self.second(silu(self.first(inputs))))).chunk(2, dim=1)
        units = UNIT * self.scale[given]
        return torch.addcmul(self.start[given], units, (change + self.linear(inputs)).double()), units * pull
