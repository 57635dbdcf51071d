"""The NLP as a function of its border variables alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import batched, chain, groupby

import numpy as np

from ..arrays import Bools, Floats
from ..blocks import Batch, BlockModel
from ..nlp import BlockNLP, Point
from .curvature import HessianProduct, Projection
from .lifting import Lifting
from .networks import NetworkWeights
from .simulation import Simulation
from .tangent import Tangent

# A dense step takes time with the square of the border. With more variables than this it is the slower one.
LARGEST_DENSE_BORDER = 500
# These methods of `SchurSolver` ask for one kind of step, up to where the dense one would fill the memory.
_LARGEST_DENSE_BORDERS = {"explicit": 6000, "clustering": 0}
# With so many lanes in one run of Newton's method, Python's share is small. More would leave threads idle.
_GROUP_LANES = 1024


@dataclass(frozen=True, eq=False)
class SimulatedBatch:
    """A batch, with what it takes to simulate it and to differentiate that simulation."""

    batch: Batch
    simulation: Simulation
    tangent: Tangent
    targets: Floats
    pivots: Floats
    weights: tuple[NetworkWeights, ...]

    def inputs(self, x: Floats) -> Floats:
        """Return what the model takes at x, and give its networks their weights."""
        for weights in self.weights:
            weights.load(x)
        return self.batch.inputs(x)


class ReducedSpace:
    """The NLP's blocks as simulations, which give all their variables once the border is known."""

    def __init__(self, lifting: Lifting, blocks: list[SimulatedBatch], is_matrix_free: bool) -> None:
        nlp = self.nlp = lifting.nlp
        self.lifting, self.blocks = lifting, blocks
        #: Whether steps are found by conjugate gradients, and whether any block has dense layers.
        self.is_matrix_free = is_matrix_free
        self.has_networks = is_matrix_free and nlp.comm.any(any(lifting.weights))
        self.forcing = cache(lambda tangent, network: tangent.forcing(network.rows))
        self.size = nlp.n_border_variables
        self.projection, self.hessian_product = cache(Projection), cache(HessianProduct)
        #: The constraints that a simulation does not meet by itself.
        self.outputs: Bools = nlp.row_lower != nlp.row_upper
        self.outputs[: nlp.n_border_constraints] = True

    @classmethod
    def find(cls, nlp: BlockNLP, x: Floats, method: str = "auto") -> ReducedSpace | None:
        """None unless all the blocks are simulations that share one border, and some are nonlinear."""
        if not nlp.n_border_variables or nlp.comm.any(not all(map(partial(_may_simulate, nlp), nlp.batches))):
            return None
        is_wide = nlp.n_border_variables > _LARGEST_DENSE_BORDERS.get(method, LARGEST_DENSE_BORDER)
        is_matrix_free = is_wide or nlp.comm.any(any(batch.model.has_calls for batch in nlp.batches))
        lifting = Lifting(nlp, is_matrix_free)
        nlp, x = lifting.nlp, lifting.extended(x)

        @cache
        def analyse(model: BlockModel, equalities: bytes) -> tuple[Simulation, Tangent] | None:
            simulation = Simulation.find(model, np.frombuffer(equalities, bool))
            return None if simulation is None else (simulation, Tangent(simulation))

        blocks, nonlinear = [], False
        equal = nlp.row_lower == nlp.row_upper
        for batch, weights in zip(nlp.batches, lifting.weights, strict=True):
            if (found := analyse(batch.model, batch.own_constraints(equal)[:, 0].tobytes())) is None:
                break
            simulation, tangent = found
            targets, pivots = batch.own_constraints(nlp.row_lower), simulation.pivots(batch.inputs(x))
            blocks.append(SimulatedBatch(batch, simulation, tangent, targets, pivots, weights))
            nonlinear |= bool(weights) or not batch.model.constant_entries[simulation.determined >= 0].all()
        if nlp.comm.any(len(blocks) < len(nlp.batches)) or not nlp.comm.any(nonlinear):
            return None
        return cls(lifting, blocks, is_matrix_free)

    def guess(self, x: Floats) -> Floats:
        """Return the model's variables, with any lifted ones that Newton's method will need a guess at."""
        x = self.lifting.extended(x)
        for blocks, definitions in zip(self.blocks, self.lifting.definitions, strict=True):
            if definitions and blocks.simulation.has_loops:
                inputs, model = blocks.inputs(x), blocks.batch.model
                model.substitution(definitions)(inputs, blocks.targets, np.full(blocks.targets.shape, -1.0))
                blocks.batch.own_variables(x)[:] = inputs[: model.n_variables]
        return x

    def simulate(self, guess: Floats, border: Floats) -> Point:
        """The point on the feasible path at this border. Implicit stages start from `guess`."""
        x = guess.copy()
        x[: self.size] = border

        def run(group: Sequence[SimulatedBatch]) -> list[Floats]:
            parts = zip(*((each.inputs(x), each.targets, each.pivots) for each in group), strict=True)
            inputs, targets, pivots = (np.hstack(part) if len(group) > 1 else part[0] for part in parts)
            values, first, found = group[0].simulation.run(inputs, targets, pivots), 0, []
            for blocks in group:
                lanes = slice(first, first := first + blocks.batch.lanes)
                blocks.batch.own_variables(x)[:] = inputs[: blocks.batch.model.n_variables, lanes]
                found.append(values[:, lanes])
            return found

        return Point(self.nlp, x, chain.from_iterable(self.nlp.each(run, self._groups)))

    @cached_property
    def _groups(self) -> list[Sequence[SimulatedBatch]]:
        """Alike batches that need Newton's method run as one, since Python drives it at a cost a call."""
        groups: list[Sequence[SimulatedBatch]] = []
        for _, members in groupby(self.blocks, lambda each: (each.simulation, each.weights)):
            first = (alike := list(members))[0]
            count = _GROUP_LANES // first.batch.lanes if first.simulation.has_loops else 1
            groups += batched(alike, max(1, count), strict=False)
        return groups


def _may_simulate(nlp: BlockNLP, batch: Batch) -> bool:
    """Whether all the lanes read one border, and have the same equalities, as many as their variables."""
    equalities = batch.own_constraints(nlp.row_lower) == batch.own_constraints(nlp.row_upper)
    is_square = np.count_nonzero(equalities[:, 0]) == batch.model.n_variables
    return bool(
        is_square and batch.border_variables.shape[1] == 1 and (equalities == equalities[:, :1]).all()
    )
