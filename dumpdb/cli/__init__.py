"""The command line. A command parses its arguments, calls the Python API and prints."""

from dumpdb.cli import exporting, graphs, ingesting, querying, tensors
from dumpdb.cli.app import cli, main

__all__ = ["cli", "exporting", "graphs", "ingesting", "main", "querying", "tensors"]
