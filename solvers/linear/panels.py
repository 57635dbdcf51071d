"""The Schur term −Bᵀ K⁻¹ B of many blocks, from their fixed-pivot factors and a sparse B.

It is Wᵀ (−D⁻¹) W with W = L⁻¹ B. A pivot's rows of W hold the columns of B that enter below it in the
elimination tree. Pivots with nearly the same columns form a dense *panel*, whose product is one BLAS call.
"""

from collections import defaultdict
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..jit.kernels import kernel
from .lanes import add_product
from .ldl import EliminationPlan, Indices

# Wider panels make fewer BLAS calls. So one may have this many times the columns that a pivot needs,
_PADDING = 1.25
# and this many more.
_FREE_COLUMNS = 16


class _Layout(NamedTuple):
    """Where the pivots' products go in the panels."""

    #: How many products each pivot has room for.
    terms: Indices
    #: The numbers in each panel.
    sizes: Ints
    schedule: tuple[Indices, Indices, Indices]
    #: Idle ones, by the number of lanes. They are kept between calls, since their padding stays zero.
    buffers: defaultdict[int, SimpleQueue[Floats]]


class Panels:
    """Batches share it, also from several threads."""

    def __init__(self, plan: EliminationPlan, rows: Ints, columns: Ints, n_columns: int) -> None:
        """`rows` and `columns` are the pattern of B."""
        self._plan, self._n_columns = plan, n_columns
        self._rows, self._columns = plan.places[rows], columns
        # Sets of columns are the bits of integers.
        self._reached = reached = [0] * (len(plan.parents) + 1)
        for pivot, column in zip(plan.pivot_of[self._rows].tolist(), columns.tolist(), strict=True):
            reached[pivot] |= 1 << column
        for pivot, parent in enumerate(plan.parents.tolist()):
            reached[parent] |= reached[pivot]
        sets, self._panel_of = _collect(reached[:-1], plan.parents.tolist())
        #: The columns of each panel.
        self.cliques = [self._members(bits) for bits in sets]
        self._widths = np.array([len(clique) for clique in self.cliques])
        self._terms = (self._panel_of >= 0).astype(np.uint32)
        width, start, stop = plan.pivots[:, 1:4].T.astype(int)
        counts = np.fromiter(map(int.bit_count, reached[:-1]), int, len(width))
        #: The multiplications for one lane: in sweeps, and in BLAS.
        self.products = (
            int(counts @ (width * (stop - start) + 4)),
            int((self._widths**2 * self._depths(self._terms)).sum()),
        )
        self._layouts: dict[bytes, _Layout] = {}

    def settle(self) -> None:
        """Give all batches the room that any has needed.

        The room decides how sums round. So it grows only here, while no thread is at work.
        """
        self._terms = np.maximum.reduce([self._terms, *(layout.terms for layout in self._layouts.values())])
        self._layouts = {key: kept for key, kept in self._layouts.items() if key == self._terms.tobytes()}

    def _depths(self, terms: Indices) -> Ints:
        return np.bincount(self._panel_of + 1, terms, len(self.cliques) + 1)[1:].astype(int)

    def _layout(self, terms: Indices) -> _Layout:
        if (key := terms.tobytes()) not in self._layouts:
            sizes = self._widths * self._depths(terms)
            self._layouts[key] = _Layout(
                terms.copy(), sizes, self._scheduled(terms), defaultdict(SimpleQueue)
            )
        return self._layouts[key]

    def _members(self, bits: int) -> Ints:
        packed = np.frombuffer(bits.to_bytes(self._n_columns // 8 + 1, "little"), np.uint8)
        return np.flatnonzero(np.unpackbits(packed, bitorder="little"))

    def _scheduled(self, room: Indices) -> tuple[Indices, Indices, Indices]:
        """Column by column: where its lists start, B's entries, and the pivots reached with their slots."""
        depths, terms = self._depths(room), room.tolist()
        starts = np.cumsum(self._widths * depths) - self._widths * depths
        filled = [0] * len(starts)
        known: dict[tuple[int, int], tuple[Ints, Ints]] = {}
        pivots = np.flatnonzero(self._panel_of >= 0)
        reach, slots = [], []
        for pivot, panel in zip(pivots.tolist(), self._panel_of[pivots].tolist(), strict=True):
            if (key := (self._reached[pivot], panel)) not in known:
                columns = self._members(key[0])
                known[key] = (
                    columns,
                    starts[panel] + self.cliques[panel].searchsorted(columns) * depths[panel],
                )
            reach.append(known[key][0])
            slots.append(known[key][1] + filled[panel])
            filled[panel] += terms[pivot]
        columns = np.concatenate(reach)
        visits = np.column_stack([np.repeat(pivots, list(map(len, reach))), np.concatenate(slots)])
        entries = np.column_stack([self._rows, np.arange(len(self._rows))])
        counts = [np.bincount(of + 1, minlength=self._n_columns + 1) for of in (self._columns, columns)]
        return (
            np.column_stack(counts).cumsum(axis=0).astype(np.uint32),
            entries[np.argsort(self._columns, kind="stable")].astype(np.uint32),
            visits[np.argsort(columns, kind="stable")].astype(np.uint32),
        )

    def term(self, factors: Floats, nonzero: Bools, coupling: Floats, summed: bool) -> Floats:
        """A flattened square for each clique, in each lane or summed. Their symmetric parts add up to it."""
        plan, lanes = self._plan, factors.shape[1]
        work, forms = np.zeros((len(plan.places), lanes)), np.empty((len(plan.pivots), 8, lanes))
        terms = self._terms.copy()
        while True:
            _, sizes, schedule, buffers = self._layout(terms)
            try:
                halves = buffers[lanes].get_nowait()
            except Empty:
                halves = np.zeros((2, sizes.sum(), lanes))
            if _halves(
                plan.pivots, plan.below, *schedule, terms, nonzero, factors, coupling, work, forms, halves
            ):
                break
        squares = np.empty(((self._widths**2).sum(), 1 if summed else lanes))
        start = end = 0
        for width, size in zip(self._widths.tolist(), sizes.tolist(), strict=True):
            left, right = halves[:, start : start + size].reshape(2, width, -1, lanes)
            square = squares[end : end + width**2].reshape(width, width, -1)
            start, end = start + size, end + width**2
            if summed:
                np.matmul(left.reshape(width, -1), right.reshape(width, -1).T, out=square[:, :, 0])
            else:
                np.einsum("ikl,jkl->ijl", left, right, out=square)
        buffers[lanes].put(halves)
        return squares


def _collect(reached: list[int], parents: list[int]) -> tuple[list[int], Ints]:
    """Each panel's columns, and each pivot's panel or -1."""
    sets: list[int] = []
    panel_of = [-1] * (len(reached) + 1)
    exact: dict[int, int] = {}
    bundle = -1
    for pivot in reversed(range(len(reached))):
        if not (bits := reached[pivot]):
            continue
        panel, count = panel_of[parents[pivot]], bits.bit_count()
        if panel >= 0 and sets[panel].bit_count() <= _PADDING * count + _FREE_COLUMNS:
            pass
        elif bits in exact:
            panel = exact[bits]
        elif bundle >= 0 and (sets[bundle] | bits).bit_count() <= _FREE_COLUMNS:
            panel = bundle
            sets[bundle] |= bits
        else:
            panel = len(sets)
            sets.append(bits)
            bundle = panel if count < _FREE_COLUMNS else bundle
        panel_of[pivot] = panel
        exact.setdefault(bits, panel)
    return sets, np.array(panel_of[:-1])


@kernel(
    "b1(u4[:, ::1], u4[::1], u4[:, ::1], u4[:, ::1], u4[:, ::1], u4[::1], b1[::1],"
    " f8[:, ::1], f8[:, ::1], f8[:, ::1], f8[:, :, ::1], f8[:, :, ::1])",
    error_model="numpy",
    fastmath={"contract"},
    nogil=True,
)
def _halves(
    pivots: Indices,
    below: Indices,
    starts: Indices,
    entries: Indices,
    visits: Indices,
    terms: Indices,
    nonzero: Bools,
    factors: Floats,
    coupling: Floats,
    work: Floats,
    forms: Floats,
    halves: Floats,
) -> bool:
    """Compute W, and store two linear forms in each pivot's rows whose product is its quadratic form.

    A definite 2×2 pivot takes two such products. If one has no room for them, this asks for it in `terms`,
    and returns False.
    """
    u = np.uint64
    lanes, fits = factors.shape[1], True
    for pivot in range(pivots.shape[0]):
        own, wide, definite = pivots[pivot, 5], pivots[pivot, 1] == 2, 0
        between, last = u(own + wide), u(own + 2 * wide)
        for i in range(lanes if terms[pivot] else 0):
            p, q, r = factors[own, i], wide * factors[between, i], wide * factors[last, i]
            splits = q * q > p * r
            root = q + np.copysign(np.sqrt(abs(q * q - p * r)), q)
            definite += wide and not splits
            a, b, c, d = (p / root, 1.0, root, r) if splits else (1.0, 0.0, p, q)
            forms[pivot, 0, i], forms[pivot, 1, i], forms[pivot, 2, i], forms[pivot, 3, i] = a, b, c, d
        if definite and terms[pivot] == 1:
            terms[pivot], fits = 2, False
        for i in range(lanes if terms[pivot] == 2 else 0):
            forms[pivot, 4, i], forms[pivot, 5, i] = 0.0, 1.0 - forms[pivot, 1, i]
            forms[pivot, 6, i], forms[pivot, 7, i] = factors[between, i], factors[last, i]
    if not fits:
        return False

    for column in range(starts.shape[0] - 1):
        for entry in range(starts[column, 0], starts[column + 1, 0]):
            row, source = entries[entry, 0], entries[entry, 1]
            for i in range(lanes):
                work[row, i] = coupling[source, i]
        for visit in range(starts[column, 1], starts[column + 1, 1]):
            at, slot = visits[visit, 0], visits[visit, 1]
            first, width, e = pivots[at, 0], pivots[at, 1], u(pivots[at, 4])
            for item in range(pivots[at, 2], pivots[at, 3]):
                row = below[item]
                for source in range(first, first + width):
                    if nonzero[e]:
                        add_product(work, row, factors, e, work, source, lanes)
                    e += u(1)
            last = u(first + width - 1)
            for form in range(2 * terms[at]):
                half, place, on_first, on_last = (
                    u(form % 2),
                    u(slot + form // 2),
                    u(2 * form),
                    u(2 * form + 1),
                )
                for i in range(lanes):
                    halves[half, place, i] = (
                        forms[at, on_first, i] * work[first, i] + forms[at, on_last, i] * work[last, i]
                    )
            for source in range(first, first + width):
                for i in range(lanes):
                    work[source, i] = 0.0
    return True
