"""The statement of a control problem, and the simulations and steady states that follow from it."""
