"""The command line. A command parses its arguments, calls the Python API and prints the answer.

app.py                 The `dumpdb` command group: its help page, error messages and exit statuses.
commands/              The commands. Its `__init__.py` says which file has which, and how to add one.
options.py             Options that several commands share, as decorators.
ingest_progress.py     Runs an ingest with a progress bar, for `ingest` and --from.
follow_output.py       Prints the result of --until.
user_filters.py        Imports a tensor filter that the user names as module:function.
output.py              Prints rows as a table, CSV, JSON or JSON Lines.
tensor_list_output.py  Prints a list of tensors, through output.py or, if it is long, bulk_output.py.
bulk_output.py         Prints a long list of tensors fast, with Arrow.
value_output.py        Prints a tensor's values, for `pt` and `ev`.
broken_pipe.py         Keeps the exit status when a reader such as `head` closes the pipe.
"""

from dumpdb.cli.app import cli

__all__ = ["cli"]
