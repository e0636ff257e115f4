"""One recording in one process, from its start to its final verdict.

Until the program imports a framework, this needs only the standard library.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from dumpdb.recording import ranks
from dumpdb.recording.errors import describe_error, error_behind
from dumpdb.recording.hooks import signals
from dumpdb.recording.hooks.patching import Patches
from dumpdb.recording.hooks.waits import hidden_from_waits
from dumpdb.recording.hooks.warning_locations import warnings_at_the_programs_lines
from dumpdb.recording.replay.fork import hidden_from_fork_handlers
from dumpdb.recording.session import child_processes, exits, parent_recording
from dumpdb.recording.session.alerts import AlertHandler
from dumpdb.recording.session.analysis_client import Analysis
from dumpdb.recording.session.directories import agreed_directory, move_recording
from dumpdb.recording.session.import_hook import FRAMEWORKS, OLDEST_RELEASES, ImportHook
from dumpdb.recording.session.parent_recording import ParentRecording
from dumpdb.recording.session.peers import Peer, Peers
from dumpdb.recording.session.reporter import Reporter, is_spoiling
from dumpdb.recording.settings import Settings
from dumpdb.recording.trace.journal_writer import JournalWriter, now

if TYPE_CHECKING:
    from dumpdb.recording.incidents.incident_log import Incident
    from dumpdb.recording.session.framework_session import FrameworkSession
    from dumpdb.recording.trace.recording_writer import RecordingWriter

_UNSEEN_TRAINING = "A child process computes gradients once, with no model or optimizer. That was too late to watch."
_recordings: Counter[str] = Counter()  # How often this process has recorded under each requested name.


class RecordingSession:
    """Attaches a recorder to each framework that the program imports, and is their `Listener`."""

    active: ClassVar["RecordingSession | None"] = None  # The session of this process.

    def __init__(
        self,
        journal: JournalWriter,
        database: str | None,
        settings: Settings,
        requested: str,
        is_block: bool = False,
        parent: ParentRecording | None = None,
        on_alert: AlertHandler | None = None,
    ) -> None:
        """`requested` is the directory that the user asked for, and `is_block` is true for `with dumpdb.record()`.

        Only the session of a child process has a `parent`. `on_alert` takes the place of the command in `settings`.
        """
        self._journals = [journal]  # A second framework adds its own.
        self._database = database
        self._settings = settings
        self._requested = requested
        self._is_block = is_block
        self._parent = parent
        self._started = now()
        _recordings[requested] += 1
        self._key = f"{requested}/{_recordings[requested]}"  # Identifies this recording, the same in all ranks.
        self._group: ranks.ProcessGroup | None = None
        self._job: str | None = None  # The id that the ranks of the process group share.
        self._peers = Peers(self._journals)
        self._reporter = Reporter(journal, database, settings, self._peers, on_alert or settings.on_alert)
        self._reporter.health.is_on = not settings.replayed_step
        self._imports = ImportHook((*FRAMEWORKS, "keras"), self._attach)
        self._frameworks: dict[str, FrameworkSession | None] = {}  # None for one whose adapter could not attach.
        self._writers: list[RecordingWriter] = []
        self._hooks = ExitStack()
        self._has_keras = False  # Whether the hooks into Keras are installed.
        self._has_trained = False  # Set only in a child process.
        self._has_failed = False  # The recorder has stopped, after a fault or in a fork.

    @property
    def directory(self) -> Path:
        return self._journals[0].path.parent

    @property
    def has_files(self) -> bool:
        """Whether anything has been written. A child process writes nothing until it trains."""
        return self._journals[0].exists

    def start(self) -> None:
        """Installs the hooks into Python, and attaches to the frameworks that are imported already."""
        # pyarrow may import this at the exit, when Python does not allow that.
        import_module("concurrent.futures.thread")
        RecordingSession.active = self
        self._hooks.enter_context(signals.wrapped_handlers())
        self._hooks.enter_context(warnings_at_the_programs_lines())
        self._hooks.enter_context(child_processes.watched_children(self.as_parent))
        self._hooks.enter_context(hidden_from_fork_handlers())
        self._hooks.enter_context(hidden_from_waits())
        self._hooks.enter_context(self._imports)
        self._attach()

    def as_parent(self) -> ParentRecording:
        """Returns what a child process needs to record into this recording."""
        return self._parent or ParentRecording(
            journal=str(self._journals[0].path),
            started=self._started,
            database=self._database,
            settings=asdict(self._settings),
            requested=self._requested,
            is_block=self._is_block,
            rank_variables=ranks.rank_variables(),
        )

    def finish(self, error: BaseException | None, program_has_ended: bool) -> Analysis:
        """Ends the recording, and prints the verdict. `error` is what ended the program or the block.

        A child process leaves the verdict to its parent, and of several ranks the last to end gives it. The result has
        an outcome only if no other rank is still at work, since a launcher kills all of them once one fails.
        """
        if RecordingSession.active is not self:
            return Analysis()
        self._reporter.health.is_on = False
        try:
            self._end(error_behind(error), program_has_ended)
        except Exception as fault:
            self.on_fault(fault)
        finally:
            self._close()
        if not self.has_files:
            return Analysis()
        if self._settings.replayed_step:  # The command that started the replay gives the verdict.
            self._write_findings()
            return Analysis()
        analysis = self._report_end(error, program_has_ended)
        if self._reporter.alerts:
            self._reporter.alerts.finish()
        return analysis

    def end_replay(self, error: BaseException | None) -> None:
        """Ends the recording, and then the program and its children before any of their handlers can run."""
        try:
            self.finish(error, program_has_ended=True)
        finally:
            exits.kill_process_group()

    def _write_findings(self) -> None:
        from dumpdb.formats.recorded.layout import REPLAY_FILE

        for recorder in (framework.recorder for framework in self._attached()):
            if recorder.injection and recorder.injection.has_begun and not self._has_failed:
                findings = recorder.injection.finish(recorder.has_failed_since_injection)
                findings.write(self.directory / REPLAY_FILE)

    def _report_end(self, error: BaseException | None, program_has_ended: bool) -> Analysis:
        """Waits for the other processes that the verdict needs, and prints it unless another process will."""
        recorders = [framework.recorder for framework in self._attached()]
        incidents = [incident for recorder in recorders for incident in recorder.incidents]
        loading_help = [line for recorder in recorders for line in recorder.loading_help]
        # A verdict on spoiled weights needs the ops of every rank. A dead rank does not wait, as its peers wait for it.
        has_died = any(incident.halt == "error" for incident in incidents)
        is_spoiled = any(is_spoiling(incident) and (incident.variable or not has_died) for incident in incidents)
        if self._parent:
            self._reporter.report_loading_help(loading_help)
            self._peers.have_ended(self._is_in_group, wait=is_spoiled and self._is_leaving_early(error))
            return Analysis()
        self._peers.have_ended(lambda peer: bool(peer.parent) and self._is_in_group(peer), wait=not has_died)
        if self._has_failed and not incidents:
            return Analysis()
        has_news = incidents or any(journal.gaps for journal in self._journals)
        if not (has_news or program_has_ended or self._database or self._reporter.alerts or self._peers.has_news()):
            return Analysis()
        is_last = self._peers.have_ended(lambda peer: not peer.parent, wait=is_spoiled)
        cannot_wait = any(map(is_spoiling, incidents)) or (incidents and self._is_block)
        if not (is_last or cannot_wait):
            return Analysis()
        self._peers.note_restarts()
        with signals.wrapped_handlers():
            analysis = self._peers.verdict(lambda: self._give_verdict(loading_help, program_has_ended))
        return analysis if is_last else replace(analysis, outcome=None)

    def on_training(self) -> None:
        """Notes that this child process trains, and creates its files. From now on its crash shows in the recording."""
        try:
            if not self._has_trained:
                self._has_trained = True
                self._create_files()
        except OSError as fault:
            self.on_fault(fault)

    def on_incident(self, recording: str, incident: "Incident", loading_help: Sequence[str]) -> str | None:
        """Prints an incident, unless another rank that has the same one was first. See `Listener`."""

        def is_first_rank() -> bool:
            facts = incident.step, incident.trigger, incident.origin, incident.variable is None, incident.halt
            is_alone = not (self._group and self._group.is_reachable())
            return is_alone or self._agree(f"incident/{facts}", recording) == recording

        if self._settings.replayed_step:
            return None
        return self._reporter.report_incident(recording, incident, loading_help, is_first_rank)

    def on_spike(self) -> None:
        self._reporter.health.ask_soon()

    def on_warning(self, message: str) -> None:
        self._reporter.warn(message)

    def on_fault(self, error: Exception) -> None:
        """Stops recording after a fault in the recorder. Any thread may call it.

        The journal gets no `end` event, so the recording never counts as healthy.
        """
        if self._has_failed:
            return
        self._has_failed = True
        self._reporter.health.is_on = False
        _print_traceback_if_asked(error)
        for framework in self._attached():
            framework.abandon()
        cause = error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
        self.on_warning(f"recording into {self.directory} has stopped, and the program goes on unwatched. {cause}")
        with suppress(OSError):
            self._journals[0].log_gap("not_watched", f"The recorder stopped before the program did. {cause}")
        if self._settings.replayed_step:  # Nothing else would end a program that may hold the saved state.
            exits.kill_process_group()

    def detach(self) -> None:
        """Removes the hooks without writing anything. A forked child does this to the session that it inherits."""
        self._has_failed = True
        self._reporter.health.is_on = False
        with suppress(Exception):
            for framework in reversed(self._attached()):
                framework.detach()
        self._close()

    def _attached(self) -> list["FrameworkSession"]:
        return [framework for framework in self._frameworks.values() if framework]

    def _close(self) -> None:
        RecordingSession.active = None
        self._hooks.close()
        self._peers.stop_asking_health()
        for journal in self._journals:
            journal.close()

    def _create_files(self) -> None:
        for journal in self._journals:
            journal.create()

    def _is_in_group(self, peer: Peer) -> bool:
        return self._job is not None and peer.job == self._job

    def _is_leaving_early(self, error: BaseException | None) -> bool:
        """Whether this process may exit with a failing status, at which a launcher kills the other ranks."""
        return error is not None or not self._settings.keep_going

    def _give_verdict(self, loading_help: Sequence[str], program_has_ended: bool) -> Analysis:
        analysis = self._reporter.analyze_end()
        self._reporter.report_end(analysis, loading_help, even_if_healthy=program_has_ended)
        return analysis

    def _agree(self, key: str, value: str) -> str:
        """Proposes a value to the other ranks, and returns the first that any rank has proposed for this key."""
        return self._group.agree(f"{self._key}/{key}", value) if self._group else value

    def _on_group(self, group: ranks.ProcessGroup) -> None:
        """Records this process's rank in a new process group, and moves its files to the job's shared directory."""
        if self._has_failed or RecordingSession.active is not self:
            return
        try:
            self._group = group
            first = self._journals[0]
            for journal in self._journals:
                journal.worker = group.rank
            self._create_files()
            self._job = group.agree("job", os.urandom(8).hex())
            first.log_event("rank", worker=group.rank, workers=group.size, job=self._job, attempt=ranks.attempt())
            for journal in self._journals[1:]:
                journal.log_event("rank", worker=group.rank)
            if not self._parent:
                target = agreed_directory(first, self._agree)
                if not child_processes.has_started_ranks:  # They record where this process began.
                    self._peers.stop_asking_health()
                    move_recording(self._journals, target)
        except Exception as fault:
            self.on_fault(fault)

    def _end(self, error: BaseException | None, program_has_ended: bool) -> None:
        """Ends each framework's recorder, notes what may have been missed, and writes the `end` events."""
        frameworks = self._attached()
        for framework in frameworks:
            if self._has_failed:
                framework.detach()
            else:
                framework.end(error, program_has_ended)
        if self._has_failed:
            return
        recorders = [framework.recorder for framework in frameworks]
        has_seen_work = any(recorder.has_seen_work or recorder.incidents for recorder in recorders)
        self._log_unseen_work(has_seen_work)
        if any(journal.exists for journal in self._journals):
            self._create_files()
        steps = {framework.writer: framework.recorder.steps for framework in frameworks}
        ending = None if error is None or isinstance(error, SystemExit) else describe_error(error)
        for writer in self._writers or [self._new_writer()]:
            writer.end(steps.get(writer, 0), ending, has_seen_work)

    def _log_unseen_work(self, has_seen_work: bool) -> None:
        """Notes a gap if a child has trained without a recorder, or if nothing at all was seen to train."""
        first = self._journals[0]
        if not self._parent and parent_recording.has_unrecorded_training(self.directory):
            first.log_gap("not_watched", parent_recording.UNRECORDED_CHILD)
        if has_seen_work or any(journal.gaps for journal in self._journals):
            return
        if self._has_trained:
            first.log_gap("not_watched", _UNSEEN_TRAINING)
        elif not self._parent and (self._group or not self._peers.has_working_child()):
            first.log_gap("not_watched", _why_nothing_was_seen())

    def _new_writer(self) -> "RecordingWriter":
        """Returns a writer for one more framework. The first gets the journal that the recording began with."""
        from dumpdb.recording.trace.recording_writer import RecordingWriter

        if self._writers:
            self._journals.append(self._journals[0].sibling())
        self._writers.append(RecordingWriter(self._journals[-1]))
        return self._writers[-1]

    def _attach(self) -> None:
        """Attaches to each framework that has been imported since the last call, and to Keras."""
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
            framework.watch_groups(self._hooks.enter_context(Patches()), self._on_group)
            self._frameworks[name] = framework
        except (AttributeError, ImportError, KeyError) as error:
            # The adapter uses something that this release of the framework does not have. The session goes on, since
            # the program may train with another framework.
            if framework:
                framework.detach()
            _print_traceback_if_asked(error)
            message = _why_not_attached(name, error)
            self._journals[0].log_gap("not_watched", message)
            self.on_warning(message)


