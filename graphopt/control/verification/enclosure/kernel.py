"""The compiled loops that carry sets through a program.

A program's *rows* are its inputs and then its *atoms*. An atom applies one operation to a few *forms*, which
are linear in earlier rows. The kernel writes each atom as Σ slope × form + remainder, bounds the remainder,
and gives it a symbol of its own. Every row also carries an interval, and each narrows the other.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from ....solvers.arrays import Floats, Ints
from ....solvers.kernel_cache import cached_njit
from .curves import inner, relaxed
from .rounding import EPSILON, LARGEST, PAD, TINY, UPWARD

#: The kinds of atom besides the curves, which count from 0. Noise has no form. A choice has four: its two
#: branches, its condition and the difference of its branches. A comparison compares one form with zero.
LINEAR, NOISE, PRODUCT, CHOICE, LESS, AT_MOST, EQUAL, UNEQUAL = range(-1, -9, -1)
#: What is recorded of a row. `BELOW` and `ABOVE` bound an atom's remainder, and `JITTER` is the most by which
#: noise and rounding move it.
CENTER, ERROR, LOWER, UPPER, SIZE, BELOW, ABOVE, JITTER = ROW_FIELDS = range(8)
#: What is recorded of a form: its range, its slope, and the range of its atom's derivative by it.
#: The rest are the center, error and radius of its affine enclosure, and the slack within that error.
LOW, HIGH, SLOPE, FLATTEST, STEEPEST, _MIDDLE, _DOUBT, _REACH, _SLACK = FORM_FIELDS = range(9)


class Instructions(NamedTuple):
    """The atoms of a program, in arrays."""

    kinds: Ints
    parameters: Floats
    #: What each atom is known never to pass.
    floors: Floats
    ceilings: Floats
    #: An atom may miss its function by this times 1 + |argument|.
    inaccuracies: Floats
    #: A form that may be larger than this is undefined.
    largest: Floats
    #: Atom j has the forms from `first_forms[j]` up to the next atom's, and likewise for a form's terms.
    first_forms: Ints
    first_terms: Ints
    #: Each form's constant, and each term's row and weight. A *slack* bounds the error of a constant or a
    #: weight, with the rounding of the sum.
    offsets: Floats
    offset_slacks: Floats
    sources: Ints
    weights: Floats
    slacks: Floats


@partial(inner, fastmath={"reassoc"})
def _radius(generators: Floats, row: int, width: int) -> float:
    total = 0.0
    for symbol in range(width):
        total += abs(generators[row, symbol])
    return total


@partial(inner, fastmath={"contract"})
def _add_multiple(target: Floats, row: int, factor: float, source: Floats, other: int, width: int) -> None:
    for symbol in range(width):
        target[row, symbol] += factor * source[other, symbol]


@inner
def _clear(target: Floats, row: int, width: int) -> None:
    for symbol in range(width):
        target[row, symbol] = 0.0


@inner
def _product(
    low: float, high: float, other_low: float, other_high: float, slope: float, other_slope: float
) -> tuple[float, float]:
    """Return the range of x·y − slope·x − other_slope·y. It is extreme at the corners."""
    a, b, c, d = low - other_slope, high - other_slope, other_low - slope, other_high - slope
    least, greatest = min(min(a * c, a * d), min(b * c, b * d)), max(max(a * c, a * d), max(b * c, b * d))
    shift = slope * other_slope
    return least - shift - PAD * (abs(least) + abs(shift)), greatest - shift + PAD * (
        abs(greatest) + abs(shift)
    )


@inner
def _comparison(kind: int, low: float, high: float) -> tuple[float, float]:
    """Return the range of the truth of a relation to zero."""
    is_zero, is_not_zero = low == 0 and high == 0, high < 0 or low > 0
    if kind == LESS:
        return 1.0 * (high < 0), 1.0 * (low < 0)
    if kind == AT_MOST:
        return 1.0 * (high <= 0), 1.0 * (low <= 0)
    if kind == EQUAL:
        return 1.0 * is_zero, 1.0 - is_not_zero
    return 1.0 * is_not_zero, 1.0 - is_zero


@inner
def _relax_choice(forms: Floats, form: int, jumps: bool) -> tuple[float, float, float, float]:
    """A branch that is certainly not taken may be undefined. Unless `jumps` are allowed, so is a doubt."""
    # The range of the condition's truth, which is the share of the first branch in the result.
    surely, maybe = _comparison(UNEQUAL, forms[form + 2, LOW], forms[form + 2, HIGH])
    if math.isnan(forms[form, SLOPE]):
        forms[form, SLOPE] = (surely + maybe) / 2
    share = forms[form, SLOPE]
    below, above = 0.0, 0.0
    if not surely == maybe == share:
        low, high = forms[form + 3, LOW], forms[form + 3, HIGH]
        below, above = _product(surely - share, maybe - share, low, high, 0.0, 0.0)
        below += 0 * low
    if math.isnan(forms[form + 2, LOW]) or (surely < maybe and not jumps):
        below = np.nan
    for place in range(1, 4):
        forms[form + place, SLOPE] = 1 - share if place == 1 else 0.0
    forms[form, FLATTEST] = forms[form, STEEPEST] = maybe
    forms[form + 1, FLATTEST] = forms[form + 1, STEEPEST] = 1 - maybe
    one, other = form + (maybe == 0), form + (surely == 0)
    return below, above, min(forms[one, LOW], forms[other, LOW]), max(forms[one, HIGH], forms[other, HIGH])


@inner
def _relax(
    kind: int, parameter: float, forms: Floats, form: int, jumps: bool, may_flatten: bool
) -> tuple[float, float, float, float]:
    """Return the ranges of an atom's remainder and of its value, and fill in its forms' slopes."""
    if kind == CHOICE:
        return _relax_choice(forms, form, jumps)
    low, high, slope = forms[form, LOW], forms[form, HIGH], forms[form, SLOPE]
    if math.isnan(low) or (kind == PRODUCT and math.isnan(forms[form + 1, LOW])):
        return np.nan, np.nan, np.nan, np.nan
    if kind == LINEAR:
        slope, below, above, least, greatest, flattest, steepest = 1.0, 0.0, 0.0, low, high, 1.0, 1.0
    elif kind == PRODUCT:
        flattest, steepest = forms[form + 1, LOW], forms[form + 1, HIGH]
        if math.isnan(slope):
            slope, forms[form + 1, SLOPE] = (flattest + steepest) / 2, (low + high) / 2
        below, above = _product(low, high, flattest, steepest, slope, forms[form + 1, SLOPE])
        least, greatest = _product(low, high, flattest, steepest, 0.0, 0.0)
        forms[form + 1, FLATTEST], forms[form + 1, STEEPEST] = low, high
    elif kind >= 0:
        slope, below, above, least, greatest, flattest, steepest = relaxed(kind, parameter, low, high, slope)
        if may_flatten and greatest - least <= above - below < np.inf:
            slope, below, above = 0.0, least, greatest
    else:
        least, greatest = _comparison(kind, low, high)
        below = least if jumps or least == greatest else np.nan
        slope, above, flattest, steepest = 0.0, greatest, 0.0, 0.0
    forms[form, SLOPE], forms[form, FLATTEST], forms[form, STEEPEST] = slope, flattest, steepest
    return below, above, least, greatest


@inner
def _bound_form(
    code: Instructions, rows: Floats, forms: Floats, form: int, radius: float, recording: bool
) -> None:
    """Record a form's range, from the intervals of its rows and from the `radius` of its generators."""
    offset = code.offsets[form]
    center, error, slack = offset, 0.0, code.offset_slacks[form]
    low, high = offset - slack, offset + slack
    for term in range(code.first_terms[form], code.first_terms[form + 1]):
        row, weight, doubt = code.sources[term], code.weights[term], code.slacks[term]
        lower, upper = rows[row, LOWER], rows[row, UPPER]
        center += weight * rows[row, CENTER]
        error += abs(weight) * rows[row, ERROR]
        slack += doubt * rows[row, SIZE]
        # Rounding is relative to the end that counts, so that zero stays zero.
        low += min(weight * lower - doubt * abs(lower), weight * upper - doubt * abs(upper))
        high += max(weight * lower + doubt * abs(lower), weight * upper + doubt * abs(upper))
    slack = slack * UPWARD + TINY
    error = error * UPWARD + slack
    reach = (radius + error + 2 * EPSILON * abs(center)) * UPWARD
    low, high = max(low, center - reach), min(high, center + reach)
    if recording:
        known_low, known_high = offset + forms[form, LOW] - slack, offset + forms[form, HIGH] + slack
        if known_low <= high and low <= known_high:
            low, high = max(low, known_low), min(high, known_high)
    else:
        forms[form, SLOPE] = np.nan
    if not abs(center) + reach < code.largest[form]:
        low = high = np.nan
    forms[form, LOW], forms[form, HIGH], forms[form, FLATTEST], forms[form, STEEPEST] = low, high, 0.0, 0.0
    forms[form, _MIDDLE], forms[form, _DOUBT], forms[form, _REACH], forms[form, _SLACK] = (
        center,
        error,
        reach,
        slack,
    )


