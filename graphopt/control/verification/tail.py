"""The tail of a proof: one fixed-point test about an equilibrium, which covers all later time.

Let y be the state's distance from the equilibrium, which moves with the constants to first order. Then

    y⁺ = A·y + B·r + w        z = C·y + D·r

where r holds the remainders and the noise, z holds the atoms' arguments and the step's outputs, and w holds
all rounding. Suppose that r and w have stayed in a box so far. The sums of the impulse responses then bound
z, and z bounds the next r and w. If those lie in the same box, they stay in it for ever, by induction.

An unknown is the solution of its linearised equation plus a small correction, which is one more cause. That
its next Newton iterate lies in the box too shows, by Brouwer's theorem, that a solution does.
"""

from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats
from .budget import Budget
from .enclosure import Zonotopes, kernel
from .enclosure.enclosure import inverses
from .enclosure.program import Record
from .enclosure.rounding import EPSILON, TINY, UPWARD
from .entry import Entry
from .linear_model import Gains, Tangent
from .responses import Responses

_INFLATION = 1.02  # the next box of causes, as a multiple of the last one's image
_PASSES = 80  # after which a box of causes is taken to grow without end
_MERGING_PASSES = 400  # of the small-gain test. Each is one product, so it can wait for a gain near 1
_WORK_PER_PASS = 3e-4  # for NumPy's calls, in the units of `Budget`
_WORK_PER_GAIN = 3e-10  # for each entry of the matrices that a case is multiplied by
# The goals that are tried: multiples of what noise and remainders alone can reach, each with the free
# response of a box that has one of these shares of the scales.
_MULTIPLES = np.array([1.05, 1.2, 1.6, 3.0])
_SHARES = 0.5 ** np.append(np.arange(12), [13, 15, 18, 22, 27])
# The first pass finds the noise, the second the remainders that it causes, and the third their effect.
_PASSES_FOR_CHORDS = 3


class Bounds(NamedTuple):
    """A row for each case, with ranges of the causes that include zero. The state's places hold w."""

    below: Floats
    above: Floats

    def cases(self, chosen: Bools | slice) -> Bounds:
        return Bounds(self.below[chosen], self.above[chosen])


class Image(NamedTuple):
    """What follows from some `Bounds`."""

    causes: Bounds
    #: The middle and the radius of each observed row's deviation.
    middle: Floats
    radius: Floats
    record: Record
    outputs: Zonotopes


class Certificate(NamedTuple):
    """From a set whose free response stays within `goal`, the causes stay within `causes` for ever.

    At first the response may be larger, as `Entry` explains.
    """

    #: How far each constant may be from the reference point's.
    widths: Floats
    goal: Floats
    causes: Bounds
    #: No path limit's excess is ever larger.
    upper: float
    #: It grows with the room that the goal leaves a tube.
    room: float


class Ending(NamedTuple):
    """The range in which y ends, and whether runs under the same noise merge."""

    lower: Floats
    upper: Floats
    converges: bool


