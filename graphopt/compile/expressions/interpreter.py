"""Runs tapes on many terms and lanes at once.

Each instruction is a vector loop over a few hundred values. So nothing is compiled for a model: this
one interpreter is, once for each installation.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...solvers.arrays import Floats, Ints, aligned
from ...solvers.jit.kernels import kernel, kernel_part
from ...solvers.tanh import tanh
from .functions import FUNCTIONS
from .registers import GRAIN, add, divide, gather, multiply, scale, square_root, subtract
from .splines import piece_at
from .switch import switch_over

# These have a vector loop each. SCALE is a product in which a zero on the left wins.
LOAD, STORE, CONSTANT, ADD, SUBTRACT, MULTIPLY, DIVIDE, SCALE = range(8)
# These go through `_scalar`, one value at a time.
POWER, SIGN, LESS, AT_MOST, EQUAL, UNEQUAL, AND, WHEN, TIMES_OR_ZERO, OVER_OR_ZERO = range(8, 18)
# For a spline among the constants: its place, the place of its piece for b, and the number at a + b.
ADDRESS, PIECE, FETCH = range(18, 21)
# A LOAD that reads only the memory, which has one lane. It runs on into the inputs that follow its own.
GATHER = 21
# The elementary functions follow all of those.
_FIRST_FUNCTION = 22
#: The operation for each elementary function.
FUNCTION_OPERATIONS = {name: _FIRST_FUNCTION + place for place, name in enumerate(FUNCTIONS)}
# These two functions can be vectorised, so they have a loop of their own as well.
_SQRT, _TANH = FUNCTION_OPERATIONS["sqrt"], FUNCTION_OPERATIONS["tanh"]
_elementary = switch_over([(function.scalar, function.arity) for function in FUNCTIONS.values()])

#: The most values in one vector loop, which keeps the registers in the processor's cache.
WIDEST = 256


class Tape(NamedTuple):
    """Instructions (operation, register, a, b). No result shares a register with an operand.

    LOAD reads input a, CONSTANT reads `constants[a]`, and STORE adds its register to output a.
    """

    instructions: NDArray[np.int32]
    constants: Floats
    n_registers: int


class Job(NamedTuple):
    """A tape, and a column of inputs and outputs for each instance.

    An input i reads row i of the memory, or ~i of the values that all lanes share. An output below zero
    is dropped.
    """

    tape: Tape
    inputs: Ints
    outputs: Ints


class TapeProgram:
    """Some jobs, packed into the arrays that the interpreter reads. They run in their order."""

    def __init__(self, jobs: Iterable[Job], shared: Floats) -> None:
        self.jobs, self.shared = [job for job in jobs if job.outputs.size], shared
        tapes: dict[int, tuple[int, int]] = {}
        code, indices, constants = [np.empty((0, 4), np.int32)], [np.empty(0, int)], [shared]
        n_code, n_indices, n_constants = 0, 0, len(shared)
        headers = []
        self._n_registers = self._n_inputs = self._most_instances = 0
        for tape, inputs, outputs in self.jobs:
            if id(tape) not in tapes:
                tapes[id(tape)] = n_code, n_constants
                code.append(tape.instructions)
                constants.append(tape.constants)
                n_code, n_constants = n_code + len(tape.instructions), n_constants + len(tape.constants)
                self._n_registers = max(self._n_registers, tape.n_registers)
            first_instruction, first_constant = tapes[id(tape)]
            headers.append(
                (
                    first_instruction,
                    first_instruction + len(tape.instructions),
                    first_constant,
                    outputs.shape[1],
                    n_indices,
                    n_indices + inputs.size,
                )
            )
            indices += [inputs, outputs]
            self._most_instances = max(self._most_instances, outputs.shape[1])
            self._n_inputs = max(self._n_inputs, int(inputs.max(initial=-1)) + 1)
            n_indices += inputs.size + outputs.size
        #: The interpreter's first arguments.
        self.arrays = (
            np.array(headers, np.int64).reshape(-1, 6),
            np.concatenate(code),
            np.concatenate(indices, axis=None, dtype=np.int32),
            np.concatenate(constants),
        )

    def add(self, memory: Floats, out: Floats) -> None:
        """Add every output to its row of `out`, which may be `memory` itself."""
        assert len(memory) >= self._n_inputs, "the interpreter checks no bounds"
        interpret(*self.arrays, memory, out, *self.registers(memory.shape[1]))

    def registers(self, lanes: int) -> tuple[Floats, int]:
        """The interpreter's last arguments: room for the registers, and the distance between two of them."""
        stride = in_grains(min(WIDEST, self._most_instances * lanes))
        return aligned((self._n_registers * stride,), np.empty), stride

    def __call__(self, memory: Floats, n_rows: int) -> Floats:
        out = np.zeros((n_rows, memory.shape[1]))
        self.add(memory, out)
        return out


@kernel_part(forceinline=True)
def in_grains(count: int) -> int:
    """Round a number of values up to what the operations on registers work on."""
    return (count + GRAIN - 1) // GRAIN * GRAIN


