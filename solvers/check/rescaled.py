"""An NLP in other units, as a view that any solver can take."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..blocks import BlockModel, Function, SimulationStage, Sparsity
from ..interface import Measured
from ..nlp import BlockNLP, Point, Units
from ..reduced.lifting import Liftable, LiftedBlock
from ..tapes import Tapes


class _RescaledModel(BlockModel, Liftable):
    """Its data ends with the units of the columns, and then those of the rows and the objective."""

    def __init__(self, model: BlockModel) -> None:
        self.has_calls, self.is_thread_safe = model.has_calls, model.is_thread_safe
        self._model = model
        self.n_variables, self.n_constraints = model.n_variables, model.n_constraints
        self.n_columns, self.n_rows = model.n_columns, model.n_rows
        self._lifted_model: BlockModel | None = None

    def _split(self, inputs: Floats) -> tuple[Floats, Floats, Floats]:
        """The model's own inputs, the columns' units, and the rows' with the objective's last."""
        first = len(inputs) - self.n_columns - self.n_rows - 1
        own, columns = inputs[:first].copy(), inputs[first : first + self.n_columns]
        own[: self.n_columns] *= columns
        return own, columns, inputs[first + self.n_columns :]

    @property
    def jacobian_sparsity(self) -> Sparsity:
        return self._model.jacobian_sparsity

    @property
    def constant_entries(self) -> Bools:
        return self._model.constant_entries

    @property
    def fragile_columns(self) -> Bools:
        return self._model.fragile_columns

    def hessian_sparsity(self, gauss_newton: bool = False) -> Sparsity:
        return self._model.hessian_sparsity(gauss_newton)

    def values(self, inputs: Floats) -> Floats:
        return self._rows(self._model.values, slice(None), inputs)

    def gradient(self, inputs: Floats) -> Floats:
        own, columns, rows = self._split(inputs)
        gradient: Floats = self._model.gradient(own) * columns / rows[-1]
        return gradient

    def jacobian(self, inputs: Floats) -> Floats:
        return self._entries(self._model.jacobian, slice(None), inputs)

    def hessian(self, inputs: Floats, multipliers: Floats | None, objective_factor: float = 1.0) -> Floats:
        own, columns, rows = self._split(inputs)
        weights = None if multipliers is None else multipliers * rows[-1] / rows[:-1]
        first, second = self.hessian_sparsity(multipliers is None)
        hessian: Floats = self._model.hessian(own, weights, objective_factor) / rows[-1]
        return hessian * columns[first] * columns[second]

    def tapes(self, data: Floats) -> Tapes | None:
        own, columns, rows = np.split(data, [-self.n_columns - self.n_rows - 1, -self.n_rows - 1])
        if (tapes := self._model.tapes(own)) is not None:
            tapes.rescale(columns, rows, self.hessian_sparsity())
        return tapes

    def lifted(self, data: Floats) -> LiftedBlock | None:
        """The new variables and rows have the unit 1."""
        own, columns, rows = np.split(data, [-self.n_columns - self.n_rows - 1, -self.n_rows - 1])
        if not isinstance(self._model, Liftable) or (block := self._model.lifted(own)) is None:
            return None
        self._lifted_model = self._lifted_model or _RescaledModel(block.model)
        n, m = self.n_variables, self.n_constraints
        ones = np.ones((block.model.n_variables - n, data.shape[1]))
        return block._replace(
            model=self._lifted_model,
            data=np.vstack(
                [block.data, columns[:n], ones, columns[n + block.border], rows[:m], ones, rows[m:]]
            ),
            weights=[replace(weights, units=columns[n + weights.places, 0]) for weights in block.weights],
        )

    @property
    def hessian_bytes(self) -> float:
        return self._model.hessian_bytes if isinstance(self._model, Liftable) else 0.0

    def substitution(self, stages: Sequence[SimulationStage]) -> Callable[[Floats, Floats, Floats], None]:
        in_own_units = self._model.substitution(stages)
        solved_rows, solved = map(np.concatenate, zip(*stages, strict=True))

        def substitute(inputs: Floats, targets: Floats, pivots: Floats) -> None:
            own, columns, rows = self._split(inputs)
            slopes = pivots * rows[: len(pivots)]
            slopes[solved_rows] /= columns[solved]
            in_own_units(own, targets * rows[: len(targets)], slopes)
            inputs[solved] = own[solved] / columns[solved]

        return substitute

    def subsystems(self, rows: Sequence[Ints], entries: Sequence[Ints]) -> list[tuple[Function, Function]]:
        parts = zip(self._model.subsystems(rows, entries), rows, entries, strict=True)
        return [
            (partial(self._rows, values, of_rows), partial(self._entries, jacobian, of_entries))
            for (values, jacobian), of_rows, of_entries in parts
        ]

    def _rows(self, values: Function, chosen: Ints | slice, inputs: Floats) -> Floats:
        own, _, rows = self._split(inputs)
        return values(own) / rows[chosen]

    def _entries(self, jacobian: Function, chosen: Ints | slice, inputs: Floats) -> Floats:
        own, columns, rows = self._split(inputs)
        at = self.jacobian_sparsity
        return jacobian(own) * columns[at.columns[chosen]] / rows[at.rows[chosen]]


def rescaled(nlp: BlockNLP, units: Units) -> BlockNLP:
    """The NLP with its variables, rows and objective divided by their units.

    Each call overwrites the view that the last one returned, so that a solver can keep its analysis of it.
    """
    if nlp.view is None:
        models = {model: _RescaledModel(model) for model in {batch.model for batch in nlp.batches}}
        batches = [
            replace(
                batch,
                model=models[batch.model],
                data=np.empty(
                    (len(batch.data) + batch.model.n_columns + batch.model.n_rows + 1, batch.lanes)
                ),
            )
            for batch in nlp.batches
        ]
        nlp.view = replace(nlp, batches=batches)
    view, (variables, rows, objective) = nlp.view, units
    for batch, own in zip(view.batches, nlp.batches, strict=True):
        batch.data[:] = own.stack(own.data, own.columns(variables), own.rows(rows), np.array([[objective]]))
    view.renew(
        nlp.comm,
        *(vector / variables for vector in (nlp.start, nlp.lower, nlp.upper)),
        *(vector / rows for vector in (nlp.row_lower, nlp.row_upper)),
    )
    view.stopwatch, view.analysis = nlp.stopwatch, nlp.analysis
    view.multipliers = None if nlp.multipliers is None else nlp.multipliers * rows / objective
    return view


def in_model_units(units: Units, point: Point | Measured) -> Measured:
    """What the log and the callback see of a rescaled NLP's iterate."""
    if isinstance(point, Measured):
        return Measured(point.x * units.variables, point.objective * units.objective, point.violation)
    violation = point.nlp.comm.norm(point.row_violations() * units.rows)
    return Measured(point.x * units.variables, point.objective * units.objective, violation)