@inner
def _bound_atom(
    code: Instructions, rows: Floats, forms: Floats, atom: int, jumps: bool, recording: bool
) -> tuple[float, float, float, float, float]:
    """Record an atom's remainder. Return its center, its error, a bound on its size, and its range."""
    kind, first, floor, ceiling = (
        code.kinds[atom],
        code.first_forms[atom],
        code.floors[atom],
        code.ceilings[atom],
    )
    miss = 0.0
    if kind == NOISE:
        below, above, least, greatest, jitter = floor, ceiling, floor, ceiling, (ceiling - floor) / 2
    else:
        below, above, least, greatest = _relax(
            kind, code.parameters[atom], forms, first, jumps, not recording
        )
        if code.inaccuracies[atom]:
            miss = code.inaccuracies[atom] * (1 + max(-forms[first, LOW], forms[first, HIGH]))
        jitter = miss
    # The affine part, and what the forms' constants and slacks add to the remainder.
    center, error, size = (below + above) / 2, (above - below) / 2 + miss, abs(below) + abs(above) + miss
    shift, slack = 0.0, miss
    for form in range(first, code.first_forms[atom + 1]):
        slope = forms[form, SLOPE]
        if slope != 0:
            center += slope * forms[form, _MIDDLE] + 0 * forms[form, LOW]
            error += abs(slope) * forms[form, _DOUBT]
            size += abs(slope) * (abs(forms[form, _MIDDLE]) + forms[form, _REACH])
            shift += slope * code.offsets[form]
            slack += abs(slope) * (forms[form, _SLACK] + PAD * abs(code.offsets[form]))
        steepest = max(-forms[form, FLATTEST], forms[form, STEEPEST])
        if steepest != 0:
            jitter += steepest * forms[form, _SLACK]
    row, slack = len(rows) - len(code.kinds) + atom, slack + PAD * size + TINY
    rows[row, BELOW], rows[row, ABOVE], rows[row, JITTER] = (
        below + shift - slack,
        above + shift + slack,
        jitter,
    )
    lower, upper = min(max(least - miss, floor), ceiling), max(min(greatest + miss, ceiling), floor)
    return center, (error + PAD * size + TINY) * UPWARD, size * UPWARD + 0 * center + 2 * TINY, lower, upper


