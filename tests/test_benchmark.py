"""Smoke tests of `python -m benchmarks.everything`. They assert nothing about timings."""

import re

import pytest
from click.testing import CliRunner

from benchmarks.everything.__main__ import GROUPS, main

FAST_SUBSET = (
    "verbs/total|cache|expiry|scopes|channels|(labels|files|log)/switchnet|(bulk|remote)/sparse"
)


@pytest.mark.parametrize("pattern", [FAST_SUBSET, pytest.param("", marks=pytest.mark.slow)])
def test_each_selected_group_prints_table(pattern):
    result = CliRunner().invoke(main, ["--quick", pattern], catch_exceptions=False)
    tables = re.findall(r"^(\w\S*)\n\s*\| Job.*\n.*\n\| [^|]+\| \d", result.output, re.M)
    assert tables == [name for name in GROUPS if re.search(pattern, name)]


def test_unmatched_pattern_is_usage_error():
    result = CliRunner().invoke(main, ["nonexistent"])
    assert result.exit_code == 2
    assert "no group matches" in result.output
