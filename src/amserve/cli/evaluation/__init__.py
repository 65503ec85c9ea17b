"""Compares kinds of memory with each other and with baselines, through the public API only.

`experiments` has two experiments. Error correction stores entries and recalls them from noisy
cues. Generalisation fits a training set and predicts a test set. Both give every `Learner` the
same `Dataset`, and neither depends on a particular kind. `tables` and `plot` render the report.
"""
