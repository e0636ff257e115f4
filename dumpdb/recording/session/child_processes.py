"""Patches the functions that start processes, so that each new Python that the program starts loads dumpdb.

Only the child gets the environment variables for that, and child_watcher.py takes over there. A forked child needs none
of this.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from dumpdb.recording.hooks.patching import Patches, hide_frame
from dumpdb.recording.session.alerts import ALERT_VARIABLE
from dumpdb.recording.session.analysis_client import PACKAGE_PARENT, WORKER
from dumpdb.recording.session.child_environment import (
    inherited_environment,
    may_start_python,
    parse_environment,
    startup_variables,
)
from dumpdb.recording.session.parent_recording import ParentRecording

_CHILD_WATCHER = "dumpdb.recording.session.child_watcher"
_WRONG_ARGUMENTS = TypeError, AttributeError, LookupError  # The original function will say what is wrong.
# The positions of the arguments of `_posixsubprocess.fork_exec` and of `_winapi.CreateProcess`.
_FORK_EXEC_PATHS = 1
_FORK_EXEC_DIRECTORY = 4
_FORK_EXEC_ENVIRONMENT = 5
_CREATE_PROCESS_ENVIRONMENT = 6
# A fork server may be older than the recording, and need not be able to import dumpdb. Its child must run all the same.
_IN_FORK_SERVER_CHILD = """
import contextlib, importlib, sys
with contextlib.suppress(Exception):
    sys.path.insert(0, home)
    try:
        importlib.import_module("dumpdb")
    finally:
        del sys.path[0]
    importlib.import_module(module).begin_in_child(**parent)
