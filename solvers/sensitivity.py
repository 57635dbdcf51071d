"""Solves with the Newton system at a solution, which is the matrix of the implicit function theorem."""

from .arrays import Floats
from .check.conditioning import COMFORTABLE, Conditioning, conditioning_at
from .check.rescaled import rescaled
from .ipm.at_solution import SystemAtSolution
from .kkt.direct import SINGULAR
from .kkt.schur import SchurSystem
from .nlp import BlockNLP, Point

_SMALLEST_SLACK = 1e-14  # for a bound that the point lies on
_LEAST_CURVATURE = 1e-12  # for a variable that nothing holds
_EXACT = 1e-10  # the relative residual up to which a solve needs no shifts


class _AnyInertia(SystemAtSolution):
    """The theorem needs a regular matrix, not a minimum."""

    #: Of the matrix with no shifts: whether it is regular, and whether the factors at hand are its own.
    _is_regular, _is_unshifted = True, False

    def is_solved(self) -> bool:
        """Shifts are the last resort, since one of any fixed size is large in some model's units."""
        was_regular = self._is_regular
        if was_regular and not self._is_unshifted:
            self._is_regular = self._is_unshifted = super().factor(0.0, 0.0) != SINGULAR
        if self._is_regular and 0 <= self.solve(True) <= _EXACT:
            return True
        self._is_unshifted = False
        return (not was_regular and self.solves_again()) or self.finds_step(True)

    def factor(self, shift: float, row_shift: float) -> int:
        sigma = self.sigma.x.copy()
        self.sigma.x[:] += _LEAST_CURVATURE
        negative = super().factor(shift, max(row_shift, self.row_shift))
        self.sigma.x[:] = sigma
        return SINGULAR if negative == SINGULAR else self.n_rows


class SolvedSystem:
    """It is factored once, with the pivots of the solver's `analysis` if that is given.

    It works in the units of the solve's `conditioning`, unless the solution has outgrown them.
    """

    def __init__(self, nlp: BlockNLP, x: Floats, y: Floats, analysis: object, conditioning: object) -> None:
        if not isinstance(conditioning, Conditioning) or nlp.comm.norm(x / conditioning.sizes) > COMFORTABLE:
            conditioning = conditioning_at(Point(nlp, x))
        units = conditioning.units
        self._units = variables, rows, objective = units or (1.0, 1.0, 1.0)
        if units is not None:
            nlp, x, y = rescaled(nlp, units), x / variables, y * rows / objective
        kept = analysis if isinstance(analysis, SchurSystem) and analysis.is_explicit_for(nlp) else None
        kkt = SchurSystem(nlp, "explicit") if nlp.comm.any(kept is None) or kept is None else kept
        self._newton = _AnyInertia(Point(nlp, x), y, kkt, _SMALLEST_SLACK)

    def solve(self, rx: Floats, ry: Floats) -> tuple[Floats, Floats] | None:
        """None if the matrix is too near to singular."""
        newton, (variables, rows, objective) = self._newton, self._units
        row_factors = newton.problem.row_scales / rows
        newton.set_side(rx * variables / objective, ry * row_factors)
        return (newton.dw.x * variables, newton.dy * row_factors * objective) if newton.is_solved() else None
