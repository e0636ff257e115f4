"""Readers that turn the files of a dump into Arrow tables.

Each dump format is a package whose `reader.FORMAT` is a `Format`; start with interface.py. The other modules here are
shared by the formats. None of them touches the database.

- tfdbg/, debugger_v2/, recorded/: the formats.
- interface.py: the contract between a format and the indexer.
- arrow_tables.py: the tables that formats yield. columns.py builds Arrow arrays, and problems.py rows of `problems`.
- stored_tensor.py: where a tensor's elements are. dtypes.py has the data types, and slices.py reads part of a tensor.
- statistics.py: the statistics columns of tensors. moments.py and _moments.c do the arithmetic.
- protos.py: parses protobuf messages. wire.py and wire.h find fields without parsing them.
- event_files.py: writes the files that TensorBoard reads.
- ownership.py: whether a source file is the framework's, a library's or the user's.
- units.py: when a unit of a layer is dead or saturated.
"""

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from dumpdb.formats.interface import Format

FORMAT_NAMES = ("tfdbg", "debugger_v2", "recorded")


def format_named(name: str) -> "Format":
    """Returns the format called `name` (one of FORMAT_NAMES), importing its reader on first use."""
    return cast("Format", import_module(f"{__name__}.{name}.reader").FORMAT)


def all_formats() -> list["Format"]:
    """Returns every format, in the order of FORMAT_NAMES."""
    return [format_named(name) for name in FORMAT_NAMES]
