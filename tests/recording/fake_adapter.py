"""A framework of one weight, in NumPy, with an adapter.

It lets the recorder's core be tested by itself, and is the worked example of docs/adapters.md.
"""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dumpdb.recording.adapter import NORMS, RESULT, Isolation, MetricKey, NonFinite, Segment, StepMetrics
from dumpdb.recording.errors import Stopped
from dumpdb.recording.recorder import Recorder
from dumpdb.recording.settings import Settings
from dumpdb.recording.step_contents import Feed, LazyArray, SavedVariable, State, StepInputs
from dumpdb.recording.trace.journal_writer import JournalWriter
from dumpdb.recording.trace.ops import OpContext
from dumpdb.recording.trace.recording_writer import RecordingWriter
from tests import support

WEIGHT = "weight"
_KEYS = (MetricKey("loss", "loss"), *(MetricKey(WEIGHT, norm, variable=WEIGHT) for norm in NORMS))
_OPS = {"sqrt": np.sqrt, "log1p": np.log1p}


class Step(NamedTuple):
    """A training step whose loss is op(x) * weight.

    `update` is "apply", "skip", or "ignore" for one that does not use the gradient.
    """

    x: float
    op: str = "sqrt"
    update: str = "apply"


class Reading(NamedTuple):
    """The program reads sqrt(x) as a metric."""

    x: float


@np.errstate(all="ignore")
def run(entry, weight, trace=None):
    """Runs a Step or a Reading, and adds its ops to the trace if there is one.

    Returns the loss or the metric, the gradient and the new weight.
    """
    x = np.array([entry.x])
    op = getattr(entry, "op", "sqrt")
    gradient = _OPS[op](x)
    if trace:
        line = OpContext(stack=[(__file__, run.__wrapped__.__code__.co_firstlineno, "run")])
        made = trace.add(op, op, [(trace.add_external(x, "x"), x)], [gradient], line).outputs[0]
    if isinstance(entry, Reading):
        if trace:
            trace.mark_result(made, "metric")
        return gradient[0], None, weight
    new = {"apply": weight - 0.01 * gradient, "skip": weight, "ignore": weight * 0.99}[entry.update]
    if trace:
        trace.add_endpoint("loss", trace.add("mul", "mul", [(made, gradient)], [gradient * weight], line).outputs[0])
        if entry.update == "apply":
            update = OpContext(phase="update")
            value = trace.add("sub", "sub", [(made, gradient)], [new], update).outputs[0]
            inputs = [(trace.variable_output(WEIGHT, WEIGHT), None), (value, new)]
            trace.add("write", "write", inputs, context=update).writes = True
    return (gradient * weight)[0], gradient[0], new


class FakeSnapshot(NamedTuple):
    """A `Snapshot` of the one weight."""

    weight: np.ndarray
    nbytes: int = 8
    is_partial: bool = False

    def check(self):
        return {WEIGHT: NonFinite.of_array(self.weight)}


class FakeReplayer:
    """A `Replayer`. It keeps its own weight, and so never touches the program's."""

    def __init__(self, snapshot):
        self._state = snapshot

    def run(self, segment, trace=None):
        _, _, weight = run(segment.entries[0], self._state.weight, trace)
        self._state = FakeSnapshot(weight)

    def snapshot(self):
        return self._state


class FakeStepSource:
    """A `StepSource`. A step's one feed is its x."""

    def random_state(self):
        return None

    def rank(self):
        return None

    def feeds_of(self, segments):
        values = LazyArray.of(np.full(32, segments[-1].entries[0].x))
        return [Feed(name="x", consumer="sqrt", location=(), values=values, is_constant=False, rows=None)]

    def inputs_of(self, segments):
        return StepInputs(location=(), batches=[], feeds=[], draws={}, details={})

    def state_of(self, snapshot, segment):
        weight = SavedVariable(shape=(1,), values=LazyArray.of(snapshot.weight), is_constant=False, first=None)
        variables = {WEIGHT: weight}
        return State(variables=variables, details={}, objects=["model"], device="cpu", is_sharded=False, caveats=[])