@kernel_part(error_model="numpy")
def _scalar(operation: int, a: float, b: float) -> float:
    if operation == SIGN:
        return 1.0 if a > 0 else -1.0 if a < 0 else a
    if operation == POWER:
        return np.float64(np.power(a, b))
    if operation == WHEN:
        return b if a != 0 else 0.0
    if operation == TIMES_OR_ZERO:
        return 0.0 if a == 0 or b == 0 else a * b
    if operation == OVER_OR_ZERO:
        return 0.0 if a == 0 else a / b
    if operation == LESS:
        return a < b
    if operation == AT_MOST:
        return a <= b
    if operation == EQUAL:
        return a == b
    if operation == UNEQUAL:
        return a != b
    if operation == AND:
        return a != 0 and b != 0
    raise ValueError("A tape holds an operation that the interpreter does not know")


@kernel(
    "void(i8[:, ::1], i4[:, ::1], i4[::1], f8[::1], f8[:, ::1], f8[:, ::1], f8[::1], i8)",
    is_callee=True,
    error_model="numpy",
    fastmath={"contract"},
    nogil=True,
)
def interpret(
    jobs: Ints, code: Ints, indices: Ints, shared: Floats, memory: Floats, out: Floats, r: Floats, stride: int
) -> None:
    """Run a `TapeProgram`. Register number c is the stretch of r that begins at `c * stride`."""
    # Unsigned indices spare the checks for negative ones, which would keep loops from being vectorised.
    u = np.uint64
    lanes = memory.shape[1]
    for job in range(jobs.shape[0]):
        n_instances = jobs[job, 3]
        for first_lane in range(0, lanes, WIDEST):
            width = min(WIDEST, lanes - first_lane)
            for first in range(0, n_instances, WIDEST // width):
                count = min(WIDEST // width, n_instances - first)
                size = in_grains(count * width)
                for step in range(jobs[job, 0], jobs[job, 1]):
                    operation, c = code[step, 0], u(code[step, 1] * stride)
                    a, b = u(code[step, 2] * stride), u(code[step, 3] * stride)
                    # The commonest operations are kept out of the table of jumps, which is predicted badly.
                    if operation >= ADD and operation <= MULTIPLY:
                        if operation == MULTIPLY:
                            multiply(r, c, a, b, size)
                        elif operation == ADD:
                            add(r, c, a, b, size)
                        else:
                            subtract(r, c, a, b, size)
                    elif operation == SCALE:
                        scale(r, c, a, b, size)
                    elif operation == GATHER:
                        gather(
                            r, c, memory, indices, jobs[job, 4] + code[step, 2] * n_instances + first, size
                        )
                    elif operation == LOAD and lanes == 1:
                        # With one lane, a loop over the lanes would cost more than the move itself.
                        start = jobs[job, 4] + code[step, 2] * n_instances + first
                        for k in range(count):
                            row = indices[u(start + k)]
                            r[c + u(k)] = shared[u(~row)] if row < 0 else memory[u(row), 0]
                        for i in range(count, size):
                            r[c + u(i)] = 1.0
                    elif operation == STORE and lanes == 1:
                        start = jobs[job, 5] + code[step, 2] * n_instances + first
                        for k in range(count):
                            row = indices[u(start + k)]
                            if row >= 0:
                                out[u(row), 0] += r[c + u(k)]
                    elif operation == LOAD:
                        for k in range(count):
                            row = indices[jobs[job, 4] + code[step, 2] * n_instances + first + k]
                            if row < 0:
                                value = shared[~row]
                                for i in range(width):
                                    r[c + u(k * width + i)] = value
                            else:
                                for i in range(width):
                                    r[c + u(k * width + i)] = memory[u(row), u(first_lane + i)]
                        for i in range(count * width, size):
                            r[c + u(i)] = 1.0
                    elif operation == STORE:
                        for k in range(count):
                            row = indices[jobs[job, 5] + code[step, 2] * n_instances + first + k]
                            if row >= 0:
                                for i in range(width):
                                    out[u(row), u(first_lane + i)] += r[c + u(k * width + i)]
                    elif operation == DIVIDE:
                        divide(r, c, a, b, size)
                    elif operation == CONSTANT:
                        value = shared[jobs[job, 2] + code[step, 2]]
                        for i in range(size):
                            r[c + u(i)] = value
                    elif operation == _TANH:
                        for i in range(size):
                            r[c + u(i)] = tanh(r[a + u(i)])
                    elif operation == _SQRT:
                        square_root(r, c, a, b, size)
                    elif operation >= _FIRST_FUNCTION:
                        for i in range(count * width):
                            r[c + u(i)] = _elementary(operation - _FIRST_FUNCTION, r[a + u(i)], r[b + u(i)])
                    elif operation == FETCH:
                        for i in range(count * width):
                            r[c + u(i)] = shared[int(r[a + u(i)] + r[b + u(i)])]
                    elif operation == PIECE:
                        for i in range(count * width):
                            r[c + u(i)] = piece_at(shared, int(r[a + u(i)]), r[b + u(i)])
                    elif operation == ADDRESS:
                        for i in range(size):
                            r[c + u(i)] = jobs[job, 2] + code[step, 2]
                    else:
                        for i in range(count * width):
                            r[c + u(i)] = _scalar(operation, r[a + u(i)], r[b + u(i)])
