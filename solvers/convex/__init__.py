"""Batches of small, dense convex problems, each solved by itself in compiled loops."""
