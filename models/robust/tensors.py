"""Small things that the torch code shares. States and actions are rows, in float64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

#: From a batch of states to their actions.
Controller = Callable[[Tensor], Tensor]


def polar(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' lengths, as a column, and their directions. A zero row has the direction zero."""
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return lengths, rows / torch.where(lengths > 0, lengths, torch.inf)


def quadratic(rows: Tensor, weight: Tensor) -> Tensor:
    return (rows @ weight * rows).sum(-1)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """It leaves the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield
