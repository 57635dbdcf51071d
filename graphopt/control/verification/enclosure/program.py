"""Atoms packed for the kernel."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ....solvers.arrays import Floats, Ints
from . import kernel
from .forms import Atom, Form, Terms, needed_rows
from .rounding import EPSILON, UPWARD
from .zonotopes import Zonotopes

# A layer with at least so many weights is enclosed as a product of matrices.
_DENSE_WEIGHTS = 512
# The work of a sweep, in the units of `Budget`.
_WORK_PER_PRODUCT = 1.5e-10  # of a weight and a generator
_DENSE_DISCOUNT = 0.4  # on such products within a product of matrices
_WORK_PER_TERM = 4e-9  # for its interval, whatever the number of symbols
_WORK_PER_ATOM = 1e-7  # for the bounds on its remainder
# A sweep with more generators than this no longer fits a core's cache, and its products take longer.
_CACHED_NUMBERS = 5e5
_UNCACHED_FACTOR = 2.0  # as on a rod of 100 states
_PASSES_PER_FORM = 4  # over its generators, besides those for its terms


class Record(NamedTuple):
    """What a sweep has found of each row and each form, for each set. The kernel names the columns."""

    rows: Floats
    forms: Floats
    outputs: Zonotopes


class Program:
    """Computes some rows of a builder from others. Its own rows are numbered from its first input."""

    def __init__(
        self, atoms: list[Atom], inputs: Sequence[int], outputs: Sequence[int], jumps: bool = True
    ) -> None:
        """Without `jumps`, the result is defined only on sets where it is continuous."""
        given = set(inputs)
        computed = [row for row in needed_rows(atoms, outputs, given) if row not in given]
        self.n_inputs, self.n_rows, self._jumps = len(inputs), len(inputs) + len(computed), jumps
        #: For each of the builder's rows, the program's, or -1.
        self.row_of = np.full(len(atoms), -1)
        self.row_of[[*inputs, *computed]] = range(self.n_rows)
        self.outputs: Ints = self.row_of[list(outputs)]
        self.code = _instructions([atoms[row] for row in computed], self.row_of)
        #: Which atoms have a remainder that is more than rounding.
        self.is_curved = self.code.kinds != kernel.LINEAR
        self._layout = kernel.Layout(self._lines(), self._symbols())
        self.n_symbols, self.n_forms = int((self._layout.symbols >= 0).sum()), len(self.code.offsets)
        self._n_lines = int(self._layout.lines.max(initial=0)) + 1
        self._layers = self._dense_layers()

    def __call__(self, sets: Zonotopes) -> Zonotopes:
        """Enclose the outputs. They have the symbols of the inputs, and then new ones for the remainders."""
        return self._sweep(
            sets, np.empty((1, self.n_forms, len(kernel.FORM_FIELDS))), recording=False
        ).outputs

    def record(
        self,
        lower: Floats,
        upper: Floats,
        known: tuple[Floats, Floats] | None = None,
        slopes: Floats | None = None,
    ) -> Record:
        """Sweep boxes of inputs with intervals alone, and keep all that is found.

        Args:
            known: A range for each form's terms, without its constant.
            slopes: For each form. By default, those of the chords.
        """
        forms = np.empty((len(lower), self.n_forms, len(kernel.FORM_FIELDS)))
        forms[:, :, kernel.LOW], forms[:, :, kernel.HIGH] = known or (-np.inf, np.inf)
        forms[:, :, kernel.SLOPE] = np.nan if slopes is None else slopes
        return self._sweep(Zonotopes.box(lower, upper), forms, recording=True)

    def jacobians(self, lower: Floats, upper: Floats, count: int) -> tuple[Floats, Floats]:
        """Bound the derivatives by the first inputs over some boxes, as (boxes, outputs, inputs).

        They are NaN where an output may be undefined, or may jump in a program without `jumps`.
        """
        record = self.record(lower, upper)
        low, high = np.zeros((2, len(lower), self.n_rows, count))
        low[:, :count] = high[:, :count] = np.eye(count)
        kernel.differentiate(self.code, record.forms, low, high)
        undefined = 0 * record.outputs.upper[:, :, None]
        return low[:, self.outputs] + undefined, high[:, self.outputs] + undefined

    def dense_work(self, n: int, n_symbols: int) -> float:
        """Estimate the work of multiplying the generators of so many entries by a square matrix."""
        return (
            _WORK_PER_PRODUCT * n * (_DENSE_DISCOUNT * n + _PASSES_PER_FORM**2) * (n_symbols + self.n_symbols)
        )

    def work(self, n_symbols: int) -> float:
        """Estimate the work for one set that comes with so many symbols."""
        per_symbol = self._n_products + _PASSES_PER_FORM * self.n_forms
        fixed = _WORK_PER_TERM * len(self.code.sources) + _WORK_PER_ATOM * len(self.code.kinds)
        if self._n_lines * (n_symbols + self.n_symbols) > _CACHED_NUMBERS:
            per_symbol *= _UNCACHED_FACTOR
        return fixed + _WORK_PER_PRODUCT * per_symbol * (n_symbols + self.n_symbols / 2)

    @cached_property
    def weights(self) -> csr_array:
        """The forms' terms as a matrix, with a column for each row."""
        return csr_array(
            (self.code.weights, self.code.sources, self.code.first_terms), (self.n_forms, self.n_rows)
        )

    @cached_property
    def owners(self) -> csr_array:
        """The matrix that adds up a number for each form into one for each row."""
        ends = np.append(np.zeros(self.n_inputs, int), self.code.first_forms)
        return csr_array((np.ones(self.n_forms), np.arange(self.n_forms), ends), (self.n_rows, self.n_forms))

    @cached_property
    def _n_products(self) -> float:
        code, count = self.code, float(len(self.code.sources))
        layers = np.empty(0, int) if self._layers is None else self._layers
        for atom in np.flatnonzero(layers):
            start, stop = code.first_terms[code.first_forms[[atom, atom + layers[atom]]]]
            count -= (1 - _DENSE_DISCOUNT) * (stop - start)
        return count

    def _sweep(self, sets: Zonotopes, forms: Floats, recording: bool) -> Record:
        shape = len(sets.center), len(self.outputs)
        width, layout = sets.n_symbols + self.n_symbols, self._layout
        if recording:
            width, layout = 0, layout._replace(symbols=np.full_like(layout.symbols, -1))
        center, error, lower, upper = np.empty((4, *shape))
        found = Zonotopes(center, np.empty((*shape, width)), error, lower, upper)
        rows = np.zeros((len(forms), self.n_rows, len(kernel.ROW_FIELDS)))
        generators = np.empty((self._n_lines, width))
        work = (
            generators,
            np.empty((kernel.MOST_FORMS, width)),
            np.empty(self.n_rows + kernel.MOST_FORMS, int),
        )
        layers = self._layers if width else None
        kernel.sweep(
            self.code,
            layout,
            layers,
            self.outputs,
            self._jumps,
            recording,
            sets.contiguous(),
            found,
            rows,
            forms,
            *work,
        )
        return Record(rows, forms, found)

    @cached_property
    def _readers(self) -> Ints:
        """For each term, the row whose atom reads it."""
        code = self.code
        return np.repeat(np.arange(self.n_inputs, self.n_rows), np.diff(code.first_terms[code.first_forms]))

    def _symbols(self) -> Ints:
        """A symbol keeps how the uses of an error go together, so an error that is used once needs none.

        It rides on as a plain error, up to the first row that is an output or is read twice.
        """
        uses = np.bincount(self.code.sources, minlength=self.n_rows)
        uses[self.outputs] += 2
        reader = np.zeros(self.n_rows, int)
        reader[self.code.sources] = self._readers
        has_error = np.append(np.zeros(self.n_inputs, bool), self.is_curved)
        for row in np.flatnonzero(uses == 1).tolist():
            has_error[reader[row]] |= has_error[row]
        has_symbol = (has_error & (uses > 1))[self.n_inputs :]
        return np.where(has_symbol, np.cumsum(has_symbol) - 1, -1)

    def _lines(self) -> Ints:
        """Give each row a line of generators, and use as few as can be, so that they stay in the cache."""
        last_use = np.zeros(self.n_rows, int)
        np.maximum.at(last_use, self.code.sources, self._readers)
        last_use[self.outputs] = self.n_rows
        freed: list[list[int]] = [[] for _ in range(self.n_rows + 1)]
        lines, free = [], list(reversed(range(self.n_rows)))
        for row, last in enumerate(last_use.tolist()):
            lines.append(free.pop())
            freed[max(row, last)].append(lines[-1])
            free += freed[row]
        return np.array(lines, int)

    def _dense_layers(self) -> Ints | None:
        """Find the runs of atoms whose one form reads the same rows."""
        code = self.code
        layers, first, read = np.zeros(len(code.kinds), np.int64), 0, list[int]()
        forms, terms, sources = code.first_forms.tolist(), code.first_terms.tolist(), code.sources.tolist()
        for atom, (form, end) in enumerate(pairwise(forms)):
            own = sources[terms[form] : terms[end]] if end == form + 1 else []
            if own != read:
                first, read = atom, own
            if (atom + 1 - first) * len(read) >= _DENSE_WEIGHTS:
                layers[first] = atom + 1 - first
        return layers if layers.any() else None


