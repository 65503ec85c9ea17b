"""The `where` language evaluated on one dict at a time, and strategies for its inputs."""

import operator

from hypothesis import strategies as st

_COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}

_fields = st.sampled_from("ab")
# 2**53 + 1 has no float, and 1, 1.0, "1" and True are two numbers, a string and a boolean.
_numbers = st.sampled_from([-1, 0, 1, 1.0, 2.5, 2**53, 2**53 + 1, float(2**53), 2**64 - 1])
_strings = st.sampled_from(["x", "1", ""])
_scalars = _numbers | _strings | st.booleans()
metadata_values = st.none() | st.dictionaries(
    _fields, _scalars | st.lists(_strings, max_size=3), min_size=1
)
_tests = (
    _scalars
    | st.dictionaries(st.sampled_from(list(_COMPARISONS)), _numbers, min_size=1)
    | st.dictionaries(st.sampled_from(["$eq", "$ne"]), _scalars, min_size=1)
    | st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(_scalars, max_size=3), min_size=1)
    | st.fixed_dictionaries({"$exists": st.booleans()})
)
filters = st.recursive(
    st.dictionaries(_fields, _tests, min_size=1),
    lambda children: st.dictionaries(
        st.sampled_from(["$and", "$or"]), st.lists(children, min_size=1, max_size=3), min_size=1
    ),
    max_leaves=4,
)


def passes_filter(metadata, where):
    """Return whether an entry with `metadata`, a dict or None, passes `where`."""
    return all(_passes_clause(metadata or {}, *clause) for clause in where.items())


def _passes_clause(metadata, name, tests):
    if name in ("$and", "$or"):
        combine = all if name == "$and" else any
        return combine(passes_filter(metadata, child) for child in tests)
    tests = tests if isinstance(tests, dict) else {"$eq": tests}
    return all(_passes_test(metadata.get(name), *test) for test in tests.items())


def _passes_test(value, name, operand):
    if name == "$exists":
        return (value is not None) == operand
    if name in _COMPARISONS:
        return type(value) in (int, float) and _COMPARISONS[name](value, operand)
    is_member = any(
        item == other and isinstance(item, bool) == isinstance(other, bool)
        for item in (value if isinstance(value, list) else [value])
        for other in (operand if isinstance(operand, list) else [operand])
    )
    return is_member == (name in ("$eq", "$in"))
