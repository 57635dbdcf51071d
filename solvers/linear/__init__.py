"""Sparse and dense symmetric factorisations, batched over alike blocks."""
