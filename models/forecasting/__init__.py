"""Decision-cognizant load forecasting: a forecaster trained on the cost of the schedules that it leads to.

`days` and `synthetic` give the data, `study.compare` runs the study, and `scheduling.Scheduler` is the layer.
This module imports none of them, so that the command can say in one line that PyTorch is missing.
"""
