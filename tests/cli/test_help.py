"""`dumpdb --help` lists every command under its task, with a whole summary."""

import pkgutil
from importlib import import_module

import click
import pytest

from dumpdb.cli import cli, commands
from dumpdb.cli.app import COMMANDS_BY_TASK
from tests.support import run_cli


def test_every_command_belongs_to_one_task():
    for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
        import_module(module.name)
    assert sorted(name for names in COMMANDS_BY_TASK.values() for name in names) == sorted(cli.commands.data)


@pytest.mark.parametrize("width", [50, 78, 110])
def test_help_lists_the_commands_by_task_and_cuts_no_summary(width):
    page = cli.get_help(click.Context(cli, info_name="dumpdb", terminal_width=width))
    expected = []
    for task, names in COMMANDS_BY_TASK.items():
        expected.append(f"{task}:")
        for name in names:
            first_sentence = cli.commands[name].help.partition(".\n")[0].partition(". ")[0].removesuffix(".")
            expected.append(f"{name} {first_sentence}.")
    assert " ".join(page.split()).endswith(" ".join(expected))
    assert "..." not in page.partition("Options:")[2]


def test_the_tasks_come_in_the_order_of_use():
    headings = [line for line in run_cli("--help").output.splitlines() if line.endswith(":")]
    assert headings == [
        "Options:",
        "Record a program:",
        "Read a dump:",
        "Find the cause:",
        "Look at tensors, graph and source:",
        "Query and export:",
    ]


def test_every_option_has_help():
    for name, command in cli.commands.items():
        for option in command.params:
            assert isinstance(option, click.Argument) or option.help, f"{name} {option.opts}"
