"""Cuts a model's arrays into the blocks and the border of an NLP, and maps results back."""
