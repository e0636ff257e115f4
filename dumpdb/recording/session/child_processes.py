"""Notices a child process that trains. It is not recorded, so the recording must not count as healthy.

A forked child inherits this module. A new Python process loads it through startup/sitecustomize.py, which two
environment variables point it to. Only the child gets those, and it removes them before the program starts.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from dumpdb.recording.hooks.patching import Patches, hide_frame
from dumpdb.recording.session.analysis_client import PACKAGE_PARENT, WORKER
from dumpdb.recording.session.import_hook import FRAMEWORKS, ImportHook

GAP = (
    "A child process trains, and is not watched. "
    "Put dumpdb.record around the training there, or start that process with `dumpdb run`."
)
_MARKER = "child-trains"
_STARTUP = str(Path(__file__).with_name("startup"))
_MAY_START_PYTHON = re.compile(r"python|torchrun|accelerate|deepspeed|\.(py|sh)\b")
_WORDS_BEFORE_A_SCRIPT = 4  # As in `sh -c`, or `env NAME=value`.
_FORK_EXEC_ENVIRONMENT = 5  # The position of that argument.


def startup_variables(environment: Mapping[str, str], function: str, arguments: object) -> dict[str, str]:
    """Returns the variables that make a new Python call `module:function` with arguments before its program starts."""
    search_path = environment.get("PYTHONPATH")
    orders = {"function": function, "arguments": arguments, "search_path": search_path, "home": PACKAGE_PARENT}
    return {"DUMPDB_RUN": json.dumps(orders), "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, search_path]))}


def has_trained(directory: Path) -> bool:
    """Whether a child process has trained so far."""
    with suppress(FileNotFoundError):
        (directory / _MARKER).unlink()
        return True
    return False


def begin_in_child(directory: str) -> None:
    """Runs in a new Python process that the program has started, before its own program does."""

    def is_recorded() -> bool:
        session = sys.modules.get("dumpdb.recording.session.session")
        return bool(session and session.Session.active)

    _watch_children(Patches(), Path(directory))
    report_training(Path(directory), is_recorded)


def report_training(directory: Path, is_recorded: Callable[[], bool]) -> None:
    """Leaves a marker in the recording if this process trains, unless it has a recording of its own by then."""
    watched: set[str] = set()

    def on_training() -> None:
        if not is_recorded():
            with suppress(OSError):
                (directory / _MARKER).touch()

    def attach() -> None:
        for name in FRAMEWORKS:
            if sys.modules.get(name) and name not in watched:
                watched.add(name)
                with suppress(Exception):  # The child may use another version, and must run all the same.
                    import_module(f"dumpdb.recording.adapters.{name}.detection").on_training(Patches(), on_training)

    ImportHook(FRAMEWORKS, attach).__enter__()
    attach()


@contextmanager
def watched_children(directory: Path) -> Iterator[None]:
    """Makes each Python process that is started meanwhile call `begin_in_child`."""
    with Patches() as patches:
        _watch_children(patches, directory)
        yield


def _watch_children(patches: Patches, directory: Path) -> None:
    def added_to(environment: Mapping[str, str], command: Sequence[Any]) -> dict[str, str]:
        text = " ".join(map(os.fsdecode, command))
        if WORKER in text or "DUMPDB_RUN" in environment or not _may_start_python(text):
            return {}
        return startup_variables(environment, f"{__name__}:begin_in_child", {"directory": str(directory)})

    def fork_exec_arguments(*args: Any) -> Sequence[Any]:
        given = args[_FORK_EXEC_ENVIRONMENT]
        environment = os.environ if given is None else dict(os.fsdecode(pair).partition("=")[::2] for pair in given)
        if not (added := added_to(environment, args[0] or ())):
            return args
        pairs = [os.fsencode(f"{name}={value}") for name, value in {**environment, **added}.items()]
        return (*args[:_FORK_EXEC_ENVIRONMENT], pairs, *args[_FORK_EXEC_ENVIRONMENT + 1 :])

    def spawn_arguments(path: Any, command: Sequence[Any], given: Mapping[Any, Any] | None) -> Sequence[Any]:
        pairs = (os.environ if given is None else given).items()
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in pairs}
        added = added_to(environment, command)
        return path, command, environment | added if added else given

    def shell_arguments(command: Any) -> Sequence[Any]:
        import shlex

        exports = (f"export {name}={shlex.quote(value)}; " for name, value in added_to(os.environ, [command]).items())
        return ["".join(exports) + os.fsdecode(command)]

    for module, name, change in [
        ("subprocess", "_fork_exec", fork_exec_arguments),
        ("_posixsubprocess", "fork_exec", fork_exec_arguments),
        ("os", "posix_spawn", spawn_arguments),
        ("os", "system", shell_arguments),
    ]:
        if original := getattr(import_module(module), name, None):
            patches.replace(import_module(module), name, _with_changed_arguments(original, change))


def _may_start_python(command: str) -> bool:
    """Whether a command names Python, or begins with a script, such as a package's console script."""
    if _MAY_START_PYTHON.search(command):
        return True
    for path in filter(None, map(shutil.which, command.split()[:_WORDS_BEFORE_A_SCRIPT])):
        with suppress(OSError), open(path, "rb") as file:
            if file.read(2) == b"#!":
                return True
    return False


def _with_changed_arguments(original: Callable[..., Any], change: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    def start(*args: Any, **kwargs: Any) -> Any:
        changed: Sequence[Any] = args
        with suppress(TypeError, AttributeError):  # The original will say what is wrong with its arguments.
            changed = change(*args)
        try:
            return original(*changed, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return start
