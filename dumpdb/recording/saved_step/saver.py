"""Saves the failing step of an incident: chooses where a replay has to begin, and keeps within the budget."""

import itertools
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from numpy.typing import NDArray

from dumpdb.recording.adapter import Adapter, NonFinite, Segment, Snapshot
from dumpdb.recording.replay.buffer import ReplayWindow
from dumpdb.recording.replay.traced_replay import state_before
from dumpdb.recording.saved_step import files
from dumpdb.recording.saved_step.feeds import FEWEST_COMPARED
from dumpdb.recording.saved_step.program import ProgramFacts
from dumpdb.recording.step_contents import Feed, SavedStep, Step, StepInputs

_EARLY_STEPS = 3  # Of each model. A feed that has the same values in these is a constant of the program.
_MOST_MODELS = 8
_MOST_STEPS_BACK = 64
_DIGEST_ELEMENTS = 16_384
_MOST_CONSTANT_BYTES = 16_000_000  # A larger constant is not saved.


class SaveRequest(NamedTuple):
    """Where to save a step, and on what terms."""

    path: Path
    trigger: str
    most_bytes: float
    has_data: bool  # Whether the batches may be saved.


class StepSaver:
    """Watches the first steps of a job, and saves a later one on request. Saving may happen in a forked process."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._program = ProgramFacts(adapter.step_source.random_state())
        self._first_trained: frozenset[str] | None = None  # The variables of the job's first step.
        self._has_optimizer = False
        # By the variables that they train: for each early step, the digests of the feeds at each place.
        self._early: dict[frozenset[str], dict[int | None, dict[Hashable, set[int]]]] = {}

    def note_step(self, segment: Segment) -> None:
        """Notes what is needed of the job's first steps. For a later step it does next to nothing."""
        self._has_optimizer |= segment.calls_optimizer
        if self._first_trained is None:
            self._first_trained = segment.trained
            self._program.read_sources()
        if segment.trained not in self._early:
            if len(self._early) == _MOST_MODELS:
                del self._early[next(iter(self._early))]
            self._early[segment.trained] = {}
        if len(early := self._early[segment.trained]) < _EARLY_STEPS:
            digests = early[segment.step] = {}
            for feed in self._adapter.step_source.feeds_of([segment]):
                digests.setdefault(_place_of(feed), set()).add(_digest(feed["values"].load()))

    def save(
        self,
        request: SaveRequest,
        bad_variables: Sequence[str],
        windows: Sequence[ReplayWindow],
        failing: Sequence[Segment],
        state: Snapshot | None,
    ) -> None:
        """Saves a step, unless it is larger than the request allows or is no training step.

        `failing` is the failing segment, after any earlier ones that computed its bad inputs. `state` is what the
        first of them began from. If that is not known, the steps since the last snapshot are saved too.
        """
        if failing[-1].step is None:  # An evaluation, which today's program would reach only after training.
            return
        segments, state = self._from_start(windows, failing, state)
        saved = self._described(request, segments, failing, state, bad_variables)
        if files.size_of(saved) <= request.most_bytes:
            files.write(request.path, saved)

    def _from_start(
        self, windows: Sequence[ReplayWindow], failing: Sequence[Segment], state: Snapshot | None
    ) -> tuple[list[Segment], Snapshot]:
        """Returns the segments from the one at which a replay begins to the failing one, and the state before them."""
        usable = windows if state else [window for window in windows if failing[-1] in window.segments]
        segments = [segment for window in usable for segment in window.segments]
        segments = segments[: segments.index(failing[-1]) + 1]
        if state is None:
            return segments, usable[0].snapshot
        first = segments.index(failing[0])
        if (start := self._start_of_iteration(segments[: first + 1])) == first:
            return segments[first:], state
        return segments[start:], state_before(self._adapter, windows, segments[start])

    def _start_of_iteration(self, segments: Sequence[Segment]) -> int:
        """Returns the position of the segment that begins the last one's iteration of the program's loop.

        Today's program begins with its first micro-batch, and with the first of several models that take turns.
        """
        start = len(segments) - 1
        earlier = [index for index, segment in enumerate(segments[:start]) if segment.trains][-_MOST_STEPS_BACK:]
        if self._first_trained and segments[start].trained and self._first_trained.isdisjoint(segments[start].trained):
            turns = (index for index in reversed(earlier) if segments[index].trained == self._first_trained)
            start = next(turns, start)
        for index in reversed([index for index in earlier if index < start]):
            is_accumulating = self._has_optimizer and not segments[index].calls_optimizer
            if not is_accumulating or segments[index].trained != segments[start].trained:
                break
            start = index
        return start

    def _described(
        self,
        request: SaveRequest,
        segments: Sequence[Segment],
        failing: Sequence[Segment],
        state: Snapshot,
        bad_variables: Sequence[str],
    ) -> SavedStep:
        source = self._adapter.step_source
        steps = []
        group: list[Segment] = []  # A training step, after the segments that computed its bad inputs.
        for segment in segments:
            if segment.trains or segment in failing:
                group.append(segment)
            if segment.trains or segment is failing[-1]:
                steps.append(self._step_of(group, request.has_data))
                group = []
        _drop_repeated_data(steps)
        first = next(segment for segment in segments if segment.trains or segment in failing)
        self._program.read_sources(path for step in steps for path, _, _ in step["inputs"]["location"])
        worst = state.check()
        names = {self._adapter.name_of(key) for trained in self._early for key in trained}
        return SavedStep(
            framework=self._adapter.framework,
            trigger=request.trigger,
            is_good=NonFinite.NAN not in worst.values() and not any(map(worst.get, bad_variables)),
            has_data=request.has_data,
            other_trained=sorted(names.difference(*(step["trained"] for step in steps))),
            program=self._program.described(request.path.parent, source.rank()),
            state=source.state_of(state, first),
            steps=steps,
        )

    def _step_of(self, group: Sequence[Segment], has_data: bool) -> Step:
        source = self._adapter.step_source
        last = group[-1]
        inputs: StepInputs = source.inputs_of(group)
        inputs["feeds"] = self._with_constants_marked(source.feeds_of(group), last)
        if not has_data:
            inputs["batches"], inputs["feeds"], inputs["draws"] = [], [], {}
        return Step(
            position={"step": last.step, "global_step": last.global_step, "epoch": last.epoch, "batch": last.batch},
            trained=sorted(map(self._adapter.name_of, last.trained)),
            inputs=inputs,
        )

    def _with_constants_marked(self, feeds: Sequence[Feed], segment: Segment) -> list[Feed]:
        """Marks the feeds that had the same values in the early steps, and leaves out those that no replay needs."""
        steps = [(step, found) for by_step in self._early.values() for step, found in by_step.items()]
        others = [found for step, found in steps if step != segment.step]
        for feed in feeds:
            seen = [found[_place_of(feed)] for found in others if _place_of(feed) in found]
            digest = _digest(feed["values"].load())
            feed["is_constant"] = all(digest in digests for digests in seen) if seen else not segment.step
        # A small constant is needed only so that today's is not taken for the data that the same op is given.
        places = {_place_of(feed) for feed in feeds if not feed["is_constant"]}
        return [
            feed
            for feed in feeds
            if not feed["is_constant"] or feed["values"].nbytes <= _MOST_CONSTANT_BYTES
            if feed["values"].size >= FEWEST_COMPARED or _place_of(feed) in places
        ]


