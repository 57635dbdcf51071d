"""How each problem of a batch ended, as the numbers that compiled loops return."""

SOLVED = 0
INFEASIBLE = 1
#: The method gave up, or its answer failed the check. Another method may yet succeed.
UNSOLVED = 2
#: The cost's matrix is not positive semidefinite.
NOT_CONVEX = 3
#: The data hold NaN, or an infinity where none is allowed.
NOT_FINITE = 4
