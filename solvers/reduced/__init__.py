"""The feasible-path start: optimise over the border alone while the blocks are simulated."""