class Tail:
    """The *observed rows* are the program's forms, its outputs, its inputs, and then y."""

    def __init__(self, tangent: Tangent, budget: Budget) -> None:
        self.tangent, self._budget = tangent, budget
        whole = self._whole = tangent.whole
        program, moving, identity = whole.program, whole.moving, np.eye(whole.program.n_rows)
        observed = np.vstack([whole.weights, identity[program.outputs], identity[: program.n_inputs]])
        self._outputs = slice(program.n_forms, program.n_forms + len(program.outputs))
        self._inputs, self._y = slice(self._outputs.stop, len(observed)), slice(len(observed), None)
        self._reference = np.append(observed @ tangent.values, np.zeros(len(moving)))
        rounding = whole.roundoff * np.abs(observed) @ np.abs(tangent.values)
        self._rounding = np.append(rounding, np.zeros(len(moving))) + TINY
        self._remainders = tangent.remainders()

        gains, corrections, misses = self._without_unknowns(tangent.gains(observed))
        following = program.n_forms + moving
        transition = gains.value[np.ix_(following, moving)]
        #: How the equilibrium moves with each constant.
        self.shift = inverses(np.eye(len(moving)) - transition) @ gains.value[following][:, whole.constants]
        shifted = self.shift @ identity[whole.constants]
        value, doubt = gains.substituted(moving, shifted, whole.roundoff)
        corrections[:, whole.constants] += corrections[:, moving] @ np.abs(self.shift)
        value = np.vstack([value, identity[moving]])
        self._doubt = np.vstack([doubt, np.zeros((len(moving), program.n_rows))])

        # The remainder of a linear atom is only rounding, so it needs no impulse response of its own.
        curved = np.append(whole.noise, program.n_inputs + np.flatnonzero(program.is_curved))
        lasting = self._lasting = np.append(moving, curved)
        self.responses = None
        if np.isfinite(value).all():
            b, scales = value[np.ix_(following, curved)], whole.loop.scales[moving]
            self.responses = Responses.of(transition, b, value[:, moving], scales, budget)
        if self.responses is None:
            return
        self._signed = value
        others = np.abs(value[following] - shifted)
        others[:, lasting] = self._signed[:, moving] = 0.0
        self._absolute = np.abs(self._signed)
        self._signed[:, lasting] += self.responses.total
        self._absolute[:, lasting] += self.responses.absolute
        # At rest, a remainder acts through its signed response alone. w need not be constant.
        self._static = np.abs(self._signed) + EPSILON * self._absolute
        self._static[:, lasting] += self.responses.doubt
        self._static[:, moving] = self._absolute[:, moving]

        # The next w and the next corrections, from a constant, this step's causes, and earlier ones.
        self._small = np.append(moving, whole.unknowns)
        drift = np.abs(self._reference[following] - tangent.point[moving]) + self._rounding[following]
        self._small_constant = np.append(drift, misses)
        self._small_now = np.vstack([others + doubt[following], corrections])
        self._small_earlier = np.zeros_like(self._small_now)
        self._small_earlier[: len(moving), lasting] = self.responses.leak

    def _without_unknowns(self, gains: Gains) -> tuple[Gains, Floats, Floats]:
        """Return the gains with corrections as causes, and the matrix and vector that bound the next ones."""
        unknowns, rows = self._whole.unknowns, self._outputs.start + self._whole.equations
        inverse, roundoff = inverses(gains.value[np.ix_(rows, unknowns)]), self._whole.roundoff
        solution = -inverse @ gains.value[rows]
        solution[:, unknowns] = 0.0
        gains = gains.substituted(unknowns, solution, roundoff)
        value, doubt = gains.value[rows], gains.doubt[rows]
        step = np.abs(np.eye(value.shape[1])[unknowns] - inverse @ value)
        misses = np.abs(inverse) @ (np.abs(self._reference[rows]) + self._rounding[rows])
        return gains, step + np.abs(inverse) @ (doubt + roundoff * np.abs(value)), misses

    def _sizes(self, causes: Floats, free: Floats | float = 0.0) -> Floats:
        """From the sizes of the causes so far to those of this step, in which y takes the place of w."""
        sizes = causes.copy()
        sizes[..., self._whole.moving] = (free + causes @ self._absolute[self._y].T) * UPWARD
        return sizes

    def image(self, causes: Bounds, widths: Floats, free: Floats, at_rest: bool = False) -> Image:
        """Take one pass of the induction, given bounds on the free response of each observed row.

        `at_rest` is for a run that has no noise, and has stopped moving.
        """
        whole, (below, above) = self._whole, causes
        program, count, n_forms = whole.program, len(below), whole.program.n_forms
        assert self.responses is not None
        self._budget.spend(_WORK_PER_PASS + count * (program.work(0) + _WORK_PER_GAIN * self._signed.size))
        earlier = np.maximum(-below, above)
        now = self._sizes(earlier, free[:, self._y])
        middle = (below + above) / 2 @ self._signed.T
        radius = (above - below) / 2 @ (self._static if at_rest else self._absolute).T
        radius = (radius + free + now @ self._doubt.T + self._rounding) * UPWARD
        lower, upper = self._reference + middle - radius, self._reference + middle + radius
        known = lower[:, :n_forms], upper[:, :n_forms]
        record = program.record(lower[:, self._inputs], upper[:, self._inputs], known, self.tangent.slopes)

        # An atom that is undefined either lies in a branch that is not taken, or shows in the outputs.
        remainders, rounding = self._remainders
        low = np.fmin((record.rows[:, :, kernel.BELOW] - remainders - rounding) * UPWARD, 0.0)
        high = np.fmax((record.rows[:, :, kernel.ABOVE] - remainders + rounding) * UPWARD, 0.0)
        given = np.zeros((count, program.n_inputs))
        given[:, whole.constants], given[:, whole.noise] = widths, whole.noise_ranges.error * (not at_rest)
        # The free response leaks as a disturbance of its size would, once while followed and once when boxed.
        earlier[:, whole.moving] += 2 * now[:, whole.moving]
        small = self._small_constant + now @ self._small_now.T + earlier @ self._small_earlier.T
        given[:, self._small] = small * UPWARD
        low[:, : program.n_inputs], high[:, : program.n_inputs] = -given, given
        least = np.maximum(record.outputs.lower, lower[:, self._outputs])
        greatest = np.minimum(record.outputs.upper, upper[:, self._outputs])
        return Image(Bounds(low, high), middle, radius, record, Zonotopes.box(least, greatest))

    def _invariant(self, widths: Floats, free: Floats, has_limits: bool) -> tuple[Bounds, Floats]:
        """For each bound on the free response, return causes that hold for ever, and the largest excess.

        That excess is NaN where none were found within the limits.
        """
        loop, n_path = self._whole.loop, self._whole.loop.problem.limits.n_path
        found = Bounds(*np.zeros((2, len(free), self._whole.program.n_rows)))
        uppers, trying = np.full(len(free), np.nan), np.arange(len(free))
        for _ in range(_PASSES):
            assumed = Bounds(_INFLATION * found.below[trying] - TINY, _INFLATION * found.above[trying] + TINY)
            image = self.image(assumed, widths, free[trying])
            found.below[trying], found.above[trying] = image.causes
            excesses = loop.excesses(image.outputs)
            worst = excesses[:, :n_path].max(axis=1, initial=-np.inf) if has_limits else -np.inf
            undefined = excesses[:, -1] + image.outputs.upper[:, self._whole.equations].sum(axis=1)
            worst = np.maximum(worst, undefined)
            closed = ((image.causes.below > assumed.below) & (image.causes.above < assumed.above)).all(axis=1)
            found.below[trying[closed]], found.above[trying[closed]] = assumed.cases(closed)
            if (safe := closed & (worst <= 0)).any():
                is_unique = loop.is_the_simulated_root(image.outputs.sets(safe), self._budget)
                uppers[trying[safe]] = np.where(is_unique, worst[safe], np.nan)
            trying = trying[~closed & (worst <= 0)]
            if not len(trying) or self._budget.exhausted:
                break
        return found, uppers

    def least_causes(self, widths: Floats, has_limits: bool) -> Bounds | None:
        """Return the causes that hold for ever from the equilibrium itself, if any do within the limits."""
        if self.responses is None:
            return None
        least, (upper,) = self._invariant(widths, np.zeros((1, len(self._reference))), has_limits)
        return None if np.isnan(upper) else least

    def certificate(
        self, widths: Floats, has_limits: bool = True, most_room: float = np.inf
    ) -> Certificate | None:
        """Find a wide goal for constants within these widths. Without limits, steps need only be defined."""
        if (least := self.least_causes(widths, has_limits)) is None:
            return None
        assert self.responses is not None
        # A tube ends up about as wide as the response to those causes. `Entry` allows for some of it.
        sides = np.sort([-least.below[0], least.above[0]], axis=0)[:, self._lasting]
        allowed, reach = sides @ self.responses.absolute.T
        box = self.responses.peak @ self._whole.loop.scales[self._whole.moving]
        multiples, shares = (grid.ravel() for grid in np.meshgrid(_MULTIPLES, _SHARES))
        goals = multiples[:, None] * reach - allowed + shares[:, None] * box
        causes, uppers = self._invariant(widths, goals, has_limits)
        rooms = np.where(np.isnan(uppers), 0.0, shares * (multiples - 1))
        rooms[rooms > most_room] = 0.0
        best = int(rooms.argmax())
        if not rooms[best]:
            return None
        return Certificate(
            widths, goals[best], causes.cases(slice(best, best + 1)), uppers[best], rooms[best]
        )

    def effects_of_constants(self, widths: Floats) -> Floats:
        """Return how far the remainders that each constant's width causes can move y, in its scales."""
        whole, count = self._whole, len(widths)
        causes = np.zeros((count, whole.program.n_rows))
        causes[:, whole.constants] = np.diag(widths)
        below, above = self.image(
            Bounds(-causes, causes), widths, np.zeros((count, len(self._reference)))
        ).causes
        return np.asarray(
            ((above - below) @ self._absolute[self._y].T / whole.loop.scales[whole.moving]).max(axis=1)
        )

    def with_chords(self, stretch: float) -> Tangent:
        """Give each curve the slope of its chord, over so many times the range that noise gives it."""
        whole, none = self._whole, np.zeros((1, len(self._reference)))
        program, causes = whole.program, Bounds(*np.zeros((2, 1, whole.program.n_rows)))
        for _ in range(_PASSES_FOR_CHORDS):
            causes, middle, radius, *_ = self.image(causes, np.zeros(len(whole.constants)), none)
        lower, upper = (self._reference + middle + sign * stretch * radius for sign in (-1, 1))
        known = lower[:, : program.n_forms], upper[:, : program.n_forms]
        chords = program.record(lower[:, self._inputs], upper[:, self._inputs], known).forms[
            0, :, kernel.SLOPE
        ]
        is_curve = np.repeat(program.code.kinds >= 0, np.diff(program.code.first_forms))
        return Tangent(whole, self.tangent.point, np.where(is_curve, chords, np.nan))

    def entry(self, certificate: Certificate) -> Entry:
        assert self.responses is not None
        least = np.minimum(-certificate.causes.below, certificate.causes.above)[0, self._lasting]
        scales = self._whole.loop.scales[self._whole.moving]
        return Entry(self.responses, certificate.goal, least, scales, self._budget)

    def _narrowed(self, causes: Bounds, widths: Floats, at_rest: bool) -> Image:
        """Once the free response has died away, each image of the causes holds after some more time."""
        none = np.zeros((1, len(self._reference)))
        for _ in range(_PASSES):
            image = self.image(causes, widths, none, at_rest)
            below, above = (
                np.maximum(causes.below, image.causes.below),
                np.minimum(causes.above, image.causes.above),
            )
            if (_INFLATION * (above - below) >= causes.above - causes.below).all():
                break
            causes = Bounds(below, above)
        return image._replace(causes=causes)

    def ending(self, certificate: Certificate) -> Ending:
        last = self._narrowed(certificate.causes, certificate.widths, at_rest=False)
        middle, radius = last.middle[0, self._y], last.radius[0, self._y]
        # Another step may have noise of its own, which stands for the error of its method.
        gap = self._gap(last.record) if self._whole.loop.is_the_model else None
        if gap is None:
            return Ending(middle - radius, middle + radius, False)
        # A run ends near the one without noise, and that one comes to rest.
        resting = self._narrowed(last.causes, certificate.widths, at_rest=True)
        center, reach = resting.middle[0, self._y], resting.radius[0, self._y] + gap
        return Ending(
            np.maximum(middle - radius, center - reach), np.minimum(middle + radius, center + reach), True
        )

    def _gap(self, record: Record) -> Floats | None:
        """Bound how far y ends from that of the run without noise or rounding. None if runs may not merge.

        In the end, the differences d between two runs' causes obey d ≤ Γ·d + noise, for a matrix Γ ≥ 0. A
        vector with Γ·d + noise < d bounds them, and shows that the spectral radius of Γ is below 1.
        """
        whole, slopes, program = self._whole, self.tangent.slopes, self._whole.program
        forms = record.forms[0]
        bends = np.maximum(forms[:, kernel.STEEPEST] - slopes, slopes - forms[:, kernel.FLATTEST])
        bent = (program.owners * bends).tocsr()
        sizes = self._sizes(np.eye(program.n_rows)).T
        spread = self._absolute + self._doubt @ sizes
        matrix = bent @ spread[: program.n_forms]
        matrix[self._small] = self._small_now @ sizes + self._small_earlier
        noise = np.nan_to_num(record.rows[0, :, kernel.JITTER], posinf=np.inf)
        noise[whole.noise] = whole.noise_ranges.error[0]
        assumed = noise + TINY
        for _ in range(_MERGING_PASSES):
            following = (matrix @ assumed + noise) * UPWARD
            if (following < assumed).all():
                return np.asarray(spread[self._y] @ following * UPWARD)
            assumed = _INFLATION * following + TINY
        return None
