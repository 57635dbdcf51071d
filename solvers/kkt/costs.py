"""Rough seconds for units of work, from which methods are chosen.

Only their ratios matter. Counting work, rather than timing it, makes the same choice on every rank and run.
"""

BLAS_PRODUCT = 4e-11
#: Moving one entry into the Schur matrix.
ASSEMBLED_ENTRY = 1e-8
MUMPS_PRODUCT, MUMPS_FACTOR_ROW, MUMPS_SOLVE_ROW = 2e-10, 1e-6, 1.5e-7
#: Making one entry of a Krylov direction conjugate to one earlier direction.
CONJUGATED_ENTRY = 1.5e-9
#: Python's share of one operation on a batch.
BATCH_CALL = 5e-5


def sweep_step(lanes: int) -> float:
    """One multiplication in one lane."""
    return 2.5e-10 + 1.5e-9 / lanes
