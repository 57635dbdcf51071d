"""Reads nodes, links and scenario templates into arrays."""
