"""An NLP whose blocks have their wide steps as further variables, and their networks' weights held apart.

Its derivatives are as sparse as the model's text, however many shared variables a block reads.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from ..blocks import Batch, BlockModel, SimulationStage
from ..interface import Measured
from ..nlp import BlockNLP, Point
from .networks import NetworkWeights

# Newton steps keep several copies of the Hessian, so one may take no more bytes than this on a rank.
_MOST_HESSIAN_BYTES = 1e9


class LiftedBlock(NamedTuple):
    """Its new variables follow its own, and so do the rows that define them, whose bounds are zero."""

    model: BlockModel
    data: Floats
    #: Which of the block's border columns it keeps. The weights' places are among those columns too.
    border: Ints
    weights: Sequence[NetworkWeights]
    #: They give the new variables from the others.
    definitions: Sequence[SimulationStage]


class Liftable(ABC):
    """A `BlockModel` that may have wide steps or dense layers."""

    @abstractmethod
    def lifted(self, data: Floats) -> LiftedBlock | None:
        """Return the lifted form of a batch with this data, or None if it has none."""

    @property
    @abstractmethod
    def hessian_bytes(self) -> float:
        """About what those steps' second derivatives take in one lane, found without forming them."""


def is_too_large_for_newton(blocks: Sequence[tuple[BlockModel, int]]) -> bool:
    """Judge some models, each with its number of lanes."""
    sizes = (model.hessian_bytes * lanes for model, lanes in blocks if isinstance(model, Liftable))
    return sum(sizes) > _MOST_HESSIAN_BYTES


class Lifting:
    """The lifted NLP, and the way back. The border is the same in both."""

    def __init__(self, nlp: BlockNLP, is_wanted: bool) -> None:
        """If it is not wanted, or no block has wide steps, the NLP stays as it is."""
        lifted = [
            batch.model.lifted(batch.data) if is_wanted and isinstance(batch.model, Liftable) else None
            for batch in nlp.batches
        ]
        self.nlp = nlp
        #: Where the model's own variables and rows are among the lifted ones.
        self.variables: Ints | slice = slice(None)
        self.rows: Ints | slice = slice(None)
        #: For each batch, the sources of its networks' weights, and the stages that give its new variables.
        self.weights = _placed_weights(nlp.batches, lifted)
        self.definitions = [block.definitions if block else () for block in lifted]
        self._is_lifted = nlp.comm.any(any(lifted))
        if self._is_lifted:
            self._lay_out(nlp, lifted)

    def _lay_out(self, nlp: BlockNLP, lifted: list[LiftedBlock | None]) -> None:
        n, m, batches = nlp.n_border_variables, nlp.n_border_constraints, []
        variables, rows = [np.arange(n)], [np.arange(m)]
        for batch, block in zip(nlp.batches, lifted, strict=True):
            variables.append(n + np.arange(batch.model.n_variables * batch.lanes))
            rows.append(m + np.arange(batch.model.n_constraints * batch.lanes))
            model, data, border = block[:3] if block else (batch.model, batch.data, slice(None))
            own = (
                slice(n, n := n + model.n_variables * batch.lanes),
                slice(m, m := m + model.n_constraints * batch.lanes),
            )
            batches.append(Batch(model, data, *own, batch.border_variables[border], batch.border_constraints))
        self.variables, self.rows = np.concatenate(variables), np.concatenate(rows)
        start, lower, upper = np.repeat([[np.nan], [-np.inf], [np.inf]], n, axis=1)
        row_lower, row_upper = np.zeros((2, m))
        for new, old in (start, nlp.start), (lower, nlp.lower), (upper, nlp.upper):
            new[self.variables] = old
        row_lower[self.rows], row_upper[self.rows] = nlp.row_lower, nlp.row_upper
        sizes = nlp.n_border_variables, nlp.n_border_constraints
        self.nlp = BlockNLP(nlp.comm, batches, *sizes, start, lower, upper, row_lower, row_upper)
        self.nlp.stopwatch = nlp.stopwatch

    def extended(self, x: Floats) -> Floats:
        """Return the model's variables among zeros for the new ones."""
        longer = np.zeros(len(self.nlp.lower))
        longer[self.variables] = x
        return longer

    def shown(self, point: Point) -> Point | Measured:
        """Return a simulated point as the monitor is to see it."""
        return (
            Measured(point.x[self.variables], point.objective, point.violation) if self._is_lifted else point
        )


def _placed_weights(
    batches: Sequence[Batch], lifted: list[LiftedBlock | None]
) -> list[tuple[NetworkWeights, ...]]:
    """Give the weights their places in the whole border. Batches whose weights agree get the same objects."""
    known: dict[Hashable, NetworkWeights] = {}

    def placed(weights: NetworkWeights, batch: Batch) -> NetworkWeights:
        places = batch.border_variables[weights.places, 0]
        key = weights.network, places.tobytes(), weights.constants.tobytes()
        return known.setdefault(key, replace(weights, places=places))

    return [
        tuple(placed(weights, batch) for weights in (block.weights if block else ()))
        for batch, block in zip(batches, lifted, strict=True)
    ]
