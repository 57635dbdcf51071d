"""Reads a graph, runs a solver on it, and keeps what the next solve can reuse."""
