"""The functions of one block, in a form that a kernel can evaluate with no help from Python."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, Ints, aligned
from .jit.calls import call_kernel
from .jit.functions import jitable
from .jit.kernels import Kernel
from .jit.structs import Indices, Layout, Struct, Vector
from .jit.vectors import assign, each, fill


class FoldedProgram(NamedTuple):
    """A program without its constant instructions, and what those leave behind."""

    arrays: Sequence[NDArray[Any]]
    registers: Floats
    outputs: Floats


class TapeCall(Struct):
    """One function, as the arguments of the interpreter of tapes, which checks no bounds."""

    interpreter: int
    jobs: Annotated[Ints, Layout(np.int64, 2)]
    code: Annotated[Ints, Layout(np.int32, 2)]
    indices: Annotated[Ints, Layout(np.int32)]
    shared: Vector
    registers: Vector
    stride: int
    #: What a run adds its outputs to. It is empty, which stands for zeros, until the program is folded.
    _constant_outputs: Vector

    def __init__(
        self,
        interpreter: Kernel[None],
        program: Sequence[NDArray[Any]],
        registers: Floats,
        stride: int,
        folded: Callable[[], FoldedProgram],
    ) -> None:
        self.interpreter, self._folded = interpreter.address, folded
        self.jobs, self.code, self.indices, self.shared = program
        self.registers, self.stride, self._constant_outputs = registers, stride, np.empty(0)

    def fold(self) -> None:
        """Make it faster, at the cost of some fifty runs. Its sums may then round differently."""
        program, registers, self._constant_outputs = self._folded()
        self.jobs, self.code, self.indices, self.shared = program
        self.registers, self.stride = aligned(registers.shape, np.empty), 1
        self.registers[:] = registers

    def run(self, memory: Floats, out: Floats) -> None:
        assign(out, self._constant_outputs)
        fill(out[len(self._constant_outputs) :], 0.0)
        program = self.jobs, self.code, self.indices, self.shared
        call_kernel(self.interpreter, (*program, memory[:, None], out[:, None], self.registers, self.stride))


class Tapes(Struct):
    """A `BlockModel` with the data of one lane. It is not safe to share between threads."""

    of_values: TapeCall
    of_gradient: TapeCall
    of_derivatives: TapeCall
    of_hessian: TapeCall
    #: The Jacobian's pattern.
    rows: Indices
    columns: Indices
    #: What the tapes read: the variables, the data, the multipliers and the objective's factor.
    memory: Vector
    data: Vector
    weights: Vector
    #: If so, variables are multiplied by their units, and each result by its factors.
    is_rescaled: bool
    units: Vector
    row_factors: Vector
    derivative_factors: Vector
    hessian_factors: Vector

    def __init__(
        self, calls: Sequence[TapeCall], pattern: tuple[Ints, Ints], n_columns: int, n_rows: int, data: Floats
    ) -> None:
        self.of_values, self.of_gradient, self.of_derivatives, self.of_hessian = calls
        self.rows, self.columns = (np.ascontiguousarray(indices, np.int64) for indices in pattern)
        self.memory = np.empty(n_columns + len(data) + n_rows + 1)
        self.data, self.weights = self.memory[n_columns : -n_rows - 1], self.memory[-n_rows - 1 :]
        self.data[:] = data

    def fold(self) -> None:
        """As in `TapeCall`."""
        for call in self.of_values, self.of_gradient, self.of_derivatives, self.of_hessian:
            call.fold()

    def rescale(self, units: Floats, row_units: Floats, hessian_pattern: tuple[Ints, Ints]) -> None:
        """Divide the variables and the rows by their units. The objective's comes last among the rows'."""
        self.is_rescaled, self.units, self.row_factors = True, np.array(units), 1 / row_units
        self.derivative_factors = np.append(units / row_units[-1], units[self.columns] / row_units[self.rows])
        self.hessian_factors = units[hessian_pattern[0]] * units[hessian_pattern[1]]

    def values(self, x: Floats, out: Floats) -> None:
        """The rows, and then the objective."""
        self._move_to(x)
        self.of_values.run(self.memory, out)
        if self.is_rescaled:
            _multiply(out, self.row_factors)

    def gradient(self, x: Floats, out: Floats) -> None:
        """Of the objective."""
        self._move_to(x)
        self.of_gradient.run(self.memory, out)
        if self.is_rescaled:
            _multiply(out, self.derivative_factors[: len(out)])

    def derivatives(self, x: Floats, out: Floats) -> None:
        """The gradient, and then the Jacobian."""
        self._move_to(x)
        self.of_derivatives.run(self.memory, out)
        if self.is_rescaled:
            _multiply(out, self.derivative_factors)

    def hessian(self, x: Floats, multipliers: Floats, objective_factor: float, out: Floats) -> None:
        self._move_to(x)
        assign(self.weights, multipliers)
        self.weights[len(multipliers)] = objective_factor
        if self.is_rescaled:
            _multiply(self.weights, self.row_factors)
        self.of_hessian.run(self.memory, out)
        if self.is_rescaled:
            _multiply(out, self.hessian_factors)

    def _move_to(self, x: Floats) -> None:
        assign(self.memory, x)
        if self.is_rescaled:
            _multiply(self.memory, self.units)


@jitable
def _multiply(values: Floats, factors: Floats) -> None:
    for i in each(factors):
        values[i] *= factors[i]
