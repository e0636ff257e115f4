"""The rule for scoring an answer, apart from the programs so that it needs no TensorFlow."""

import re


def is_right(answer, cause):
    """`answer` is (run, node name) and `cause` an entry of the manifest. Either is None for a healthy program."""
    if answer is None or cause is None:
        return answer is None and cause is None
    run, node_name = answer
    return run == cause["run"] and re.fullmatch(cause["node_name"], node_name) is not None


def assert_explains(rows, cause):
    """Stricter than the score: the verdict must also give the kind of bad value and the iteration."""
    answer = (rows[0].run, rows[0].node_name) if rows else None
    assert is_right(answer, cause), f"{answer} is not {cause}"
    if cause:
        verdict = rows[0]
        assert verdict.made in (cause["made"], cause["made"].lstrip("+-")), f"{verdict.made} is not {cause}"
        assert verdict.occurrence == cause["occurrence"], f"occurrence {verdict.occurrence} is not {cause}"
