"""Reads networks that were trained elsewhere into plain dense layers."""
