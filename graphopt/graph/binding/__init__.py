"""Graphs whose inputs and outputs are bound once, to be solved from arrays."""
