"""`dumpdb.restore`, which puts the last good state of a recording into a program's objects."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from dumpdb.errors import DumpdbWarning, InputError
from dumpdb.formats.recorded import layout
from dumpdb.recording.saved_step import files
from dumpdb.recording.saved_step.variables import VariableLoader
from dumpdb.recording.session.import_hook import FRAMEWORKS
from dumpdb.recording.step_contents import SavedStep, Step
from dumpdb.recording.trace.journal_writer import PATTERN, JournalWriter, events_in


@dataclass(frozen=True)
class ResumePoint:
    """Where in the training a restored state is. All counts begin at 0, and one that is not known is None.

    Attributes:
        step: The step that comes next. It is the program's own count if it has one, which goes on across resumes.
        epoch: That step's epoch.
        batch: The number of its first batch within the epoch.
        failing_step: The step that failed. It is `step`, unless the state had to be taken from an earlier one.
        failing_epoch: The epoch of the batch on which it failed.
        failing_batch: The number of that batch within its epoch.
    """

    step: int
    epoch: int | None
    batch: int | None
    failing_step: int
    failing_epoch: int | None
    failing_batch: int | None
    _rewound: Callable[[Iterable[Any], int], Iterator[Any]] = field(repr=False, compare=False)

    def remaining_batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yields the batches that are left in the epoch, without the failing one.

        A DataLoader is shuffled as it was in the job. The earlier batches are loaded too, and dropped.
        """
        if self.batch is None:
            raise InputError("The recorder saw no loader in that step. Resume by `step` and `failing_step` instead.")
        for number, batch in enumerate(self._rewound(loader, self.batch), self.batch):
            if (self.epoch, number) != (self.failing_epoch, self.failing_batch):
                yield batch


def restore(recording: Any, *objects: Any, step: int | None = None) -> ResumePoint:
    """Puts the last good state of a recording into a model, its optimizer, its scheduler and its loss scaler.

    That is the state before the step that spoiled the job. The global random number generators are restored too, and
    gradients are cleared. Hyperparameters stay as the program has set them. What cannot be matched gives a warning.

        point = dumpdb.restore("dumps/train", model, optimizer, scheduler)
        for batch in point.remaining_batches(loader):
            train_step(batch)

    Args:
        recording: The recording's directory, or the object that `dumpdb.record` returned.
        objects: Modules, Keras models, optimizers, schedulers, loss scalers, and variables or lists of them.
        step: The failing step whose state to take, if the recording has saved several.

    Returns:
        The step and the position in the data from which to go on.
    """
    directory = Path(os.fspath(getattr(recording, "directory", recording)))
    if not objects:
        raise InputError("Name what to restore, as in dumpdb.restore(recording, model, optimizer).")
    candidates = _saved_steps(directory)
    if not candidates:
        raise InputError(f"{directory} holds no saved step. A recording has one after an incident in a training step.")
    framework = files.read(candidates[0])["framework"]
    if framework not in FRAMEWORKS or framework not in sys.modules:
        raise InputError(f"{directory} was recorded with {framework}, which this program has not imported.")
    loading = import_module(f"dumpdb.recording.adapters.{framework}.saved_step.restoring")
    saved = _chosen(candidates, step, loading.own_rank(), directory)
    variables = VariableLoader(saved["state"], is_replay=False)
    caveats = loading.restore(saved, _flattened(objects), variables, sys._getframe(1))
    if not variables.loaded:
        raise InputError(f"No variable that {directory} has saved fits these objects. Pass the model that was trained.")
    if sentences := [*variables.sentences(), *caveats, *saved["state"]["caveats"]]:
        warnings.warn(" ".join(sentences), DumpdbWarning, stacklevel=2)
    first, failing = saved["steps"][0], saved["steps"][-1]
    return ResumePoint(
        _count_of(first["position"]),
        *_data_position(first, is_start=True),
        _count_of(failing["position"]),
        *_data_position(failing, is_start=False),
        lambda loader, count: loading.rewound(saved, loader, count),
    )


def _data_position(step: Step, is_start: bool) -> tuple[int | None, int | None]:
    """Returns the epoch and the batch at which a step starts, or else on which it failed. It may take several."""
    shown = step["position"]["epoch"], step["position"]["batch"]
    loaded = [(batch["epoch"], batch["number"]) for batch in step["inputs"]["batches"]]
    return loaded[0] if loaded and (shown[1] is None or (is_start and shown in loaded)) else shown


def _count_of(position: Any) -> int:
    return int(max(position["step"], position["global_step"] or 0))


def _flattened(objects: Sequence[Any]) -> list[Any]:
    return [part for item in objects for part in (_flattened(item) if isinstance(item, list | tuple) else [item])]


def _saved_steps(directory: Path) -> list[Path]:
    """Returns the saved steps of a recording: those of incidents that spoiled the job first, and the latest first."""
    if not directory.is_dir():
        raise InputError(f"{directory} is no directory. Name the directory of a recording, such as dumps/train.")
    found = []
    for journal in directory.glob(PATTERN):
        incidents = {facts["number"]: facts for event, facts in events_in(journal) if event == "incident"}
        for number, facts in incidents.items():
            if (path := directory / layout.saved_step_file(journal.name.partition(".")[0], number)).exists():
                found.append((bool(facts["variable"] or facts["halt"]), facts["timestamp"], path))
    return [path for _, _, path in sorted(found, reverse=True)]


def _chosen(candidates: Sequence[Path], step: int | None, rank: int | None, directory: Path) -> SavedStep:
    """Returns the first good saved step, from this rank's own files if it has any. A shard fits only its own rank."""
    own = [path for path in candidates if JournalWriter(path, -1).worker == rank]
    steps = []
    for path in own or candidates:
        saved = files.read(path)
        steps.append(_count_of(saved["steps"][-1]["position"]))
        if saved["state"]["is_sharded"] and (saved["program"]["rank"] or {}).get("RANK") != rank:
            continue
        if saved["is_good"] and step in (None, steps[-1]):
            return saved
    if step is not None and step not in steps:
        raise InputError(f"{directory} has not saved step {step}. It has: {', '.join(map(str, sorted(set(steps))))}.")
    if saved["state"]["is_sharded"] and not own:
        raise InputError(
            f"{directory} holds the shards of a model. Restore it on the same ranks, sharded the same way."
        )
    raise InputError(
        f"The state that {directory} has saved was bad before its step. Resume from an earlier checkpoint."
    )
