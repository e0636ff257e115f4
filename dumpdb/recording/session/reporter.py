"""Prints each incident while the job runs, and the verdict at its end, and passes the alerts on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from dumpdb.recording.session import console
from dumpdb.recording.session.alerts import AlertHandler, AlertSender
from dumpdb.recording.session.analysis_client import (
    Analysis,
    AnalysisError,
    AnalysisRequest,
    HealthFinding,
    analyze_in_subprocess,
)
from dumpdb.recording.session.health_monitor import HealthLock, HealthMonitor
from dumpdb.recording.settings import Settings
from dumpdb.recording.trace.journal_writer import JournalWriter

if TYPE_CHECKING:
    from dumpdb.recording.incidents.incident_log import Incident

_MAX_MESSAGES = 10  # While the job runs. A spoiled job is always reported.


def is_spoiling(incident: "Incident") -> bool:
    """Whether an incident's outcome is `spoiled`: it is ongoing, and has made a variable bad or halted training.

    This repeats the rule in sql/library/core/incidents.sql, for a rank that does not ask the analysis process.
    """
    return bool((incident.variable or incident.halt) and incident.is_ongoing)


def _next_steps(analysis: Analysis, loading_help: Sequence[str]) -> list[str]:
    """Returns the lines on how to test a fix, and on how to resume."""
    lines = [f"To test a fix on this step, run: {analysis.replay_command}"] if analysis.replay_command else []
    return [*lines, *loading_help, *([analysis.resume_advice] if loading_help and analysis.resume_advice else [])]


class Reporter:
    """Asks the analysis process about one recording, and prints the answers without repeating itself."""

    def __init__(
        self,
        journal: JournalWriter,
        database: str | None,
        settings: Settings,
        health_lock: HealthLock,
        on_alert: AlertHandler | None,
    ) -> None:
        self.alerts = AlertSender(on_alert, self.warn) if on_alert else None
        self._journal = journal
        self._database = database
        self._settings = settings
        self.health = HealthMonitor(self._ask_health, health_lock)
        self._printed: set[str] = set()  # Warnings and verdicts.
        self._printed_spikes: set[str] = set()
        self._printed_origins: set[str] = set()
        self._printed_loading_help: set[str] = set()  # By this rank, or by the rank that reported the incident.

    @property
    def _request(self) -> AnalysisRequest:
        return AnalysisRequest(str(self._journal.path.parent), self._database, wants_alerts=bool(self.alerts))

    def _analyze(self, request: AnalysisRequest) -> Analysis:
        """Asks the analysis process, and sends the alerts in its answer."""
        from dumpdb.formats.recorded.layout import ALERTS_FILE

        analysis = analyze_in_subprocess(request)
        if self.alerts and (request.is_final or request.is_urgent or self.health.is_on):
            self.alerts.send(analysis.alerts, self._journal.path.parent / ALERTS_FILE)
        return analysis

    def warn(self, message: str) -> None:
        """Prints a warning, once."""
        if message not in self._printed:
            self._printed.add(message)
            console.say(f"dumpdb: Warning: {message}")

    def report_incident(
        self, recording: str, incident: "Incident", loading_help: Sequence[str], is_first_rank: Callable[[], bool]
    ) -> str | None:
        """Prints the verdict on an incident, and returns its outcome so far.

        Only the rank at fault prints. If several have the same incident, `is_first_rank` picks one of them.
        """
        is_severe = bool(incident.variable or incident.halt)
        is_plain_metric = incident.trigger == "metric" and not incident.is_loss  # Only its last reading will tell.
        if not is_severe and (is_plain_metric or len(self._printed) >= _MAX_MESSAGES):
            if self.alerts and not is_plain_metric:
                self.health.ask_soon()
            return None
        if incident.is_from_peer or not is_first_rank():
            self._printed_loading_help.update(loading_help)
            return "spoiled" if is_spoiling(incident) else None
        request = replace(self._request, asks_why=True, incident=(recording, incident.number), is_urgent=True)
        try:
            analysis = self._analyze(request)
        except AnalysisError as error:
            self.warn(f"Something went wrong in step {incident.step}, and could not be analysed. {error}")
            return None
        is_new = analysis.verdict not in self._printed and analysis.origin not in self._printed_origins
        if is_new:
            self._printed.add(analysis.verdict)
        if analysis.origin:
            self._printed_origins.add(analysis.origin)
        self._printed_loading_help.update(loading_help)
        brief = list(analysis.incidents) or [analysis.verdict]
        lines = [analysis.verdict, *_next_steps(analysis, loading_help)] if is_new else brief
        if not analysis.is_spoiled:
            lines.append("The state is clean, and the program goes on.")
        elif analysis.outcome != "spoiled":
            lines.append("The program goes on, with the state that an earlier incident has spoiled.")
        elif self._settings.keep_going:
            lines.append(console.STOP_HINT)
        console.say("", "dumpdb: " + "\n".join(lines))
        return analysis.outcome

    def analyze_end(self) -> Analysis:
        """Ingests the finished recording, and asks `why` and `health`."""
        try:
            analysis = self._analyze(replace(self._request, asks_why=True, health=self._settings.health, is_final=True))
        except AnalysisError as error:
            self.warn(f"{self._request.directory} could not be ingested. {error}")
            return Analysis()
        if analysis.warning:
            self.warn(analysis.warning)
        return analysis

    def report_end(self, analysis: Analysis, loading_help: Sequence[str], even_if_healthy: bool) -> None:
        """Prints the final verdict, if there is one, with the incidents and a summary of `health`."""
        self._report_spikes(analysis)
        if not analysis.verdict or (analysis.passes_check and not even_if_healthy):
            return
        lines = [analysis.verdict, *_next_steps(analysis, loading_help if analysis.is_harmed else ())]
        if analysis.verdict in self._printed:
            lines = ["The verdict is above."]
        lines += [*analysis.missing, *analysis.incidents, *console.health_summary(analysis, self.health.warned_of)]
        if analysis.outcome:
            lines.append(f"The recording is in {self._request.directory}. For more, run: dumpdb why {analysis.options}")
            console.say("")
        console.say("dumpdb: " + "\n".join(lines))

    def report_loading_help(self, loading_help: Sequence[str]) -> None:
        """Prints how to load the saved weights, in a process that leaves the final verdict to another."""
        if not self._printed_loading_help.issuperset(loading_help):
            console.say("dumpdb: " + "\n".join(loading_help))

    def _ask_health(self) -> Sequence[HealthFinding]:
        analysis = self._analyze(replace(self._request, database=None, health=self._settings.health))
        if self.health.is_on:
            self._report_spikes(analysis)
        return analysis.findings

    def _report_spikes(self, analysis: Analysis) -> None:
        for key, text in analysis.spikes:
            if key not in self._printed_spikes:
                self._printed_spikes.add(key)
                console.say("", f"dumpdb: {text}")
