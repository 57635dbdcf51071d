"""The primal-dual interior-point method (Wächter and Biegler, 2006)."""
