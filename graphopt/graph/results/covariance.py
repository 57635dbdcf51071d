"""The inverse of the reduced Hessian, from the KKT matrix K at a solution.

Let eᵢ be the unit vector of variable i. A small term −eᵢᵀx in the objective moves the solution in the
direction d = K⁻¹eᵢ, which is a column of that inverse. The curvature along it, dᵀKd, equals the diagonal
entry dᵢ. If the objective's own curvature does not account for that, something else has stopped the move: a
bound, or the noise and the shifts in a singular matrix. The column then says nothing of the data. Each test
of this compares two curvatures, so none depends on units.
"""

import numpy as np

from ...compile.blocks.sensitivity import Factorisation
from ...errors import ModelError
from ...solvers.arrays import Floats, Ints
from ...solvers.check.conditioning import conditioning_at
from ...solvers.check.optimality import Judgement
from ...solvers.monitor import numerical_setting
from ...solvers.nlp import BlockNLP, Point

# Idle bounds and shifts may account for this share of dᵢ, which is then the relative error.
_UNEXPLAINED = 1e-2
# Along a curved valley of equal fits, the solver's tolerance leaves some curvature, but no residual moves.
# So Gauss-Newton's curvature, which counts the residuals' slopes alone, must be this share of the whole.
_LEAST_GAUSS_NEWTON = 1e-3
# A curvature that is a smaller share of its terms than this is mostly rounding.
_CANCELLED = 1e-14


class _Curvature:
    """The Hessian of the Lagrangian, or without multipliers Gauss-Newton's Hessian of the objective."""

    def __init__(self, nlp: BlockNLP, x: Floats, y: Floats | None) -> None:
        self._nlp, self._is_gauss_newton = nlp, y is None
        self._hessians = [
            batch.model.hessian(batch.inputs(x), None if y is None else batch.rows(y))
            for batch in nlp.batches
        ]
        self.is_zero = not nlp.comm.any(any(hessian.any() for hessian in self._hessians))

    def along(self, step: Floats) -> tuple[float, float]:
        """Return stepᵀ H step, and the sum of its terms' magnitudes."""
        total = magnitude = 0.0
        for batch, hessian in zip(self._nlp.batches, self._hessians, strict=True):
            (rows, columns), moves = batch.model.hessian_sparsity(self._is_gauss_newton), batch.columns(step)
            terms = np.where(rows == columns, 1.0, 2.0)[:, None] * hessian * moves[rows] * moves[columns]
            total, magnitude = total + terms.sum(), magnitude + np.abs(terms).sum()
        return self._nlp.comm.sum(total), self._nlp.comm.sum(magnitude)


def inverse_reduced_hessian(factorisation: Factorisation, places: Ints) -> Floats:
    """Return the inverse's rows and columns for the nodes' variables at these places. It is collective."""
    inverse = np.empty((len(places), len(places)))
    curvatures: list[_Curvature] = []
    with numerical_setting():
        for column, place in enumerate(places.tolist()):
            unit_vector: list[Floats] = [np.zeros(matrix.shape) for matrix in factorisation.values]
            unit_vector[-1][place] = 1.0
            move, _ = factorisation.solve(unit_vector, [0 * matrix for matrix in factorisation.multipliers])
            # Only a solve makes sure that the compiled graph has this solution's data.
            compiled = factorisation.compiled
            if not curvatures:
                x = compiled.solver_values(factorisation.values)
                y = compiled.solver_multipliers(factorisation.multipliers)
                curvatures = [_Curvature(compiled.nlp, x, y), _Curvature(compiled.nlp, x, None)]
            diagonal = float(move[-1][place, 0])
            if not _is_explained(diagonal, compiled.solver_values(move), *curvatures):
                raise _error(factorisation, place, diagonal)
            inverse[:, column] = move[-1][places, 0]
    return (inverse + inverse.T) / 2


def _is_explained(diagonal: float, step: Floats, exact: _Curvature, gauss_newton: _Curvature) -> bool:
    """Return whether the model's own curvature along a step accounts for the inverse's diagonal entry."""
    (curvature, terms), (of_residuals, _) = exact.along(step), gauss_newton.along(step)
    return (
        abs(curvature - diagonal) < _UNEXPLAINED * diagonal
        and curvature > _CANCELLED * terms
        # The sum of squares may be in a constraint, where Gauss-Newton's Hessian does not see it.
        and (gauss_newton.is_zero or of_residuals > _LEAST_GAUSS_NEWTON * diagonal)
    )


def _error(factorisation: Factorisation, place: int, diagonal: float) -> ModelError:
    """Say why a variable has no covariance.

    A variable that a limit holds moves far less than the objective's size suggests, and one that the data
    leave loose moves more.
    """
    compiled = factorisation.compiled
    source = compiled.nodes.source
    name = source.describe(source.variables[place], 0)
    point = Point(compiled.nlp, compiled.solver_values(factorisation.values))
    y = compiled.solver_multipliers(factorisation.multipliers)
    judgement = Judgement(point, y, conditioning_at(point).sizes)
    size = compiled.node_values(judgement.sizes, change=True)[place]
    if not compiled.merged_variables.is_used[compiled.merged_variables.of[place]]:
        return ModelError(f"The {name} is not identifiable, since nothing in the model reads it")
    if size == 0:
        return ModelError(f"The {name} is fixed, so it has no covariance. Leave it out.")
    if abs(diagonal) * judgement.cost()[0] > size**2:
        return ModelError(
            f"The {name} is not identifiable: it can change, with others, and leave the fit as good. "
            "Fix one of them, or add data that tell them apart."
        )
    return ModelError(
        f"The {name} is held by an active bound or constraint, so the data give it no covariance. "
        "Widen that limit, or leave it out to get the others' covariance with it held."
    )
