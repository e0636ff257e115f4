"""One recording, from its start to its last word. Until a framework is imported it needs the standard library alone."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, ClassVar

from dumpdb.recording.errors import described, error_behind
from dumpdb.recording.hooks import signals
from dumpdb.recording.hooks.warning_places import warnings_at_the_programs_lines
from dumpdb.recording.replay.fork import hidden_from_fork_handlers, is_forking_for_replay
from dumpdb.recording.session import child_processes
from dumpdb.recording.session.analysis_client import Analysis
from dumpdb.recording.session.directories import have_peers_ended, worker_number
from dumpdb.recording.session.import_hook import FRAMEWORKS, ImportHook
from dumpdb.recording.session.reporter import Reporter
from dumpdb.recording.settings import Settings
from dumpdb.recording.trace.journal import Journal

if TYPE_CHECKING:
    from dumpdb.recording.incidents.log import Incident
    from dumpdb.recording.session.framework_session import FrameworkSession
    from dumpdb.recording.trace.writer import RecordingWriter


class Session:
    """Attaches a recorder to each framework that the program imports, and is their `Listener`."""

    active: ClassVar["Session | None"] = None

    def __init__(self, journal: Journal, database: str | None, settings: Settings) -> None:
        self.directory = journal.path.parent
        self._journals, self._database, self._settings = [journal], database, settings
        self._reporter = Reporter(self.directory, database, settings)
        self._imports = ImportHook((*FRAMEWORKS, "keras"), self._attach)
        self._frameworks: dict[str, FrameworkSession | None] = {}  # None for one that the adapter does not fit.
        self._writers: list[RecordingWriter] = []
        self._hooks = ExitStack()
        self._has_keras = self._has_failed = False

    def start(self) -> None:
        Session.active = self
        self._hooks.enter_context(signals.wrapped_handlers())
        self._hooks.enter_context(warnings_at_the_programs_lines())
        self._hooks.enter_context(child_processes.watched_children(self.directory))
        self._hooks.enter_context(hidden_from_fork_handlers())
        self._hooks.enter_context(self._imports)
        self._attach()

    def finish(self, error: BaseException | None, program_has_ended: bool) -> Analysis:
        """Ends the recording, and prints the verdict. `error` is what ended the program or the block."""
        if Session.active is not self:
            return Analysis()
        self._reporter.health.is_on = False
        try:
            self._end(error_behind(error), program_has_ended)
        except Exception as fault:
            self.on_fault(fault)
        finally:
            Session.active = None
            self._hooks.close()
            for journal in self._journals:
                journal.close()
        recorders = [framework.recorder for framework in self._attached()]
        incidents = [incident for recorder in recorders for incident in recorder.incidents]
        has_news = bool(incidents) or any(journal.gaps for journal in self._journals)
        if self._has_failed and not incidents:
            return Analysis()
        if not (has_news or program_has_ended or self._database):
            return Analysis()
        # A verdict on spoiled weights needs the ops of every worker. Otherwise the last worker speaks for all.
        is_spoiled = any(incident.variable and incident.is_ongoing for incident in incidents)
        if not have_peers_ended(self.directory, wait=is_spoiled) and not incidents:
            return Analysis()
        with signals.wrapped_handlers():
            analysis = self._reporter.analyze_end()
        if not incidents or not all(incident.is_from_peer for incident in incidents):  # The rank at fault speaks.
            advice = [line for recorder in recorders for line in recorder.advice]
            self._reporter.report_end(analysis, advice, speaks_when_healthy=program_has_ended)
        return analysis

    def on_incident(self, recording: str, incident: "Incident", advice: Sequence[str]) -> str | None:
        return self._reporter.report_incident(recording, incident, advice)

    def on_warning(self, message: str) -> None:
        self._reporter.warn(message)

    def on_fault(self, error: Exception) -> None:
        """Ends the recording without an end in its journal, so that it never counts as healthy. Any thread may call."""
        if self._has_failed:
            return
        self._has_failed, self._reporter.health.is_on = True, False
        if os.environ.get("DUMPDB_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        for framework in self._attached():
            framework.abandon()
        cause = error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
        self.on_warning(f"recording into {self.directory} has stopped, and the program goes on unwatched. {cause}")
        with suppress(OSError):
            self._journals[0].log_gap("not_watched", f"The recorder stopped before the program did. {cause}")

    def leave_to_parent(self) -> None:
        """Stops recording in a forked child of the program, and only notes whether that trains."""
        Session.active = None
        for framework in self._attached():
            framework.guard.is_open = False
        for journal in self._journals:
            journal.close()
        self._has_failed = True
        child_processes.report_training(self.directory, lambda: bool(Session.active))

    def _attached(self) -> list["FrameworkSession"]:
        return [framework for framework in self._frameworks.values() if framework]

    def _end(self, error: BaseException | None, program_has_ended: bool) -> None:
        frameworks, journal = self._attached(), self._journals[0]
        for framework in frameworks:
            if self._has_failed:
                framework.detach()
            else:
                framework.end(error, program_has_ended)
        if self._has_failed:
            return
        if child_processes.has_trained(self.directory):
            journal.log_gap("not_watched", child_processes.GAP)
        has_seen_something = any(each.recorder.has_seen_work or each.recorder.incidents for each in frameworks)
        if not has_seen_something and not any(journal.gaps for journal in self._journals):
            journal.log_gap("not_watched", _why_nothing_was_seen())
        steps = {framework.writer: framework.recorder.steps for framework in frameworks}
        ending = None if error is None or isinstance(error, SystemExit) else described(error)
        for writer in self._writers or [self._new_writer()]:
            writer.end(steps.get(writer, 0), ending)

    def _new_writer(self) -> "RecordingWriter":
        """Each framework has its own files. The first gets the journal that the recording began with."""
        from dumpdb.recording.trace.writer import RecordingWriter

        if self._writers:
            self._journals.append(Journal.begin(self.directory, worker_number()))
        self._writers.append(RecordingWriter(self._journals[-1]))
        return self._writers[-1]

    def _attach(self) -> None:
        if self._has_failed:
            return
        try:
            for name in FRAMEWORKS:
                if sys.modules.get(name) and name not in self._frameworks:
                    self._attach_to(name)
            if not self._has_keras and (framework := self._frameworks.get(_keras_backend() or "")):
                self._has_keras = True
                framework.attach_to_keras()
        except Exception as fault:
            self.on_fault(fault)

    def _attach_to(self, name: str) -> None:
        from dumpdb.recording.session.framework_session import FrameworkSession

        self._frameworks[name] = framework = None
        try:
            framework = FrameworkSession(name, self._new_writer(), self._settings, self)
            framework.attach(self._reporter.health.update)
            self._frameworks[name] = framework
        except (AttributeError, ImportError, KeyError) as lack:  # The other framework may be the one that trains.
            if framework:
                framework.detach()
            version = getattr(sys.modules[name], "__version__", "of this version")
            message = f"{name} {version} is not watched ({lack}). Upgrade it, or dumpdb if that is the older."
            self._journals[0].log_gap("not_watched", message)
            self.on_warning(message)


def _keras_backend() -> str | None:
    keras = sys.modules.get("keras")
    return keras.backend.backend() if keras and hasattr(keras, "ops") else None


def _why_nothing_was_seen() -> str:
    if _keras_backend() == "jax" or ("jax" in sys.modules and not _keras_backend() and "tensorflow" not in sys.modules):
        return (
            "The program uses JAX, which the recorder cannot watch. "
            "Run Keras with KERAS_BACKEND=tensorflow or torch, or JAX itself with JAX_DEBUG_NANS=1."
        )
    return (
        "The recorder saw no training and no evaluation. "
        "If another process does the work, put dumpdb.record around it there, or let torchrun start `-m dumpdb run`."
    )


def _after_fork() -> None:
    if Session.active and not is_forking_for_replay():
        Session.active.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