def _drop_repeated_data(steps: Sequence[Step]) -> None:
    """Leaves each batch, and the noise behind a GAN's images, with the first of the steps that used it."""
    for earlier, step in itertools.pairwise(steps):
        if earlier["trained"] != step["trained"]:
            used = set(map(_identity_of, earlier["inputs"]["feeds"]))
            step["inputs"]["feeds"] = [feed for feed in step["inputs"]["feeds"] if _identity_of(feed) not in used]
    seen: set[Hashable] = set()
    for step in steps:
        by_key = {(batch["loader"], batch["epoch"], batch["number"]): batch for batch in step["inputs"]["batches"]}
        step["inputs"]["batches"] = [batch for key, batch in by_key.items() if key not in seen]
        seen.update(by_key)


def _identity_of(feed: Feed) -> Hashable:
    return _place_of(feed), _digest(feed["values"].load())


def _place_of(feed: Feed) -> Hashable:
    return feed["consumer"], tuple(feed["location"])


def _digest(array: NDArray[Any]) -> int:
    """Returns a hash of an array's shape and of an even sample of its elements."""
    sample = array.flat[:: 1 + array.size // _DIGEST_ELEMENTS]
    content = repr(sample.tolist()).encode() if array.dtype.kind == "O" else sample.tobytes()
    return xxhash.xxh3_64_intdigest(repr(array.shape).encode() + content)
