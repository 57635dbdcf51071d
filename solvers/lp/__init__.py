"""Linear and mixed-integer programs, on HiGHS: whole, or by Benders decomposition."""
