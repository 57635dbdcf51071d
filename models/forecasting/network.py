"""The forecaster: a mean for each hour from the day's features, and a σ from that hour's conditions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .features import CALENDAR, TEMPERATURE, YESTERDAYS_LOAD, YESTERDAYS_TEMPERATURE

#: Of the mean's two hidden layers.
WIDTH = 200
#: The mean has far more weights than there are days, and would overfit them without it.
DROPOUT = 0.2
#: Only about one hour in a hundred falls short, so there is little to fit σ to. Its network is kept small.
SIGMA_WIDTH = 16
#: The likelihood and the expected cost divide by σ.
SMALLEST_SIGMA = 1e-4


class Standardiser(nn.Module):
    """It gives each column of the given rows the mean 0 and the variance 1, and ignores a constant one."""

    centre: Tensor
    spread: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        varies = rows.amax(dim=0) > rows.amin(dim=0)
        self.register_buffer("centre", rows.mean(dim=0))
        self.register_buffer("spread", torch.where(varies, rows.std(dim=0), torch.inf))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) / self.spread


class MeanNetwork(nn.Module):
    """A linear path plus two hidden layers. It starts as the least-squares fit to the given days."""

    def __init__(self, features: Tensor, load: Tensor) -> None:
        super().__init__()
        inputs, hours = features.shape[1], load.shape[1]
        self.standardised = Standardiser(features)
        self.linear = nn.Linear(inputs, hours)
        self.hidden = nn.Sequential(*_layer(inputs), *_layer(WIDTH), _silent(WIDTH, hours))
        with torch.no_grad():
            # Directions below float32's resolution hold rounding error alone.
            inverse = torch.linalg.pinv(self.standardised(features).double(), rtol=1e-5)
            self.linear.weight.copy_((inverse @ (load - load.mean(dim=0)).double()).T)
            self.linear.bias.copy_(load.mean(dim=0))

    def forward(self, features: Tensor) -> Tensor:
        inputs = self.standardised(features)
        mean: Tensor = self.linear(inputs) + self.hidden(inputs)
        return mean


class SigmaNetwork(nn.Module):
    """One small network serves all the hours. It starts as each hour's RMS of the given errors."""

    typical: Tensor

    def __init__(self, conditions: Tensor, errors: Tensor) -> None:
        super().__init__()
        self.register_buffer("typical", errors.square().mean(dim=0).sqrt())
        self.log_factor = nn.Sequential(
            Standardiser(conditions.flatten(0, 1)),
            nn.Linear(conditions.shape[2], SIGMA_WIDTH),
            nn.Tanh(),
            _silent(SIGMA_WIDTH, 1),
        )

    def forward(self, conditions: Tensor) -> Tensor:
        sigma: Tensor = self.typical * self.log_factor(conditions)[..., 0].exp()
        return sigma.clamp(min=SMALLEST_SIGMA)


class Forecaster(nn.Module):
    """It maps the days' features to the average of some networks' means, and to σ, both by day and hour."""

    def __init__(self, means: Sequence[MeanNetwork], sigma: SigmaNetwork) -> None:
        super().__init__()
        self.means, self.sigma = nn.ModuleList(means), sigma

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean = torch.stack([network(features) for network in self.means]).mean(dim=0)
        return mean, self.sigma(hourly_conditions(features, mean))


def hourly_conditions(features: Tensor, mean: Tensor) -> Tensor:
    """Return what makes a forecast more or less certain, by day, hour and condition."""
    temperature = features[:, TEMPERATURE]
    rise, warming = mean - features[:, YESTERDAYS_LOAD], temperature - features[:, YESTERDAYS_TEMPERATURE]
    coldest, hottest = temperature.aminmax(dim=1, keepdim=True)
    clock = 2 * torch.pi * torch.arange(mean.shape[1], device=mean.device) / mean.shape[1]
    of_hour = mean, rise, rise.abs(), temperature, warming, warming.abs(), clock.sin(), clock.cos()
    of_day = temperature.mean(dim=1, keepdim=True), hottest - coldest, *features[:, CALENDAR].T[..., None]
    return torch.stack([condition.expand_as(mean) for condition in (*of_hour, *of_day)], dim=2)


def _layer(inputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True), nn.Dropout(DROPOUT)]


def _silent(inputs: int, outputs: int) -> nn.Linear:
    """Return a last layer whose output starts at zero."""
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