@inner
def _store(
    rows: Floats,
    generators: Floats,
    row: int,
    center: float,
    error: float,
    lower: float,
    upper: float,
    size: float,
) -> None:
    """A row that may be undefined, or overflow, is NaN. Its generators are cleared, to spoil no others."""
    if not (size < LARGEST and lower <= upper):
        center = error = lower = upper = size = np.nan
        _clear(generators, row, generators.shape[1])
    rows[row, CENTER], rows[row, ERROR], rows[row, SIZE] = center, error, size
    rows[row, LOWER], rows[row, UPPER] = lower, upper


# A width that began as the literal 0 would have each function that takes it compiled twice.
@cached_njit(error_model="numpy", locals={"width": int64})
def sweep(
    code: Instructions,
    symbols: Ints,
    layers: Any,
    outputs: Ints,
    jumps: bool,
    recording: bool,
    given: Any,
    found: Any,
    all_rows: Floats,
    all_forms: Floats,
    generators: Floats,
    scratch: Floats,
    widths: Ints,
) -> None:
    """Carry each of the zonotopes `given` through a program, and write its `outputs` into `found`.

    Args:
        symbols: For each atom, the number of its new symbol. With -1, its remainder is an error instead.
        layers: None, or at the first atom of each dense layer the number of its units.
        recording: Whether the records of rows and forms are kept for each set. A form's record then comes in
            with a known range of its terms' sum, and with its slope, or NaN if that is to be chosen.
        generators, scratch, widths: Zeros to work in: each row's generators, those of one atom's forms, and
            how many symbols each row depends on.
    """
    n_inputs, n_symbols = given.generators.shape[1:]
    for box in range(len(given.center)):
        rows, forms = all_rows[box * recording], all_forms[box * recording]
        for row in range(n_inputs):
            for symbol in range(n_symbols):
                generators[row, symbol] = given.generators[box, row, symbol]
            center, error = given.center[box, row], given.error[box, row]
            size = (abs(center) + _radius(generators, row, n_symbols) + error) * UPWARD
            widths[row] = n_symbols
            _store(rows, generators, row, center, error, given.lower[box, row], given.upper[box, row], size)

        layer_end = 0
        for atom in range(len(code.kinds)):
            row, first, end = n_inputs + atom, code.first_forms[atom], code.first_forms[atom + 1]
            if layers is not None and layers[atom]:
                # The sums of a whole layer are one product of matrices, which is left in the units' rows.
                start, stop = code.first_terms[first], code.first_terms[first + layers[atom]]
                matrix = code.weights[start:stop].reshape(layers[atom], -1)
                read = generators[code.sources[start] : code.sources[stop - 1] + 1]
                layer_end = row + layers[atom]
                np.dot(matrix, read, generators[row:layer_end])

            width = 0
            for term in range(code.first_terms[first], code.first_terms[end]):
                width = max(width, widths[code.sources[term]])
            for form in range(first, end):
                _clear(scratch, form - first, width)
                if row < layer_end:
                    _add_multiple(scratch, 0, 1.0, generators, row, width)
                else:
                    for term in range(code.first_terms[form], code.first_terms[form + 1]):
                        source = code.sources[term]
                        _add_multiple(
                            scratch, form - first, code.weights[term], generators, source, widths[source]
                        )
                _bound_form(code, rows, forms, form, _radius(scratch, form - first, width), recording)

            center, error, size, lower, upper = _bound_atom(code, rows, forms, atom, jumps, recording)
            _clear(generators, row, width)
            for form in range(first, end):
                if forms[form, SLOPE] != 0:
                    _add_multiple(generators, row, forms[form, SLOPE], scratch, form - first, width)
            if symbols[atom] >= 0:
                width = n_symbols + symbols[atom] + 1
                generators[row, width - 1], error = error, 0.0
            widths[row] = width
            _store(rows, generators, row, center, error, lower, upper, size)

        for place in range(len(outputs)):
            row = outputs[place]
            found.center[box, place], found.error[box, place] = rows[row, CENTER], rows[row, ERROR]
            found.lower[box, place], found.upper[box, place] = rows[row, LOWER], rows[row, UPPER]
            for symbol in range(generators.shape[1]):
                found.generators[box, place, symbol] = generators[row, symbol]


