"""Prints rows as a table, CSV, JSON or JSON Lines.

Names in a dump are untrusted, so each format escapes what a terminal or a spreadsheet would interpret.
"""

import csv
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from json.encoder import encode_basestring_ascii
from types import SimpleNamespace
from typing import Any

from dumpdb.cli.app import say
from dumpdb.cli.broken_pipe import ignoring_broken_pipe
from dumpdb.query.cells import Padding, aligned, csv_text, plain, table_cell, table_line
from dumpdb.query.rows import Answer
from dumpdb.text import counted, printable

FORMATS = ("table", "csv", "json", "jsonl")
TERMINAL_ROWS = 100  # A table on a terminal stops after this many rows.
_JSON_BATCH_ROWS = 2000
ALIGNED_ROWS = 10_000  # A longer table takes its column widths from this many rows, and streams the rest.

Values = Iterable[Sequence[Any]]


def print_answer(answer: Answer[Any], output_format: str, table_columns: Sequence[str] = ()) -> None:
    """Prints an answer's rows on standard output, and its notes on standard error.

    The format `table` shows `table_columns`, or else `answer.default_columns`. Other formats show every column.
    """
    columns = (table_columns or answer.default_columns) if output_format == "table" else answer.columns
    print_rows(columns, answer.values(columns), output_format)
    print_notes(answer.notes)


def print_notes(notes: Iterable[str]) -> None:
    """Prints each note on standard error."""
    for note in notes:
        say(note)


def print_lines(lines: Iterable[str]) -> None:
    """Prints lines of text on standard output, with control characters escaped."""
    with ignoring_broken_pipe(sys.stdout):
        sys.stdout.writelines(printable(line) + "\n" for line in lines)


def print_rows(columns: Sequence[str], rows: Values, output_format: str) -> None:
    """Prints rows on standard output in one of `FORMATS`, consuming them as it goes."""
    printers = {"table": _print_table, "csv": _print_csv, "json": _print_json, "jsonl": _print_json_lines}
    with ignoring_broken_pipe(sys.stdout):
        printers[output_format](columns, rows)


def json_labels(columns: Sequence[str]) -> list[str]:
    """Returns the text that goes before each value of a JSON object: `{"first": `, `, "second": ` and so on."""
    keys: list[str] = []
    for column in columns:
        key, suffix = column, 0
        while key in keys:  # A join can give two columns one name, and an object would keep only the last.
            suffix += 1
            key = f"{column}_{suffix}"
        keys.append(key)
    return [f"{', ' if number else '{'}{json.dumps(key)}: " for number, key in enumerate(keys)]


def _json_objects(columns: Sequence[str], rows: Values) -> Iterable[str]:
    """Yields the JSON text of each row, encoding a batch of rows one column at a time."""
    labels = json_labels(columns)
    remaining = iter(rows)
    while batch := list(islice(remaining, _JSON_BATCH_ROWS)):
        pieces: list[Iterable[str]] = []
        for label, column in zip(labels, zip(*batch, strict=True), strict=True):
            pieces += [repeat(label), json_texts(column)]
        yield from map("".join, zip(*pieces, repeat("}"), strict=False))


def json_texts(column: Sequence[Any]) -> Iterable[str]:
    """Returns the JSON text of each value. It takes a whole column, since calling the encoder per value is slow."""
    types = set(map(type, column))
    if types <= {str, type(None)}:
        texts = {text: "null" if text is None else encode_basestring_ascii(text) for text in set(column)}
        return map(texts.__getitem__, column)
    if types == {list} and set(map(type, chain.from_iterable(column))) <= {int}:  # Shapes.
        return map(str, column)
    if types <= {int, float, bool, type(None)}:
        with suppress(ValueError):  # A NaN or an infinity.
            return json.dumps(column, allow_nan=False)[1:-1].split(", ")
    return ["null" if value is None else json.dumps(plain(value)) for value in column]


def _print_json(columns: Sequence[str], rows: Values) -> None:
    separator = "["
    for text in _json_objects(columns, rows):
        sys.stdout.write(separator + text)
        separator = ",\n "
    sys.stdout.write("[]\n" if separator == "[" else "]\n")


def _print_json_lines(columns: Sequence[str], rows: Values) -> None:
    texts = iter(_json_objects(columns, rows))
    while batch := list(islice(texts, _JSON_BATCH_ROWS)):
        sys.stdout.write("\n".join(batch) + "\n")


def _print_csv(columns: Sequence[str], rows: Values) -> None:
    _write_csv(lambda line: sys.stdout.write(line.removesuffix("\r\n") + "\n"), chain([columns], rows))


def csv_texts(column: Sequence[Any]) -> Iterable[str]:
    """Returns the CSV field for each value of a column, quoted where it needs to be."""
    lines: list[str] = []
    _write_csv(lines.append, zip(column, repeat(None)))  # Alone on its line, an empty field would be quoted.
    return [line.removesuffix(",\r\n") for line in lines]


def _write_csv(write: Callable[[str], object], rows: Values) -> None:
    """Calls `write` with each row's CSV line, which ends in CR LF."""
    on_terminal = sys.stdout.isatty()

    def cell(value: Any) -> Any:
        if value is None or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, str | bytes):
            text = csv_text(plain(value))
            return printable(text) if on_terminal else text
        return json.dumps(plain(value)) if isinstance(value, bool | list | tuple | Mapping) else plain(value)

    # With the default line ending, CR LF, the writer quotes fields that contain either CR or LF.
    csv.writer(SimpleNamespace(write=write)).writerows(map(cell, row) for row in rows)


def _print_table(columns: Sequence[str], rows: Values) -> None:
    remaining = iter(rows)
    if sys.stdout.isatty():
        begin_table(columns, list(islice(remaining, TERMINAL_ROWS)))
        say_left_out(sum(1 for _ in remaining))
    else:
        paddings = begin_table(columns, list(islice(remaining, ALIGNED_ROWS)))
        sys.stdout.writelines(table_line(paddings, map(table_cell, row)) for row in remaining)


def begin_table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[Padding]:
    """Prints the header and the rows that set the column widths. Returns each column's padding function."""
    lines, paddings = aligned(columns, rows)
    sys.stdout.writelines(lines)
    return paddings


def say_left_out(count: int) -> None:
    """Tells the user how many rows the table on their terminal omits, if any."""
    if count > 0:
        say(f"{counted(count, 'more row')} left out. Pipe the output, or use --format, to see all.")
