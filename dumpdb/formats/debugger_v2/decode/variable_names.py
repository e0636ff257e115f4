"""Reads the name of a variable from the source line that made it, since no record holds the name."""

import re

import pyarrow as pa

_MAKES_VARIABLE = re.compile(r"\b(?:add_weight|add_variable|Variable)\(")
_NAME_ARGUMENT = re.compile(r"""\bname\s*=\s*(["'])([\w./-]+)\1\s*(,|$)""")
_ASSIGNMENT_TARGET = re.compile(r"\s*(?:\w+\.)*_*(\w+)\s*=\s*(?:\w+\.)*")
_INNERMOST_PARENTHESES = re.compile(r"\([^()]*\)")
_MAX_CALL_LINES = 20


def variable_made_at(lines: pa.Array, line: int) -> str | None:
    """Returns the name of the variable that line number `line` (from 1) makes, or None if it makes none.

    The name is the call's literal `name` argument, or else what the variable is assigned to, or else empty.
    """
    if not 0 < line <= len(lines):
        return None
    text = lines[line - 1].as_py()
    calls = list(_MAKES_VARIABLE.finditer(text))
    if len(calls) != 1:
        return "" if calls else None
    arguments = " ".join(lines.slice(line - 1, _MAX_CALL_LINES).to_pylist())[calls[0].end() :]
    removed = 1
    while removed:  # Remove nested calls, whose own `name` arguments would mislead.
        arguments, removed = _INNERMOST_PARENTHESES.subn("", arguments)
    if named := _NAME_ARGUMENT.search(arguments.partition(")")[0]):
        return named[2]
    target = _ASSIGNMENT_TARGET.fullmatch(text[: calls[0].start()])
    return target[1] if target else ""
