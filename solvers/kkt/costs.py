"""Rough seconds for units of work, from which methods are chosen.

Only their ratios matter. Counting work, rather than timing it, makes the same choice on every rank and run.
"""

# One multiplication in a dense matrix product.
BLAS_PRODUCT = 4e-11
#: Moving one entry into the Schur matrix.
ASSEMBLED_ENTRY = 1e-8
# One multiplication in MUMPS.
MUMPS_PRODUCT = 2e-10
# MUMPS's overhead for each row of a factorisation,
MUMPS_FACTOR_ROW = 1e-6
# and for each row of a solve.
MUMPS_SOLVE_ROW = 1.5e-7
#: Making one entry of a Krylov direction conjugate to one earlier direction.
CONJUGATED_ENTRY = 1.5e-9
#: Python's share of one operation on a batch.
BATCH_CALL = 5e-5


def sweep_step(lanes: int) -> float:
    """One multiplication in one lane."""
    return 2.5e-10 + 1.5e-9 / lanes
