"""What to tell a user whose debug op did not record what they ask for. Importing this loads no reader."""

_HEALTH = "tensor_debug_mode FULL_HEALTH counts NaN, infinities and zeros, and FULL_TENSOR records the values."
_ADVICE = {
    "DebugNanCount": "DebugNumericSummary also counts infinities, and DebugIdentity records the values.",
    "DebugNumericSummary": "DebugIdentity records the values.",
    "FULL_HEALTH": "tensor_debug_mode FULL_TENSOR records the values.",
} | dict.fromkeys(("NO_TENSOR", "SHAPE", "CURT_HEALTH", "CONCISE_HEALTH"), _HEALTH)


def what_records_more(debug_op: str) -> str:
    return _ADVICE.get(debug_op, "")
