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
MOST_FORMS = 4  # those of a choice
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


class Layout(NamedTuple):
    """Where a sweep keeps the generators."""

    #: For each row, its line in the array of generators. A line is used again once nothing reads its row.
    lines: Ints
    #: For each atom, the number of its new symbol. With -1, its remainder is an error instead.
    symbols: Ints


@partial(inner, fastmath={"reassoc"})
def _radius(generators: Floats, line: int, width: int) -> float:
    total = 0.0
    for symbol in range(width):
        total += abs(generators[line, symbol])
    return total


@partial(inner, fastmath={"contract"})
def _add_multiple(target: Floats, line: int, factor: float, source: Floats, other: int, width: int) -> None:
    for symbol in range(width):
        target[line, symbol] += factor * source[other, symbol]


@inner
def _set_multiple(target: Floats, line: int, factor: float, source: Floats, other: int, width: int) -> None:
    for symbol in range(width):
        target[line, symbol] = factor * source[other, symbol]


@inner
def _clear(target: Floats, line: int, start: int, stop: int) -> None:
    rest = target[line, start:stop]
    for symbol in range(len(rest)):
        rest[symbol] = 0.0


@inner
def _accumulate(
    target: Floats, line: int, filled: int, factor: float, source: Floats, other: int, width: int
) -> int:
    """Add to a line of which only so many entries are `filled` yet. Return how many are afterwards."""
    if filled == 0:
        _set_multiple(target, line, factor, source, other, width)
    else:
        _clear(target, line, filled, width)
        _add_multiple(target, line, factor, source, other, width)
    return max(filled, width)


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
def _store(rows: Floats, row: int, center: float, error: float, size: float, low: float, high: float) -> bool:
    """Return whether the row is defined. One that may not be, or may overflow, is NaN."""
    is_defined = size < LARGEST and low <= high
    if not is_defined:
        center = error = low = high = size = np.nan
    rows[row, CENTER], rows[row, ERROR], rows[row, SIZE] = center, error, size
    rows[row, LOWER], rows[row, UPPER] = low, high
    return is_defined


@partial(inner, _nrt=True, forceinline=False)
def _layer_sums(
    code: Instructions, form: int, count: int, lines: Ints, generators: Floats, widths: Ints
) -> Floats:
    """Return the generators of so many forms that read the same rows, as one product of matrices."""
    sources = code.sources[code.first_terms[form] : code.first_terms[form + 1]]
    width = 0
    for source in sources:
        width = max(width, widths[source])
    read = np.zeros((len(sources), width))
    for place, source in enumerate(sources):
        _set_multiple(read, place, 1.0, generators, lines[source], widths[source])
    weights = code.weights[code.first_terms[form] : code.first_terms[form + count]]
    return np.dot(weights.reshape(count, len(sources)), read)


# A width that began as the literal 0 would have each function that takes it compiled twice.
@cached_njit(error_model="numpy", nogil=True, locals={"width": int64})
def sweep(
    code: Instructions,
    layout: Layout,
    layers: Any,
    outputs: Ints,
    jumps: bool,
    recording: bool,
    given: Any,
    found: Any,
    all_rows: Floats,
    all_forms: Floats,
    generators: Floats,
    sums: Floats,
    widths: Ints,
) -> None:
    """Carry each of the zonotopes `given` through a program, and write its `outputs` into `found`.

    Args:
        layers: None, or at the first atom of each dense layer the number of its units.
        recording: Whether the records of rows and forms are kept for each set. A form's record then comes in
            with a known range of its terms' sum, and with its slope, or NaN if that is to be chosen.
        generators, sums, widths: Room to work in: the rows' generators, those of one atom's forms, and how
            many symbols each row and then each of those forms has. An undefined row has none.
    """
    n_inputs, n_symbols = given.generators.shape[1:]
    lines, n_rows = layout.lines, len(layout.lines)
    for box in range(len(given.center)):
        rows, forms = all_rows[box * recording], all_forms[box * recording]
        for row in range(n_inputs):
            _set_multiple(generators, lines[row], 1.0, given.generators[box], row, n_symbols)
            center, error = given.center[box, row], given.error[box, row]
            size = (abs(center) + _radius(generators, lines[row], n_symbols) + error) * UPWARD
            is_defined = _store(rows, row, center, error, size, given.lower[box, row], given.upper[box, row])
            widths[row] = n_symbols * is_defined

        layer, layer_start, layer_end = sums, 0, 0
        for atom in range(len(code.kinds)):
            row, first, end = n_inputs + atom, code.first_forms[atom], code.first_forms[atom + 1]
            if layers is not None and layers[atom]:
                layer = _layer_sums(code, first, layers[atom], lines, generators, widths)
                layer_start, layer_end = atom, atom + layers[atom]
            for form in range(first, end):
                place, width = form - first, 0
                if atom < layer_end:
                    width = _accumulate(sums, place, width, 1.0, layer, atom - layer_start, layer.shape[1])
                else:
                    for term in range(code.first_terms[form], code.first_terms[form + 1]):
                        source, weight = code.sources[term], code.weights[term]
                        width = _accumulate(
                            sums, place, width, weight, generators, lines[source], widths[source]
                        )
                widths[n_rows + place] = width
                _bound_form(code, rows, forms, form, _radius(sums, place, width), recording)

            center, error, size, lower, upper = _bound_atom(code, rows, forms, atom, jumps, recording)
            line, width = lines[row], 0
            for place in range(end - first):
                slope = forms[first + place, SLOPE]
                if slope != 0:
                    width = _accumulate(generators, line, width, slope, sums, place, widths[n_rows + place])
            if layout.symbols[atom] >= 0:
                symbol = n_symbols + layout.symbols[atom]
                _clear(generators, line, width, symbol)
                generators[line, symbol], error, width = error, 0.0, symbol + 1
            widths[row] = width * _store(rows, row, center, error, size, lower, upper)

        for place in range(len(outputs)):
            row = outputs[place]
            found.center[box, place], found.error[box, place] = rows[row, CENTER], rows[row, ERROR]
            found.lower[box, place], found.upper[box, place] = rows[row, LOWER], rows[row, UPPER]
            _set_multiple(found.generators[box], place, 1.0, generators, lines[row], widths[row])
            _clear(found.generators[box], place, widths[row], generators.shape[1])


@cached_njit(nogil=True, _nrt=False)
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