"""

has_started_ranks = False  # Whether this process has started others as a launcher does.


class _BeginsWhenUnpickled:
    """Starts a ChildWatcher in the process that unpickles it."""

    def __init__(self, parent: ParentRecording) -> None:
        self._names = {"home": PACKAGE_PARENT, "module": _CHILD_WATCHER, "parent": parent._asdict()}

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_FORK_SERVER_CHILD, self._names)


@contextmanager
def watched_children(parent: Callable[[], ParentRecording]) -> Iterator[None]:
    """Within the block, each new Python process watches for training, and records it into `parent()`."""
    with Patches() as patches:
        _watch_new_processes(patches, parent)
        _watch_fork_server(patches, parent)
        yield


def _watch_fork_server(patches: Patches, parent: Callable[[], ParentRecording]) -> None:
    """Makes the children of a fork server load dumpdb, through the data that `multiprocessing` pickles for them.

    Environment variables cannot do that, since the server may be running already.
    """

    def add_parent(data: dict[str, Any], *_: Any, **__: Any) -> None:
        if sys._getframe(3).f_globals["__name__"] == "multiprocessing.popen_forkserver":
            data["dumpdb"] = _BeginsWhenUnpickled(parent().for_child())

    if "multiprocessing.forkserver" in sys.modules:
        patches.wrap(sys.modules["multiprocessing.spawn"], "get_preparation_data", after=add_parent)


def _watch_new_processes(patches: Patches, parent: Callable[[], ParentRecording]) -> None:
    """Patches every function that starts a program, so that it adds the startup variables where they are needed."""

    def variables_to_add(
        environment: Mapping[str, str], command: Sequence[Any], directory: Any = None
    ) -> dict[str, str]:
        """Returns the startup variables for a command, or none if it is dumpdb's own or does not start Python."""
        text = " ".join(map(os.fsdecode, command))
        if WORKER in text or "DUMPDB_RUN" in environment or ALERT_VARIABLE in environment:
            return {}
        if not may_start_python(text, environment, os.fsdecode(directory or os.curdir)):
            return {}
        global has_started_ranks
        has_started_ranks |= environment.get("LOCAL_RANK") != os.environ.get("LOCAL_RANK")
        recording = parent().for_child()
        return startup_variables(
            environment, f"{_CHILD_WATCHER}:begin_in_child", recording._asdict(), recording.marker()
        )

    def fork_exec_arguments(*args: Any) -> Sequence[Any]:
        given = args[_FORK_EXEC_ENVIRONMENT]
        environment = inherited_environment() if given is None else parse_environment(given)
        paths = args[_FORK_EXEC_PATHS]  # A bare name gives one for each directory of the PATH.
        program = paths[0] if len(paths) == 1 else os.path.basename(paths[0])
        added = variables_to_add(environment, [program, *args[0][1:]], args[_FORK_EXEC_DIRECTORY])
        if not added:
            return args
        pairs = [os.fsencode(f"{name}={value}") for name, value in {**environment, **added}.items()]
        return (*args[:_FORK_EXEC_ENVIRONMENT], pairs, *args[_FORK_EXEC_ENVIRONMENT + 1 :])

    def spawn_arguments(path: Any, command: Sequence[Any], given: Mapping[Any, Any] | None) -> Sequence[Any]:
        if given is None:
            environment = inherited_environment()
        else:
            environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        added = variables_to_add(environment, [path, *command[1:]])
        return path, command, environment | added if added else given

    def shell_arguments(command: Any) -> Sequence[Any]:
        import shlex

        added = variables_to_add(inherited_environment(), [command])
        exports = (f"export {name}={shlex.quote(value)}; " for name, value in added.items())
        return ["".join(exports) + os.fsdecode(command)]

    def create_process_arguments(*args: Any) -> Sequence[Any]:
        environment = args[_CREATE_PROCESS_ENVIRONMENT] or os.environ
        if not (added := variables_to_add(environment, [args[1]])):
            return args
        return (*args[:_CREATE_PROCESS_ENVIRONMENT], {**environment, **added}, *args[_CREATE_PROCESS_ENVIRONMENT + 1 :])

    starters: list[tuple[str, str, Callable[..., Sequence[Any]]]] = [
        ("subprocess", "_fork_exec", fork_exec_arguments),
        ("_posixsubprocess", "fork_exec", fork_exec_arguments),
        ("os", "posix_spawn", spawn_arguments),
        ("os", "posix_spawnp", spawn_arguments),
        ("_winapi", "CreateProcess", create_process_arguments),
    ]
    if os.name == "posix":
        starters += [("os", "system", shell_arguments), ("os", "execve", spawn_arguments)]
        # The other functions of `os.exec*` and `os.spawn*` call `execv` or `execve`.
        patches.replace(os, "execv", _with_added_variables(os.execv, variables_to_add))
    for module, name, change in starters:
        with suppress(ImportError):  # It belongs to another system.
            if original := getattr(import_module(module), name, None):
                patches.replace(import_module(module), name, _with_changed_arguments(original, change))


def _with_added_variables(
    execv: Callable[..., Any], variables_to_add: Callable[..., dict[str, str]]
) -> Callable[..., Any]:
    """Wraps `os.execv` to set the startup variables in this process, since `execv` has no environment argument.

    If the call fails, the variables are restored.
    """

    def start(*args: Any, **kwargs: Any) -> None:
        environment = inherited_environment()
        added = {}
        with suppress(*_WRONG_ARGUMENTS):
            added = variables_to_add(environment, [args[0], *args[1][1:]])
        try:
            for name, value in added.items():
                os.putenv(name, value)
            execv(*args, **kwargs)
        except BaseException as error:
            for name in added:
                if name in environment:
                    os.putenv(name, environment[name])
                else:
                    os.unsetenv(name)
            hide_frame(error)
            raise

    return start


def _with_changed_arguments(original: Callable[..., Any], change: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """Wraps a function, so that its positional arguments pass through `change` first."""

    def start(*args: Any, **kwargs: Any) -> Any:
        changed: Sequence[Any] = args
        with suppress(*_WRONG_ARGUMENTS):
            changed = change(*args)
        try:
            return original(*changed, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return start
