"""Fault-injection and stress tests: crashes, disk faults, corruption, fuzzing and overload.

Each `run_*` function raises AssertionError if an invariant is violated, and otherwise returns its
metrics. `python -m tests.stress` runs them at full size; tests/faults runs small versions.
"""

type Metrics = dict[str, float]
