"""Building heating by a policy whose plans are projected onto those that keep the comfort band.

`records` and `synthetic` give the data, and `study.compare` runs the study. This module imports none of
them, so that the command can say in one line that PyTorch is missing.
"""
