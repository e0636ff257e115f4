"""One recording, from its start to its last word. Until a framework is imported it needs the standard library alone."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from dumpdb.recording.session.analysis_client import Verdict, judge, say
from dumpdb.recording.session.directories import have_peers_ended
from dumpdb.recording.session.health_monitor import HealthMonitor
from dumpdb.recording.session.import_hook import ImportHook
from dumpdb.recording.settings import Settings
from dumpdb.text import counted

if TYPE_CHECKING:
    from dumpdb.recording.session.framework_session import Lane

_FRAMEWORKS = ("tensorflow", "torch")  # Each has a package here, with the modules `watch` and `keras_hooks`.


class Session:
    active: ClassVar["Session | None"] = None

    def __init__(self, directory: Path, wanted: Path, settings: Settings) -> None:
        self.directory, self._settings = directory, settings
        self._instead_of = None if wanted == directory else wanted
        self.is_harmed = False
        self._imports = ImportHook((*_FRAMEWORKS, "keras"), self._attach)
        self._lookout = HealthMonitor(lambda: judge(directory, why=False, health=settings.health).findings)
        self._lanes: dict[str | None, Lane] = {}
        self._has_keras = self._has_failed = False

    def start(self) -> None:
        Session.active = self
        self._imports.start()
        self._attach()

    def leave_to_parent(self) -> None:
        """In a forked child."""
        Session.active = None
        self._imports.stop()
        self._close_gates()

    def finish(self, error: BaseException | None, database: str | None, speaks_when_healthy: bool) -> None:
        if Session.active is not self:
            return
        Session.active, self._lookout.is_on = None, False
        self._imports.stop()
        try:
            self._end(error)
        except Exception as fault:
            self._fail(fault)
        recorders = [lane.recorder for lane in self._lanes.values()]
        self.is_harmed = any(each.is_harmed for each in recorders)
        if self._has_failed and not self.is_harmed:
            return
        if not (any(each.has_gaps for each in recorders) or self.is_harmed or speaks_when_healthy or database):
            return
        if not have_peers_ended(self.directory, wait=self.is_harmed) and not self.is_harmed:
            return  # The last worker speaks for all.
        try:
            verdict = judge(self.directory, database, self._instead_of, health=self._settings.health)
            self._tell(verdict, [line for each in recorders for line in each.advice], speaks_when_healthy)
        except (OSError, RuntimeError) as fault:
            story = "".join(f"{each.story}\n" for each in recorders if each.story)
            say(f"dumpdb: {story}{self.directory} could not be ingested: {fault}")

    def _end(self, error: BaseException | None) -> None:
        if not self._lanes and not self._has_failed:
            self._open(None)
        lanes = list(self._lanes.values())
        try:
            for lane in lanes * (not self._has_failed):
                with lane.guard:
                    lane.recorder.end(error)
        finally:
            self._close_gates()
            for lane in lanes:
                lane.detach()
        if self._has_failed:
            return
        if not any(lane.recorder.has_seen_work or lane.recorder.has_gaps or lane.recorder.is_harmed for lane in lanes):
            lanes[0].recorder.gap("not_watched", _why_nothing_was_seen())
        for lane in lanes:
            lane.recorder.finish()

    def _tell(self, verdict: Verdict, advice: list[str], speaks_when_healthy: bool) -> None:
        if verdict.kind is None and not speaks_when_healthy:
            return
        lines = [f"dumpdb: {verdict.story}", *advice, *self._summary(verdict)]
        if self.is_harmed:
            lines = ["", *lines, f"The recording is in {self.directory}. For more, run: dumpdb why {verdict.options}"]
        say("\n".join(lines))

    def _summary(self, verdict: Verdict) -> list[str]:
        """What has been said while the job ran is only named."""
        findings = [each for each in verdict.findings if not (self.is_harmed and each.cause == "not_finite")]
        warnings = [each for each in findings if each.severity == "warning"]
        notes = [each.cause for each in findings if each.severity == "note"]
        lines = [
            f"  Step {each.step}, {each.cause}: as above." if each.cause in self._lookout.told else f"  {each.line}"
            for each in warnings
        ]
        gone = self._lookout.told - {each.cause for each in verdict.findings if each.severity == "warning"}
        lines += [f"  The warning of {cause} no longer holds." for cause in sorted(gone)]
        found = counted(len(warnings), "warning") if warnings else "no warning"
        found += f", and {counted(len(notes), 'note')} ({', '.join(notes)})" if notes else ""
        return (
            [f"Health has {found}. For all, run: dumpdb health {verdict.options}", *lines] if findings or lines else []
        )

    def _open(self, framework: str | None) -> "Lane":
        from dumpdb.recording.session.framework_session import Lane

        self._lanes[framework] = Lane(self.directory, self._settings, self._fail)
        return self._lanes[framework]

    def _attach(self) -> None:
        if self._has_failed:
            return
        try:
            for framework in _FRAMEWORKS:
                if sys.modules.get(framework) and framework not in self._lanes:
                    self._open(framework).attach(framework, self._lookout.see)
            if not self._has_keras and (backend := _keras_backend()) and (lane := self._lanes.get(backend)):
                self._has_keras = True
                lane.attach_to_keras(backend)
        except Exception as fault:
            self._fail(fault)

    def _close_gates(self) -> None:
        for lane in self._lanes.values():
            lane.guard.is_open = False

    def _fail(self, fault: Exception) -> None:
        """Any thread may come here. The hooks stay where they are, and do nothing."""
        if self._has_failed:
            return
        self._has_failed, self._lookout.is_on = True, False
        if os.environ.get("DUMPDB_TRACEBACK"):
            sys.excepthook(type(fault), fault, fault.__traceback__)
        self._close_gates()
        cause = fault.strerror if isinstance(fault, OSError) and fault.strerror else f"{type(fault).__name__}: {fault}"
        say(f"dumpdb: Warning: recording into {self.directory} has stopped, and the program goes on unwatched. {cause}")
        for lane in self._lanes.values():
            lane.abandon()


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
    if Session.active:
        Session.active.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
