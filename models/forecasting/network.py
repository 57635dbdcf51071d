"""The forecaster: a mean for each hour from the day's features, and a σ for each hour."""

import torch
from torch import Tensor, nn

WIDTH = 200
DROPOUT = 0.2
SMALLEST_SIGMA = 1e-4


class Forecaster(nn.Module):
    """A linear path, started at least squares on the given days, plus two hidden layers."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features: Tensor, load: Tensor) -> None:
        super().__init__()
        inputs, hours = features.shape[1], load.shape[1]
        varies = features.amax(dim=0) > features.amin(dim=0)
        self.register_buffer("centre", features.mean(dim=0))
        self.register_buffer("spread", torch.where(varies, features.std(dim=0), torch.inf))
        self.linear = nn.Linear(inputs, hours)
        self.hidden = nn.Sequential(*_layer(inputs), *_layer(WIDTH), nn.Linear(WIDTH, hours))
        self.sigma = nn.Parameter(torch.ones(hours))
        with torch.no_grad():
            # Directions below float32's resolution hold rounding error alone.
            inverse = torch.linalg.pinv(self._standardised(features).double(), rtol=1e-5)
            self.linear.weight.copy_((inverse @ (load - load.mean(dim=0)).double()).T)
            self.linear.bias.copy_(load.mean(dim=0))

    def _standardised(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self._standardised(features)
        return self.linear(inputs) + self.hidden(inputs), self.sigma.abs().clamp(min=SMALLEST_SIGMA)

    def calibrate(self, features: Tensor, load: Tensor) -> None:
        """Set σ to each hour's RMS error on these days."""
        with torch.no_grad():
            mean, _ = self.eval()(features)
            self.sigma.copy_((mean - load).square().mean(dim=0).sqrt())


def _layer(inputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True), nn.Dropout(DROPOUT)]