@cached_njit(_nrt=False)
def differentiate(code: Instructions, all_forms: Floats, all_lower: Floats, all_upper: Floats) -> None:
    """Bound each atom's derivatives by the chain rule, from the records of the forms.

    `all_lower` and `all_upper` are (sets, rows, directions). They come with the inputs' rows, and zeros.
    """
    for box in range(len(all_forms)):
        forms, lower, upper = all_forms[box], all_lower[box], all_upper[box]
        for atom in range(len(code.kinds)):
            row = len(lower) - len(code.kinds) + atom
            for form in range(code.first_forms[atom], code.first_forms[atom + 1]):
                flattest, steepest = forms[form, FLATTEST], forms[form, STEEPEST]
                for direction in range(lower.shape[1] * (flattest != 0 or steepest != 0)):
                    # `undefined` stays zero unless a number is not finite, which `min` and `max` could hide.
                    low, high, undefined = 0.0, 0.0, 0 * flattest + 0 * steepest
                    for term in range(code.first_terms[form], code.first_terms[form + 1]):
                        source, weight, doubt = code.sources[term], code.weights[term], code.slacks[term]
                        a, b = lower[source, direction], upper[source, direction]
                        low += min(weight * a - doubt * abs(a), weight * b - doubt * abs(b))
                        high += max(weight * a + doubt * abs(a), weight * b + doubt * abs(b))
                        undefined += 0 * a + 0 * b
                    low, high = _product(low, high, flattest, steepest, 0.0, 0.0)
                    a, b = lower[row, direction] + low, upper[row, direction] + high
                    lower[row, direction] = a - EPSILON * abs(a) + undefined
                    upper[row, direction] = b + EPSILON * abs(b) + undefined
