"""Traces Pyomo expressions into flat code, differentiates it, and runs it on many lanes at once."""
