"""Keeps vitals and the tape while all is well, and looks into the first sign that it is not."""

import time
from collections.abc import Callable, Collection
from typing import Any

from numpy.typing import NDArray

from dumpdb.recording.adapter import Adapter, UnreplayableError
from dumpdb.recording.metrics.activation_stats import next_survey
from dumpdb.recording.metrics.vitals import GUARD, STALL, MetricKey, Sign, Vitals
from dumpdb.recording.replay.buffer import Segment, State, Tape, Window, size_of
from dumpdb.recording.replay.investigation import Replayed, first_to_spoil, newly_bad, replay_failure, run_again
from dumpdb.recording.session.analysis_client import Verdict, judge, say
from dumpdb.recording.settings import MEGABYTE, Settings
from dumpdb.recording.trace.ops import Trace, ValueCache
from dumpdb.recording.trace.run_writer import RunWriter
from dumpdb.recording.trace.writer import RecordingWriter, RunFiles

_TIME_PER_LETTING_GO = 10
_SYMPTOMS = {
    "loss": "the loss is {bad}",
    "weight": "the update spoils `{name}`",
    "variable": "`{name}` has turned {bad}",
    "result": "a result is {bad}",
    "stall": "so many updates were skipped that training has stalled",
    "guard": "a guard has raised an error",
}


