"""A `TapeProgram` for one lane, with all that is the same at each run worked out beforehand.

Most of a small model's instructions only load its literal numbers. Folding them costs as much as some fifty
runs, so it is left to solvers that will make many more.
"""

import numpy as np

from ...solvers.arrays import Floats, aligned
from ...solvers.tapes import FoldedProgram
from . import interpreter as m
from .registers import GRAIN

type _Instruction = tuple[int, int, int, int]


def folded(program: m.TapeProgram, n_outputs: int) -> FoldedProgram:
    """Split a program into a part that is run here, and a part that reads the registers which that leaves."""
    folder, once, always = _Folder(len(program.registers(1)[0])), [], []
    for tape, inputs, outputs in program.jobs:
        # Each instance keeps its constants in a place of its own, so a job must fit in the registers at once.
        for first in range(0, outputs.shape[1], m.WIDEST):
            chosen = np.s_[:, first : first + m.WIDEST]
            constant, varying = folder.split(m.Job(tape, inputs[chosen], outputs[chosen]))
            once.append(constant)
            always.append(varying)
    registers: Floats = aligned((folder.end,), np.empty)
    registers[:], out = 1.0, np.zeros((n_outputs, 1))
    m.interpret(*m.TapeProgram(once, program.shared).arrays, np.empty((0, 1)), out, registers, 1)
    # Both programs have the same tapes' constants in the same places, so an ADDRESS holds for both.
    return FoldedProgram(m.TapeProgram(always, program.shared).arrays, registers, out[:, 0])


class _Folder:
    """The new tapes name a register by its first place, and so must be run with a stride of 1."""

    def __init__(self, first_constant: int) -> None:
        #: The places before the first are for values that vary. Constants fill them up to the end.
        self._first_constant = self.end = first_constant

    def split(self, job: m.Job) -> tuple[m.Job, m.Job]:
        """Return a job for the instructions that read nothing from the memory, and one for the others."""
        tape, inputs, outputs = job
        size, is_shared = m.in_grains(outputs.shape[1]), inputs < 0
        all_shared, any_shared = is_shared.all(axis=1).tolist(), is_shared.any(axis=1).tolist()
        constant: list[_Instruction] = []
        varying: list[_Instruction] = []
        places: dict[int, int] = {}
        for operation, register, a, b in tape.instructions.tolist():
            if operation == m.STORE:
                is_constant = places[register] >= self._first_constant
            else:
                if operation == m.LOAD:
                    is_constant = all_shared[a]
                    if not any_shared[a]:
                        operation, a = m.GATHER, len(inputs) + a
                elif operation in (m.CONSTANT, m.ADDRESS):
                    is_constant = True
                else:
                    a, b = places[a], places[b]
                    is_constant = min(a, b) >= self._first_constant
                places[register] = self._new_constant(size) if is_constant else register * size
            (constant if is_constant else varying).append((operation, places[register], a, b))

        # A GATHER reads past its own row. So it gets a copy of the inputs in which every entry is safe.
        gathered = np.maximum(inputs, 0), np.zeros((GRAIN, inputs.shape[1]), int)
        return (
            m.Job(_tape_of(constant, tape), inputs, outputs),
            m.Job(_tape_of(varying, tape), np.vstack([inputs, *gathered]), outputs),
        )

    def _new_constant(self, size: int) -> int:
        self.end += size
        return self.end - size


def _tape_of(instructions: list[_Instruction], original: m.Tape) -> m.Tape:
    return original._replace(instructions=np.array(instructions, np.int32).reshape(-1, 4))
