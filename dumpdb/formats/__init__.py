"""Bytes to Arrow. Each dump format is a package whose `reader.FORMAT` is a `Format`."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from dumpdb.formats.interface import Format

FORMAT_NAMES = ("tfdbg", "debugger_v2", "recorded")


def format_named(name: str) -> "Format":
    return cast("Format", import_module(f"{__name__}.{name}.reader").FORMAT)


def all_formats() -> list["Format"]:
    return [format_named(name) for name in FORMAT_NAMES]