class FakeAdapter:
    """An `Adapter` that is also the program. It has no hooks, and so needs no `attach` or `detach`."""

    framework = "torch"  # Its ops have PyTorch's names, so it needs no file of its own in sql/library/ops/.
    host_device = "cpu"
    step_source = FakeStepSource()

    def __init__(self, sink, isolation):
        self.weight = np.ones(1)
        self.on_replay = lambda: None  # A test may replace it, to count replays or to make them fail.
        self._sink = sink
        self._isolation = isolation

    def do(self, entry):
        """Runs a Step or a Reading, and hands it to the core as one segment, as a real adapter's hooks would."""
        before = self.weight
        value, gradient, self.weight = run(entry, before)
        if isinstance(entry, Reading):
            metrics = StepMetrics((MetricKey("metric", RESULT),), np.array([value]), evaluates=True)
        else:
            change = 0 if self.weight is before else self.weight[0] - before[0]
            metrics = StepMetrics(_KEYS, np.array([value, before[0] ** 2, gradient**2, change**2]))
        self._sink.on_segment(Segment([entry], trains=isinstance(entry, Step)), metrics)

    def end(self, error):
        pass

    def check_state(self):
        return {WEIGHT: NonFinite.of_array(self.weight)}

    def name_of(self, key):
        return key

    def snapshot(self):
        return FakeSnapshot(self.weight.copy())

    def restore(self, snapshot):
        self.weight = snapshot.weight

    def save_weights(self, snapshot, stem):
        np.save(stem, snapshot.weight)
        return ["Load them with NumPy."]

    def isolation(self):
        return self._isolation

    def before_fork(self):
        return lambda: None

    def replayer(self, snapshot):
        self.on_replay()
        return FakeReplayer(snapshot)

    def fallback_advice(self, step):
        return "Look for yourself."

    def trace_input_pipeline(self, trace, program_has_ended):
        return False

    def shared_store(self):
        return None


class Job:
    """A recorded job. It is also the recorder's listener, and asks SQL for an outcome only if it may be stopped."""

    def __init__(self, directory, isolation=Isolation.NOT_NEEDED, detectors=None, **settings):
        directory.mkdir(exist_ok=True)
        self.directory = directory
        self.reported_steps = []
        self.warnings = []
        self.was_stopped = False
        self._journal = JournalWriter.begin(directory, None)
        self._settings = Settings(**settings)
        self._writer = RecordingWriter(self._journal)
        options = {"detectors": detectors} if detectors else {}
        self.recorder = Recorder(
            lambda sink: FakeAdapter(sink, isolation), self._writer, self._settings, self, **options
        )
        self.adapter = self.recorder.adapter

    def do(self, *entries):
        """Runs entries until the recorder stops the job. A number stands for a plain Step."""
        self.was_stopped = True
        with suppress(Stopped):
            for entry in entries:
                self.adapter.do(entry if isinstance(entry, tuple) else Step(entry))
            self.was_stopped = False
        return self

    def end(self, error=None):
        self.recorder.end(error, program_has_ended=True)
        self._writer.end(self.recorder.steps, None)
        self._journal.close()
        return self

    @cached_property
    def db(self):
        return support.ingest(self.directory)

    def incidents(self, columns="step, trigger, outcome, repeats"):
        return support.rows(self.db, f"SELECT {columns} FROM incidents ORDER BY incident")

    def on_incident(self, recording, incident, loading_help):
        self.reported_steps.append(incident.step)
        if self._settings.keep_going:
            return None
        query = f"SELECT outcome FROM _core_incidents_with_facts() WHERE number = {incident.number}"
        return support.rows(support.ingest(self.directory), query)[0][0]

    def on_spike(self):
        pass

    def on_warning(self, message):
        self.warnings.append(message)

    def on_fault(self, error):
        raise error
