"""Terms as the solvers' `BlockModel`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ...solvers.arrays import Bools, Floats, Ints, distinct, groups
from ...solvers.blocks import BlockModel, Function, SimulationStage, Sparsity
from ...solvers.jit.kernels import kernel as numba_kernel
from ...solvers.tapes import FoldedProgram, TapeCall, Tapes
from .folding import folded
from .interpreter import Job, TapeProgram, interpret
from .shapes import OBJECTIVE, Shape, Terms
from .tape import Kernel, kernel_for

#: (target − row) / pivot
_CORRECTION = Shape((("neg", ~1), ("+", ~0, 0), ("/", 1, ~2)), (2,), 3)


class _Instances(NamedTuple):
    """These terms share one kernel, and differ in the inputs that they read and the rows that they add to."""

    kernel: Kernel
    inputs: Ints
    rows: Ints


class _DerivativeMatrix(NamedTuple):
    """A Jacobian or Hessian has a sparsity pattern, and a program that computes its entries."""

    sparsity: Sparsity
    jobs: list[Job]
    program: TapeProgram


class CompiledBlock(BlockModel):
    """The terms' leaves are the columns, then `n_data` rows of data, then the `shared` numbers."""

    is_thread_safe = True

    def __init__(
        self,
        terms: list[Terms],
        shared: Floats,
        n_data: int,
        n_columns: int,
        n_rows: int,
        n_variables: int,
        n_constraints: int,
    ) -> None:
        self.n_variables, self.n_constraints = n_variables, n_constraints
        self.n_columns, self.n_rows = n_columns, n_rows
        self.terms, self.shared, self.n_data = terms, shared, n_data
        self._n_inputs = n_columns + n_data
        self._hessians: dict[bool, _DerivativeMatrix] = {}
        self._folded_programs: dict[TapeProgram, FoldedProgram] = {}

    @cached_property
    def _instances(self) -> list[_Instances]:
        return [instances for item in self.terms for instances in self._by_roles(item)]

    def _by_roles(self, terms: Terms) -> Iterator[_Instances]:
        roles, inputs = _roles(np.ascontiguousarray(terms.leaves, np.int64), self.n_columns, self._n_inputs)
        for members in _equal_columns(roles):
            kernel = kernel_for(terms.shape, tuple(roles[:, members][:, 0].tolist()))
            yield _Instances(kernel, inputs[:, members], terms.rows[:, members])

    def _program(self, jobs: list[Job]) -> TapeProgram:
        return TapeProgram(map(_without_idle_instances, jobs), self.shared)

    def _matrix(self, entries: list[tuple[Job, Ints]]) -> _DerivativeMatrix:
        """Number the entries whose rows are the jobs' outputs, and whose columns are given beside them."""
        keys = [
            np.where(job.outputs < 0, -1, job.outputs * self.n_columns + columns) for job, columns in entries
        ]
        used = distinct([-1], *keys)
        jobs = [
            job._replace(outputs=np.searchsorted(used, key) - 1)
            for (job, _), key in zip(entries, keys, strict=True)
        ]
        return _DerivativeMatrix(
            Sparsity(*np.divmod(used[1:], max(1, self.n_columns))), jobs, self._program(jobs)
        )

    @cached_property
    def _value_jobs(self) -> list[Job]:
        return [
            Job(kernel.values, inputs, rows % (self.n_rows + 1)) for kernel, inputs, rows in self._instances
        ]

    @cached_property
    def _values(self) -> TapeProgram:
        return self._program(self._value_jobs)

    @cached_property
    def _gradient(self) -> TapeProgram:
        return self._program(self._gradient_jobs)

    @cached_property
    def _gradient_jobs(self) -> list[Job]:
        jobs = []
        for kernel, inputs, rows in self._instances:
            tape, outputs, columns, _ = kernel.jacobian
            jobs.append(Job(tape, inputs, np.where(rows[outputs] == OBJECTIVE, inputs[columns], -1)))
        return jobs

    @cached_property
    def _jacobian(self) -> _DerivativeMatrix:
        return self._matrix(
            [
                (
                    Job(kernel.jacobian.tape, inputs, rows[kernel.jacobian.rows]),
                    inputs[kernel.jacobian.columns],
                )
                for kernel, inputs, rows in self._instances
            ]
        )

    def _hessian(self, gauss_newton: bool) -> _DerivativeMatrix:
        if gauss_newton not in self._hessians:
            entries = []
            for kernel, inputs, rows in self._instances:
                if kernel.jacobian.constant.all():
                    continue
                wanted = (rows == OBJECTIVE) | (not gauss_newton)
                # The multipliers follow the inputs in memory, and the objective's factor is the last.
                weights = self._n_inputs + rows % (1 if gauss_newton else self.n_rows + 1)
                for members in _equal_columns(wanted):
                    if any(outputs := tuple(wanted[:, members][:, 0].tolist())):
                        tape, first, second, _ = kernel.hessian(outputs, gauss_newton)
                        first, second = inputs[first][:, members], inputs[second][:, members]
                        job = Job(
                            tape, np.concatenate([inputs, weights])[:, members], np.maximum(first, second)
                        )
                        entries.append((job, np.minimum(first, second)))
            self._hessians[gauss_newton] = self._matrix(entries)
        return self._hessians[gauss_newton]

    @property
    def jacobian_sparsity(self) -> Sparsity:
        return self._jacobian.sparsity

    @cached_property
    def constant_entries(self) -> Bools:
        constant = np.ones(len(self.jacobian_sparsity.rows) + 1, bool)
        for instances, job in zip(self._instances, self._jacobian.jobs, strict=True):
            constant[job.outputs[~instances.kernel.jacobian.constant]] = False
        return constant[:-1]

    @cached_property
    def fragile_columns(self) -> Bools:
        fragile = np.zeros(self.n_columns, bool)
        for kernel, inputs, _ in self._instances:
            fragile[inputs[kernel.fragile]] = True
        return fragile

    def hessian_sparsity(self, gauss_newton: bool = False) -> Sparsity:
        return self._hessian(gauss_newton).sparsity

    def values(self, inputs: Floats) -> Floats:
        return self._values(inputs, self.n_rows + 1)

    def gradient(self, inputs: Floats) -> Floats:
        return self._gradient(inputs, self.n_columns)

    def jacobian(self, inputs: Floats) -> Floats:
        return self._jacobian.program(inputs, len(self.jacobian_sparsity.rows))

    def hessian(self, inputs: Floats, multipliers: Floats | None, objective_factor: float = 1.0) -> Floats:
        sparsity, _, program = self._hessian(multipliers is None)
        factor = np.full((1, inputs.shape[1]), objective_factor)
        parts = [inputs, factor] if multipliers is None else [inputs, multipliers, factor]
        return program(np.concatenate(parts), len(sparsity.rows))

    @cached_property
    def _first_derivatives(self) -> TapeProgram:
        """The gradient and then the Jacobian, which share their tapes."""
        jobs = zip(self._gradient_jobs, self._jacobian.jobs, strict=True)
        return self._program(
            [
                job._replace(outputs=np.where(rows.outputs < 0, job.outputs, self.n_columns + rows.outputs))
                for job, rows in jobs
            ]
        )

    def _folded(self, program: TapeProgram, n_outputs: int) -> FoldedProgram:
        if program not in self._folded_programs:
            self._folded_programs[program] = folded(program, n_outputs)
        return self._folded_programs[program]

    def _call(self, program: TapeProgram, n_outputs: int) -> TapeCall:
        fold = partial(self._folded, program, n_outputs)
        return TapeCall(interpret, program.arrays, *program.registers(1), fold)

    def values_call(self) -> TapeCall:
        """`values`, for a kernel."""
        return self._call(self._values, self.n_rows + 1)

    def tapes(self, data: Floats) -> Tapes:
        hessian, n_entries = self._hessian(False), len(self.jacobian_sparsity.rows)
        calls = (
            self.values_call(),
            self._call(self._gradient, self.n_columns),
            self._call(self._first_derivatives, self.n_columns + n_entries),
            self._call(hessian.program, len(hessian.sparsity.rows)),
        )
        return Tapes(calls, self.jacobian_sparsity, self.n_columns, self.n_rows, data)

    def _sums(self, row_sets: Sequence[Ints], offset: int) -> list[list[Job]]:
        """For each of some disjoint sets of rows, jobs that add each row r to the output `offset + r`."""
        parts = zip(row_sets, _split_jobs(self._value_jobs, row_sets, self.n_rows + 1), strict=True)
        return [
            [job._replace(outputs=np.append(offset + rows, -1)[job.outputs]) for job in jobs]
            for rows, jobs in parts
        ]

    def in_turn(self, row_sets: Sequence[Ints], offset: int) -> TapeProgram:
        """A program that computes those sums one set after another, so that it can run in place."""
        return TapeProgram(chain.from_iterable(self._sums(row_sets, offset)), self.shared)

    def substitution(self, stages: Sequence[SimulationStage]) -> Callable[[Floats, Floats, Floats], None]:
        return self.substitutions([stages])[0]

    def substitutions(
        self, runs: Sequence[Sequence[SimulationStage]]
    ) -> list[Callable[[Floats, Floats, Floats], None]]:
        """The `substitution` for each of some runs of stages, all found in one pass over the terms."""
        row_sets = [stage.rows for stages in runs for stage in stages]
        sums = iter(self._sums(row_sets, self._n_inputs + 2 * self.n_constraints))
        return [self._substitution(stages, sums) for stages in runs]

    def _substitution(
        self, stages: Sequence[SimulationStage], row_sums: Iterator[list[Job]]
    ) -> Callable[[Floats, Floats, Floats], None]:
        # Below the inputs, the memory holds the rows' targets, their pivots, and their values.
        targets, pivots, values = self._n_inputs + self.n_constraints * np.arange(3)
        row_sets = [stage.rows for stage in stages]
        correction = kernel_for(_CORRECTION, (-1, -1, -1)).values
        jobs = []
        for rows, variables in stages:
            jobs += next(row_sums)
            jobs.append(
                Job(correction, np.array([targets + rows, values + rows, pivots + rows]), variables[None])
            )
        # Implicit steps cut a simulation into many short runs, so each copies only the part that it uses.
        used = distinct(*(part[part >= 0] for job in jobs for part in (job.inputs, job.outputs)))

        def packed(places: Ints) -> Ints:
            return np.where(places < 0, places, np.searchsorted(used, places))

        program = TapeProgram(
            (Job(job.tape, packed(job.inputs), packed(job.outputs)) for job in jobs), self.shared
        )
        solved = np.concatenate([stage.variables for stage in stages])
        read, solved_rows, places = used[used < targets], np.sort(np.concatenate(row_sets)), packed(solved)

        def substitute(inputs: Floats, targets: Floats, pivots: Floats) -> None:
            memory, start = np.zeros((len(used), inputs.shape[1])), 0
            for source, chosen in (inputs, read), (targets, solved_rows), (pivots, solved_rows):
                source.take(chosen, axis=0, out=memory[start : (start := start + len(chosen))], mode="clip")
            memory[places] = 0.0
            program.add(memory, memory)
            inputs[solved] = memory[places]

        return substitute

    def subsystems(self, rows: Sequence[Ints], entries: Sequence[Ints]) -> list[tuple[Function, Function]]:
        def functions(jobs: list[Job], sets: Sequence[Ints], size: int) -> list[Function]:
            parts = zip(_split_jobs(jobs, sets, size), sets, strict=True)
            return [partial(TapeProgram(part, self.shared), n_rows=len(chosen)) for part, chosen in parts]

        values = functions(self._value_jobs, rows, self.n_rows + 1)
        return list(
            zip(
                values, functions(self._jacobian.jobs, entries, len(self.jacobian_sparsity.rows)), strict=True
            )
        )


