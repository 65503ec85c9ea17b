"""A load generator that verifies the server's responses.

`runner` populates a temporary channel and starts worker processes. In each worker, `driver`
schedules calls, `workload` makes and verifies them, and `metrics` records them. `report`
summarises the merged metrics.
"""