class Recorder:
    def __init__(self, files: RecordingWriter, settings: Settings, on_fault: Callable[[Exception], None]) -> None:
        self.is_harmed = self.is_looking = False
        self.is_held = False  # Other workers need this one for a while yet.
        self.has_seen_work = False
        self.wants_survey = True  # Of the next step.
        self.advice: list[str] = []
        self.story = ""
        self.on_fault = on_fault
        self.tape = Tape(settings.memory_mb * MEGABYTE)
        self.adapter: Adapter | None = None
        self._files, self._settings, self._chosen = files, settings, settings.chosen_steps()
        self._vitals, self._writer = Vitals(files), RunWriter(files)
        self._values_spent = self._next_survey = 0
        self._recorded: dict[int, RunFiles] = {}  # The files of the chosen steps.
        self._harmless: set[Sign] = set()
        self._gaps: set[str] = set()
        self._last_skip: tuple[list[Window], Segment] | None = None
        self._unsearched: tuple[Trace, Segment, RunFiles] | None = None
        self._is_ending = False
        self._next_letting_go = 0.0

    @property
    def steps(self) -> int:
        return self._vitals.steps

    @property
    def stops_at_harm(self) -> bool:
        return not self._settings.keep_going

    @property
    def must_stop(self) -> bool:
        return self.is_harmed and self.stops_at_harm and not self.is_held

    @property
    def has_gaps(self) -> bool:
        return bool(self._gaps)

    def wants_next_step(self) -> bool:
        return bool(self._chosen) and not self.is_harmed and any(self._vitals.steps in span for span in self._chosen)

    def trace_for_chosen_step(self) -> Trace:
        """Half of the budget for values is left for a failure."""
        assert self.adapter
        return Trace(
            ValueCache(self._settings.values_mb * MEGABYTE / 2 - self._values_spent), self.adapter.host_device()
        )

    def gap(self, kind: str, message: str) -> None:
        if message not in self._gaps:
            self._gaps.add(message)
            self._files.tell("gap", kind=kind, message=message)

    def close(
        self,
        segment: Segment,
        metric_keys: tuple[MetricKey, ...],
        numbers: NDArray[Any],
        trains: bool,
        has_raised: bool = False,
        trace: Trace | None = None,
    ) -> None:
        """Takes a segment that has run. `trace` is for a chosen step that the adapter measured as it ran."""
        is_chosen = trains and self.wants_next_step()
        segment.step = self._vitals.steps if trains else None
        self.has_seen_work |= trains or (segment.batch is not None and bool(metric_keys))
        signs = self._vitals.take(metric_keys, numbers, trains, segment.epoch, segment.batch) if metric_keys else set()
        if trains and metric_keys and self.wants_survey:
            self._next_survey = next_survey(self._next_survey)
        self.wants_survey = self._vitals.steps == self._next_survey and not self.is_harmed
        if self.is_harmed:
            return
        self.tape.add(segment)
        if trains:
            self._last_skip = (self.tape.windows[-1:], segment) if self._vitals.ends_in_skips() else None
        if signs or has_raised:
            signs = set(filter(self._stands, signs)) | ({GUARD} if has_raised else set())
        if trace:
            self._write_chosen(trace, segment)
        if signs:
            self._look_into(signs, self.tape.windows, segment)
        if is_chosen and not trace and not self.is_harmed:
            self._record(segment)
        if not self.is_harmed and (has_raised or self.tape.is_due() or self.wants_next_step() or segment.obstacle):
            self._snapshot()

    def end(self, error: BaseException | None) -> None:
        self._is_ending = True
        if self.adapter:
            self.adapter.end(error)
            if not self.is_harmed:
                self._snapshot()
            self.end_training()
            if self._unsearched:
                self._search_pipeline(*self._unsearched)

    def end_training(self) -> None:
        if self._last_skip and not self.is_harmed and STALL not in self._harmless:
            self._look_into({STALL}, *self._last_skip)

    @property
    def may_let_go(self) -> bool:
        return bool(self.steps) and not self.is_harmed and time.perf_counter() > self._next_letting_go

    def let_go(self) -> None:
        """Begins the tape anew, so that it holds nothing that the program has given up."""
        assert self.adapter
        started = time.perf_counter()
        self._snapshot()
        self.tape.clear()
        for key, value in self.adapter.state().items():
            self.tape.meet(key, value)
        self._next_letting_go = started + (time.perf_counter() - started) * _TIME_PER_LETTING_GO

    def finish(self) -> None:
        self._files.end(self._vitals.steps)

    def _stands(self, sign: Sign) -> bool:
        """The square of a norm can overflow while the weights are finite, and a weight can be infinite by design."""
        assert self.adapter
        if sign in self._harmless:
            return False
        if sign.kind != "weight":
            return True
        return bool(newly_bad(self.tape.windows[-1].state, {sign.subject: self.adapter.value_of(sign.subject)}))

    def _snapshot(self) -> None:
        """Also the only check of the variables that are not trained, such as an optimizer's own."""
        assert self.adapter
        started, window = time.perf_counter(), self.tape.windows[-1]
        state = self.adapter.state()
        if window.segments and (signs := newly_bad(window.state, state) - self._harmless):
            self._look_into(signs, self.tape.windows, None)
            started = time.perf_counter()
        self.tape.turn(state, started)
        if (size := size_of(state)) > self.tape.share:
            raise MemoryError(
                f"The variables take {size / MEGABYTE:,.0f} MB, and three snapshots of them do not fit in "
                f"{self._settings.memory_mb:,.0f} MB. Allow more with --memory-mb."
            )

    def _record(self, segment: Segment) -> None:
        assert self.adapter
        window, trace = self.tape.windows[-1], self.trace_for_chosen_step()
        replayer = self.adapter.replayer(window.state)
        try:
            for each in window.segments:
                run_again(replayer, each, trace if each is segment else None)
        except Exception as obstacle:  # The vitals go on, whatever went wrong with the replay.
            self.gap("not_replayed", f"The ops of a chosen step could not be measured: {obstacle}.")
        else:
            self._write_chosen(trace, segment)

    def _write_chosen(self, trace: Trace, segment: Segment) -> None:
        assert segment.step is not None
        later = sum(len(range(max(span.start, segment.step + 1), span.stop)) for span in self._chosen)
        trace.cache.shed(trace.cache.budget / (1 + min(later, 1000)))  # Later steps need room for their layers.
        self._recorded[segment.step] = self._writer.write(trace, segment)
        self._values_spent += sum(
            output.values.nbytes for node in trace.nodes for output in node.outputs if output.values is not None
        )

    def _look_into(self, signs: Collection[Sign], windows: list[Window], segment: Segment | None) -> None:
        was_looking, self.is_looking = self.is_looking, True
        self._go_back(signs, windows, segment)
        self.is_looking = was_looking

    def _go_back(self, signs: Collection[Sign], windows: list[Window], segment: Segment | None) -> None:
        assert self.adapter
        self._files.flush()
        last = segment or windows[-1].segments[-1]
        if last.obstacle and last.step in self._recorded:  # It was measured as it ran.
            self._conclude(signs, judge(self._files.directory), None)
            return
        try:
            last = segment or first_to_spoil(self.adapter, windows[-1], signs)
            if last.step in self._recorded:
                self._files.withdraw(self._recorded.pop(last.step))
            cache = ValueCache(self._settings.values_mb * MEGABYTE - self._values_spent)
            replayed = replay_failure(self.adapter, windows, last, cache, max(self._recorded, default=-1) + 1)
        except UnreplayableError as obstacle:
            self._give_up(signs, last, f"It cannot be run again: {obstacle}.", None)
        except Exception as error:  # The harm stands, whatever went wrong with the replay.
            self._give_up(
                signs, last, f"Running it again failed: {type(error).__name__}: {str(error).rstrip('.')}.", None
            )
        else:
            # A gradient may have lain bad in an accumulator for some steps.
            if segment and (earlier := newly_bad(windows[-1].state, replayed.before) - self._harmless):
                self._look_into(earlier, windows, None)
            if not self.is_harmed:
                self._judge(signs, replayed)

    def _judge(self, signs: Collection[Sign], replayed: Replayed) -> None:
        assert self.adapter
        trace, segment = replayed.traces[-1]
        runs = [self._writer.write(*each) for each in replayed.traces]
        verdict = judge(self._files.directory)
        if verdict.kind == "input" and self._settings.keep_going and not self._is_ending:
            self._unsearched = trace, segment, runs[-1]  # To read the dataset now would change what the program gets.
        elif verdict.kind == "input" and (rewritten := self._search_pipeline(trace, segment, runs[-1])):
            runs[-1], verdict = rewritten, judge(self._files.directory)
        if self._conclude(signs, verdict, replayed.before):
            return
        if unexplained := [each for each in signs if each.kind in ("loss", "weight") or not replayed.shows(each)]:
            reason = "Run again, it does not fail: it depends on random numbers, or on the order of sums on a device."
            self._give_up(unexplained, segment, reason, replayed.before)
        if not self.is_harmed:
            self._unsearched = None
            for run in runs:
                self._files.withdraw(run)

    def _search_pipeline(self, trace: Trace, segment: Segment, run: RunFiles) -> RunFiles | None:
        assert self.adapter
        if not self.adapter.trace_pipeline(trace):
            return None
        self._files.withdraw(run)
        return self._writer.write(trace, segment)

    def _conclude(self, signs: Collection[Sign], verdict: Verdict, last_good: State | None) -> bool:
        """The last run of any dump looks as if a guard had ended it, and a first skip like a stall."""
        is_harm = verdict.kind not in (None, "unknown") and (
            verdict.harm_kind not in ("guard", "stall")
            or any(sign.kind not in ("result", "variable") for sign in signs)
        )
        if is_harm and verdict.is_by_design:  # The least of some masked logits, say.
            is_harm = any(sign.is_certain for sign in signs)
        if is_harm:
            self._declare_harm(verdict.story, last_good)
        else:
            self._harmless |= {sign for sign in signs if sign != GUARD}
        return is_harm

    def _give_up(self, signs: Collection[Sign], segment: Segment, reason: str, last_good: State | None) -> None:
        assert self.adapter
        sign = min(signs, key=lambda sign: (not sign.is_certain, list(_SYMPTOMS).index(sign.kind), str(sign.subject)))
        name = self.adapter.name_of(sign.subject) if sign.kind in ("weight", "variable") else None
        symptom = _SYMPTOMS[sign.kind].format(name=name, bad="NaN" if sign.is_nan else "infinite")
        when = f"Before step {self.steps}" if segment.step is None else f"In step {segment.step}"
        message = f"{when} {symptom}. {reason} {self.adapter.other_way(segment.step)}"
        self.gap("not_replayed", message)
        self._harmless |= set(signs)
        if sign.is_certain and sign != GUARD:
            self._declare_harm(message, last_good)

    def _declare_harm(self, story: str, last_good: State | None) -> None:
        assert self.adapter
        self.is_harmed, self.story = True, story
        state = last_good or self.tape.windows[-1].state
        self.tape.clear()
        self._last_skip = None
        try:
            self.advice += self.adapter.save_weights(state, self._files.directory / self._files.last_good)
        except Exception as error:  # It runs code of the program's own. The verdict stands without it.
            self.advice += [f"The last good weights could not be saved: {type(error).__name__}: {error}"]
        if self._settings.keep_going and not self._is_ending:
            say("\n".join(["", f"dumpdb: {story}", *self.advice, "The program goes on."]))