@numba_kernel("(i8[:, ::1], i8, i8)")
def _roles(leaves: Ints, n_columns: int, n_inputs: int) -> tuple[Ints, Ints]:
    """The roles that a `Kernel` takes and the inputs that a `Job` takes, for each instance."""
    roles, inputs, first_reader = np.full(leaves.shape, -1), leaves.copy(), np.empty(n_columns, np.int64)
    for instance in range(leaves.shape[1]):
        for place in range(len(leaves) - 1, -1, -1):
            if leaves[place, instance] < n_columns:
                first_reader[leaves[place, instance]] = place
        for place in range(len(leaves)):
            leaf = leaves[place, instance]
            if leaf < n_columns:
                roles[place, instance] = first_reader[leaf]
            elif leaf >= n_inputs:
                inputs[place, instance] = ~(leaf - n_inputs)
    return roles, inputs


def _equal_columns(matrix: Ints | Bools) -> Sequence[Ints | slice]:
    """Sets of equal columns. In the usual case that all agree it is a slice, which copies nothing."""
    if matrix.shape[1] == 1 or (matrix == matrix[:, :1]).all():
        return [slice(None)]
    # NumPy's `unique` compares columns as strings, which is many times slower.
    order = np.lexsort(matrix[::-1])
    ordered = matrix[:, order]
    return np.split(order, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0).nonzero()[0] + 1)


def _without_idle_instances(job: Job) -> Job:
    busy = (job.outputs >= 0).any(axis=0)
    return job if busy.all() else Job(job.tape, job.inputs[:, busy], job.outputs[:, busy])


def _split_jobs(jobs: list[Job], sets: Sequence[Ints], n_outputs: int) -> list[list[Job]]:
    """For each of some disjoint sets of outputs, the jobs that give just those, numbered within the set."""
    set_of, place = np.full((2, n_outputs + 1), -1)
    for index, chosen in enumerate(sets):
        set_of[chosen], place[chosen] = index, np.arange(len(chosen))
    parts: list[list[Job]] = [[] for _ in sets]
    for tape, inputs, outputs in jobs:
        owners, count = set_of[outputs], outputs.shape[1]
        indices, instances = np.divmod(distinct((owners * count + np.arange(count))[owners >= 0]), count)
        for index, members in groups(indices):
            chosen = instances[members]
            parts[index].append(
                Job(
                    tape,
                    inputs[:, chosen],
                    np.where(owners[:, chosen] == index, place[outputs[:, chosen]], -1),
                )
            )
    return parts
