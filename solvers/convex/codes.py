"""How each problem of a batch ended, as the numbers that compiled loops return."""

SOLVED, INFEASIBLE, UNSOLVED, NOT_CONVEX, NOT_FINITE = range(5)