def _instructions(atoms: list[Atom], row_of: Ints) -> kernel.Instructions:
    forms: list[Terms] = [
        operand.terms if isinstance(operand, Form) else operand for atom in atoms for operand in atom.operands
    ]
    # Besides the roundings as written, the kernel's own sum rounds once for each term.
    precisions = [atom.precision for atom in atoms for _ in atom.operands]
    shares = [
        terms.operations and (terms.operations * precision.roundoff + (len(terms.rows) + 8) * EPSILON)
        for terms, precision in zip(forms, precisions, strict=True)
    ]
    counts = [len(terms.rows) for terms in forms]
    rows, weights, sizes = (np.concatenate([[], *(terms[field] for terms in forms)]) for field in range(3))
    # Roundings compound: (1 + u)ⁿ − 1 is at most exp(n·u) − 1.
    slacks = np.repeat(np.expm1(np.array(shares, float)), counts) * sizes * UPWARD
    owners, is_term = np.repeat(np.arange(len(forms)), counts), rows != 0
    offsets, offset_slacks = np.zeros((2, len(forms)))
    offsets[owners[~is_term]], offset_slacks[owners[~is_term]] = weights[~is_term], slacks[~is_term]
    return kernel.Instructions(
        np.array([atom.kind for atom in atoms], np.int64),
        parameters=np.array([atom.parameter for atom in atoms], float),
        floors=np.array([atom.floor for atom in atoms], float),
        ceilings=np.array([atom.ceiling for atom in atoms], float),
        inaccuracies=np.array([atom.precision.inaccuracy * (atom.kind >= 0) for atom in atoms], float),
        largest=np.array([precision.largest for precision in precisions], float),
        first_forms=np.cumsum([0, *(len(atom.operands) for atom in atoms)]),
        first_terms=np.searchsorted(owners[is_term], np.arange(len(forms) + 1)),
        offsets=offsets,
        offset_slacks=offset_slacks + [precision.underflow for precision in precisions],
        sources=row_of[rows[is_term].astype(int)],
        weights=weights[is_term],
        slacks=slacks[is_term],
    )
