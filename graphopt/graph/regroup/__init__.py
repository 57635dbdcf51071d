"""Topology, partitions, and graphs that share the components of another graph or of a model."""