def _print_traceback_if_asked(error: Exception) -> None:
    if os.environ.get("DUMPDB_TRACEBACK"):
        sys.excepthook(type(error), error, error.__traceback__)


def _why_not_attached(framework: str, error: Exception) -> str:
    """Explains a failure to attach: the framework is older than the adapter supports, or else dumpdb is at fault."""
    version = str(getattr(sys.modules[framework], "__version__", "of an unknown version"))
    release = re.match(r"([0-9]+)\.([0-9]+)", version)
    major, minor = OLDEST_RELEASES[framework]
    if release and (int(release[1]), int(release[2])) < (major, minor):
        return f"{framework} {version} is not watched: the recorder needs {major}.{minor} or later. Upgrade it."
    return (
        f"{framework} {version} is not watched, because of a fault in the recorder ({describe_error(error)}). "
        "A newer dumpdb may support this release. Set DUMPDB_TRACEBACK=1 to see where it failed."
    )


def _keras_backend() -> str | None:
    """Returns the name of the framework that Keras runs on, or None unless Keras 3 has been imported."""
    keras = sys.modules.get("keras")
    return keras.backend.backend() if keras and hasattr(keras, "ops") else None


def _why_nothing_was_seen() -> str:
    backend = _keras_backend()
    uses_plain_jax = not backend and "jax" in sys.modules and "tensorflow" not in sys.modules
    if backend == "jax" or uses_plain_jax:
        return (
            "The program uses JAX, which the recorder cannot watch. "
            "Run Keras with KERAS_BACKEND=tensorflow or torch, or JAX itself with JAX_DEBUG_NANS=1."
        )
    return (
        "The recorder saw no training and no evaluation. "
        "If a process that this one did not start does the work, start that with `dumpdb run`."
    )
