"""Lets one piece of code run as Python, on whole arrays, and as a Numba kernel that allocates nothing."""
