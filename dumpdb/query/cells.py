"""Keeps text from a dump from being run by a spreadsheet."""

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def csv_text(text: str) -> str:
    return "'" + text if text.startswith(_FORMULA_STARTS) else text
