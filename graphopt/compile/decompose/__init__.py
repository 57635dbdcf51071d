"""Turns a model's arrays into an LP, a tree for Benders, or subproblems for Schwarz."""
