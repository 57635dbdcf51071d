"""Calls into the user's own code: external functions, grey-box blocks and PyNumero NLPs."""
