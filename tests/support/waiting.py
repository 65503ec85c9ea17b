"""Polling for a condition that another thread or process brings about."""

import time


def wait_until(condition, timeout=60):
    """Return the first true result of `condition()`. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout} s"
        time.sleep(0.01)
    return result
