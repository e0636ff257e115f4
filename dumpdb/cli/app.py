"""The `dumpdb` command group: its help page, and how errors, warnings and Ctrl-C become messages and exit statuses."""

import signal
import sys
import threading
import warnings
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import click

from dumpdb.cli.broken_pipe import ignoring_broken_pipe
from dumpdb.errors import DumpdbError, DumpdbWarning, IncompleteDumpError, InputError
from dumpdb.text import printable
from dumpdb.version import __version__

# Exit statuses.
CHECK_FAILED = 1
UNUSABLE = 2  # Bad usage, or input that cannot be used.
INTERRUPTED = 130

# The sections of `dumpdb --help` and of docs/commands.md. Every command is in exactly one.
COMMANDS_BY_TASK = {
    "Record a program": ("run", "replay"),
    "Read a dump": ("ingest", "listen", "info", "relocate"),
    "Find the cause": ("why", "health", "trend", "find", "diff", "report"),
    "Look at tensors, graph and source": ("lt", "pt", "ev", "ni", "li", "lo", "path", "ls", "ps"),
    "Query and export": ("sql", "export"),
}
# The module in commands/ of each command that has none of its own name.
_SHARED_MODULES = (
    dict.fromkeys(("lt", "pt", "ev"), "tensors_lt_pt_ev")
    | dict.fromkeys(("ni", "li", "lo", "path"), "graph_ni_li_lo_path")
    | dict.fromkeys(("ls", "ps"), "source_ls_ps")
)
_LONG_NAMES = {  # tfdbg's aliases, and the command for each.
    "list_tensors": "lt",
    "print_tensor": "pt",
    "eval": "ev",
    "node_info": "ni",
    "list_inputs": "li",
    "list_outputs": "lo",
    "list_source": "ls",
    "print_source": "ps",
}


@dataclass(frozen=True)
class Invocation:
    """What `main` tells the commands about their process. It is Click's context object."""

    original_environment: Mapping[str, str]  # As it was before `main` set variables for dumpdb's own use.


def say(message: str) -> None:
    """Prints a message on standard error, where everything but the answer itself goes."""
    with ignoring_broken_pipe(sys.stderr):
        click.echo(printable(message), err=True)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ensures that Ctrl-C inside the block raises KeyboardInterrupt.

    DuckDB, and the import of an extension module, would otherwise turn the interrupt into errors of their own.
    """
    previous = signal.getsignal(signal.SIGINT)
    pressed = False
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return

    def interrupt(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, previous)  # A second Ctrl-C does not wait for the cleanup.
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except (click.exceptions.Exit, IncompleteDumpError, InputError):  # --follow ends by Ctrl-C, and then reports.
        raise
    except Exception:
        if pressed:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, previous)


class _Command(click.Command):
    """A command that keeps its exit status when its help or usage error goes to a closed pipe.

    By default Click prints both itself, and exits with 1 on a closed pipe.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _usage_errors(ctx), ignoring_broken_pipe(sys.stdout):
            return super().parse_args(ctx, args)
        raise click.exceptions.Exit(0)  # Reached only if the help text went to a closed pipe.


@contextmanager
def _usage_errors(ctx: click.Context) -> Iterator[None]:
    """Catches a usage error in the block, prints it with control characters escaped, and exits with status 2."""
    try:
        yield
    except click.UsageError as error:
        # The message may quote an argument, such as a node's name.
        is_safe = error.message.isprintable() or isinstance(error, click.exceptions.NoArgsIsHelpError)
        with ignoring_broken_pipe(sys.stderr):
            (error if is_safe else click.UsageError(printable(error.format_message()), error.ctx)).show()
        ctx.exit(UNUSABLE)


class _LazyCommands(UserDict[str, click.Command]):
    """The commands by name. A command's module, which adds it here, is imported when it is first looked up."""

    def __init__(self) -> None:
        super().__init__()
        self._names = [name for names in COMMANDS_BY_TASK.values() for name in names]

    def __getitem__(self, name: str) -> click.Command:
        if name in self._names:
            import_module(f"dumpdb.cli.commands.{_SHARED_MODULES.get(name, name)}")
        return self.data[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names or name in self.data

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._names, *self.data]))

    def __len__(self) -> int:
        return len({*self._names, *self.data})


class _CommandGroup(_Command, click.Group):
    """The group of all commands. It resolves aliases, lists the commands by task, and reports their errors."""

    command_class = _Command

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.commands = _LazyCommands()
        self.long_names = _LONG_NAMES

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, self.long_names.get(cmd_name, cmd_name))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Lists the commands by task, each with the whole first sentence of its help."""
        width = max(map(len, self.commands))  # Aligns the summaries across the sections.
        for task, names in COMMANDS_BY_TASK.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(limit=sys.maxsize)) for name in names]
            with formatter.section(task):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        """Runs the chosen command, and prints each warning or expected error as one line."""
        try:
            with _usage_errors(ctx), _interruptible(), warnings.catch_warnings():
                warnings.simplefilter("always", DumpdbWarning)
                warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
                return super().invoke(ctx)
        except DumpdbError as error:
            say(f"Error: {error}")
            ctx.exit(CHECK_FAILED if isinstance(error, IncompleteDumpError) else UNUSABLE)
        except OSError as error:
            say(f"Error: {error.filename or 'The output'} cannot be used: {error.strerror or error}.")
            ctx.exit(UNUSABLE)
        except KeyboardInterrupt:
            say("Interrupted.")
            ctx.exit(INTERRUPTED)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dumpdb")
def cli() -> None:
    """Find where a NaN came from in PyTorch, Keras or TensorFlow.

    Record an unchanged training program with `dumpdb run`, or index a TensorFlow debugger dump with `dumpdb ingest`.
    Both go into a DuckDB file, which the other commands read.
    """
