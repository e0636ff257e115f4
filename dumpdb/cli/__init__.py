"""The command line. A command parses its arguments, calls the Python API and prints."""

from dumpdb.cli import ingesting, querying
from dumpdb.cli.app import cli, main

__all__ = ["cli", "ingesting", "main", "querying"]
