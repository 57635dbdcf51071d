"""The NLP as a function of its border variables alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby

import numpy as np

from ..arrays import Bools, Floats
from ..blocks import Batch, BlockModel
from ..nlp import BlockNLP, Point
from .curvature import Projection
from .simulation import Simulation
from .tangent import Tangent

# The reduced Hessian is dense.
_LARGEST_BORDER = 6000


@dataclass(frozen=True, eq=False)
class SimulatedBatch:
    batch: Batch
    simulation: Simulation
    tangent: Tangent
    targets: Floats
    pivots: Floats


class ReducedSpace:
    def __init__(self, nlp: BlockNLP, blocks: list[SimulatedBatch]) -> None:
        self.nlp = nlp
        self.blocks = blocks
        self.size = nlp.n_border_variables
        self.projection = cache(Projection)
        #: The constraints that a simulation does not meet by itself.
        self.outputs: Bools = nlp.row_lower != nlp.row_upper
        self.outputs[: nlp.n_border_constraints] = True

    @classmethod
    def find(cls, nlp: BlockNLP, x: Floats) -> ReducedSpace | None:
        """None unless all the blocks are simulations that share one border, and some are nonlinear."""
        if not 0 < nlp.n_border_variables <= _LARGEST_BORDER:
            return None

        @cache
        def analyse(model: BlockModel, equalities: bytes) -> tuple[Simulation, Tangent] | None:
            simulation = Simulation.find(model, np.frombuffer(equalities, bool))
            return None if simulation is None else (simulation, Tangent(simulation))

        blocks, nonlinear = [], False
        equal = nlp.row_lower == nlp.row_upper
        for batch in nlp.batches:
            equalities = batch.own_constraints(equal)
            alike = batch.border_variables.shape[1] == 1 and (equalities == equalities[:, :1]).all()
            if not alike or (found := analyse(batch.model, equalities[:, 0].tobytes())) is None:
                break
            simulation, tangent = found
            targets = batch.own_constraints(nlp.row_lower)
            blocks.append(
                SimulatedBatch(batch, simulation, tangent, targets, simulation.pivots(batch.inputs(x)))
            )
            nonlinear |= not batch.model.constant_entries[simulation.determined >= 0].all()
        if nlp.comm.any(len(blocks) < len(nlp.batches)) or not nlp.comm.any(nonlinear):
            return None
        return cls(nlp, blocks)

    def simulate(self, guess: Floats, border: Floats) -> Point:
        """The point on the feasible path at this border. Implicit stages start from `guess`."""
        x = guess.copy()
        x[: self.size] = border

        def run(group: list[SimulatedBatch]) -> Iterator[Floats]:
            parts = zip(*((each.batch.inputs(x), each.targets, each.pivots) for each in group), strict=True)
            inputs, targets, pivots = (np.hstack(part) if len(group) > 1 else part[0] for part in parts)
            values, first = group[0].simulation.run(inputs, targets, pivots), 0
            for blocks in group:
                lanes = slice(first, first := first + blocks.batch.lanes)
                blocks.batch.own_variables(x)[:] = inputs[: blocks.batch.model.n_variables, lanes]
                yield values[:, lanes]

        # Python drives Newton's method, at a cost for each call. So alike batches that need it run as one.
        groups = groupby(self.blocks, lambda each: each.simulation if each.simulation.has_loops else each)
        return Point(self.nlp, x, chain.from_iterable(run(list(group)) for _, group in groups))
