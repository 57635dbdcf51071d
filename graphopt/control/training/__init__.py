"""Trains a controller by solving the graph of its weights and scenarios."""
