"""Tells the user of each incident while the job runs, and of the verdict at its end."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dumpdb.recording.session import console
from dumpdb.recording.session.analysis_client import Analysis, AnalysisError, AnalysisRequest, analyze_in_subprocess
from dumpdb.recording.session.health_monitor import HealthMonitor
from dumpdb.recording.settings import Settings

if TYPE_CHECKING:
    from dumpdb.recording.incidents.log import Incident

_MOST_MESSAGES = 10  # While the job runs. A spoiled job is always reported.


class Reporter:
    def __init__(self, directory: Path, database: str | None, settings: Settings) -> None:
        self._request, self._settings = AnalysisRequest(str(directory), database), settings
        asking = AnalysisRequest(str(directory), health=settings.health)
        self.health = HealthMonitor(lambda: analyze_in_subprocess(asking).findings)
        self._said: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            console.say(f"dumpdb: Warning: {message}")

    def report_incident(self, recording: str, incident: "Incident", advice: Sequence[str]) -> str | None:
        """Prints the verdict on an incident, and returns its outcome so far."""
        is_grave = bool(incident.variable or incident.halt)
        is_plain_metric = incident.trigger == "metric" and not incident.is_loss  # Only its last reading will tell.
        if not is_grave and (is_plain_metric or incident.is_from_peer or len(self._said) >= _MOST_MESSAGES):
            return None
        request = replace(self._request, asks_why=True, incident=(recording, incident.number), is_urgent=True)
        try:
            analysis = analyze_in_subprocess(request)
        except AnalysisError as error:
            self.warn(f"Something went wrong in step {incident.step}, and could not be analysed. {error}")
            return None
        if not incident.is_from_peer:  # The rank at fault speaks.
            is_new = analysis.verdict not in self._said
            self._said.add(analysis.verdict)
            lines = [analysis.verdict, *advice] if is_new else [*analysis.incidents] or [analysis.verdict]
            if analysis.outcome != "spoiled":
                lines = [*lines, "The state is clean, and the program goes on."]
            elif self._settings.keep_going:
                lines = [*lines, console.STOP_HINT]
            console.say("", "dumpdb: " + "\n".join(lines))
        return analysis.outcome

    def analyze_end(self) -> Analysis:
        """Ingests the finished recording, and asks `why` and `health`."""
        try:
            analysis = analyze_in_subprocess(replace(self._request, asks_why=True, health=self._settings.health))
        except AnalysisError as error:
            self.warn(f"{self._request.directory} could not be ingested. {error}")
            return Analysis()
        if analysis.warning:
            self.warn(analysis.warning)
        return analysis

    def report_end(self, analysis: Analysis, advice: Sequence[str], speaks_when_healthy: bool) -> None:
        """Prints the last verdict, if there is one."""
        if not analysis.verdict or (analysis.passes_check and not speaks_when_healthy):
            return
        lines = [analysis.verdict, *advice] if analysis.is_harmed else [analysis.verdict]
        if analysis.verdict in self._said:
            lines = ["The verdict is above."]
        lines += [*analysis.incidents, *console.health_summary(analysis, self.health.warned_of)]
        if analysis.outcome:
            lines.append(f"The recording is in {self._request.directory}. For more, run: dumpdb why {analysis.options}")
            console.say("")
        console.say("dumpdb: " + "\n".join(lines))
