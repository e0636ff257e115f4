"""Builds the PyTorch adapter from its parts. The protocol `Adapter` documents its methods."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from dumpdb.recording.adapter import Adapter, Isolation, NonFinite, SharedStore, Sink, Snapshot
from dumpdb.recording.adapters.torch import process_group
from dumpdb.recording.adapters.torch.capture.calls import CallHandler
from dumpdb.recording.adapters.torch.capture.cuda_graphs import CudaGraphs
from dumpdb.recording.adapters.torch.capture.entry_recorder import EntryRecorder
from dumpdb.recording.adapters.torch.capture.steps import StepTracker
from dumpdb.recording.adapters.torch.capture.torch_hooks import TorchHooks
from dumpdb.recording.adapters.torch.metrics.activation_stats import ActivationProbe
from dumpdb.recording.adapters.torch.model.model_names import ModelNames
from dumpdb.recording.adapters.torch.model.running_averages import RunningAverages
from dumpdb.recording.adapters.torch.model.variables import Variables
from dumpdb.recording.adapters.torch.replay import fork_support
from dumpdb.recording.adapters.torch.replay.device_failure import HostReplayer, is_device_failure
from dumpdb.recording.adapters.torch.replay.partial_replayer import PartialReplayer
from dumpdb.recording.adapters.torch.replay.replayer import TorchReplayer
from dumpdb.recording.adapters.torch.saved_step.source import TorchStepSource
from dumpdb.recording.adapters.torch.segments.entries import CallEntry
from dumpdb.recording.adapters.torch.segments.program_rngs import ProgramRngs
from dumpdb.recording.adapters.torch.segments.segment_builder import SegmentHistory
from dumpdb.recording.adapters.torch.state import weights
from dumpdb.recording.adapters.torch.state.program_state import ProgramState
from dumpdb.recording.adapters.torch.state.snapshots import TorchSnapshot, as_torch_snapshot
from dumpdb.recording.adapters.torch.tensors import numpy_conversion, tensor_checks
from dumpdb.recording.adapters.torch.tensors.device_reads import DeviceReads
from dumpdb.recording.adapters.torch.tensors.host_copies import wait_for_copies
from dumpdb.recording.errors import FatalError, UnreplayableError
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.other_threads import OtherThreads
from dumpdb.recording.metrics.nan_errors import is_about_a_bad_value
from dumpdb.recording.trace.ops import Trace

_UNSEEN_WRITE = "a module has spoiled `{}` through `.data`, and the recorder took that for frozen and kept no copy"
_NOT_SPILLED = (
    "`{}` was spoiled before it could be kept, as by a fault in the update itself. "
    "A --memory-mb of three times the weights and the optimizer's state allows a replay with the update"
)


def create(sink: Sink, guard: HookGuard) -> Adapter:
    """Returns the adapter. The recorder's core looks this function up by name."""
    return TorchAdapter(sink, guard)


class TorchAdapter:
    """Implements `Adapter` for PyTorch, and for Keras on the PyTorch backend."""

    framework = "torch"
    host_device = "cpu"

    def __init__(self, sink: Sink, guard: HookGuard) -> None:
        self.sink = sink
        self._guard = guard
        self._generators: ProgramRngs | None = ProgramRngs()  # None in a forked process.
        self._has_device_failed = False

        self.models = ModelNames()
        self.variables = Variables(sink, self.models)
        history = SegmentHistory(most_copied_bytes=sink.memory_limit / 2)
        self.state = ProgramState(sink, self.variables, self.models, history, RunningAverages(self.variables))

        reads = DeviceReads()
        probe = ActivationProbe(self.models, guard, reads)
        self.steps = StepTracker(sink, self.state, probe, reads)
        self.entry_recorder = EntryRecorder(self.steps, self.variables, self.models, self.state)
        self.other_threads = OtherThreads(sink, guard, tensor_checks.scalar_of)
        self.calls = calls = CallHandler(sink, self.steps, self.entry_recorder, probe)
        self.loaders = calls.loaders
        graphs = CudaGraphs(sink, self.steps, self.entry_recorder)
        self.hooks = TorchHooks(guard, calls, probe, self.other_threads, graphs)
        self.step_source = TorchStepSource(self.state, self.steps.starts)
        guard.is_error_of_the_job = self._note_device_failure

    def attach(self) -> None:
        self.hooks.attach()
        self.steps.counts.attach(self.hooks.patches)
        self.steps.starts.attach(self.hooks.patches)

    def detach(self) -> None:
        self.hooks.detach()

    def end(self, error: BaseException | None) -> None:
        self.detach()
        has_rejected_bad_value = (
            self.entry_recorder.has_failed_on_bad_input or self.steps.scalar_reads.has_bad_loss_candidates
        )
        has_device_failed = self._note_device_failure(error) or self._has_device_failed
        self._note_fatal_error(error, has_device_failed)
        if has_device_failed:
            self.steps.close_on_failed_device()
        else:
            self.steps.close(isinstance(error, Exception) and (has_rejected_bad_value or is_about_a_bad_value(error)))
            self.steps.metrics.reads.fetch()

    def check_state(self) -> dict[str, NonFinite]:
        return self.state.last_check if self._has_device_failed else self.state.check()

    def name_of(self, key: str) -> str:
        return self.variables.name_of(key)

    def snapshot(self) -> TorchSnapshot:
        return TorchSnapshot() if self._has_device_failed else self.state.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self.state.restore(as_torch_snapshot(snapshot))

    def save_weights(self, snapshot: Snapshot, stem: Path) -> list[str]:
        return weights.save(as_torch_snapshot(snapshot), stem, self.state)

    def isolation(self) -> Isolation:
        if self.variables.sharding.replays_together:
            return Isolation.TOGETHER
        can_fork = fork_support.can_fork(tensor for tensor, _ in self.variables.items())
        return Isolation.FORK if can_fork else Isolation.IMPOSSIBLE

    def before_fork(self) -> Callable[[], None]:
        set_threads = fork_support.before_fork()

        def in_fork() -> None:
            set_threads()
            self._generators = None  # The random numbers that a fork draws do not affect the job.

        return in_fork

    def replayer(self, snapshot: Snapshot) -> TorchReplayer:
        start = as_torch_snapshot(snapshot)
        replayer_type: type[TorchReplayer]
        if self._has_device_failed:
            if start.is_partial:
                raise UnreplayableError("the weights were on the device, which has failed")
            replayer_type = HostReplayer
        else:
            if lost := self.state.snapshots.lost_variables(start):
                reason = _UNSEEN_WRITE if lost[0].is_constant else _NOT_SPILLED
                raise UnreplayableError(reason.format(lost[0].name))
            replayer_type = PartialReplayer if start.is_partial else TorchReplayer
        return replayer_type(start, self.state, self.sink.spill_directory, self._generators)

    def elements_of(self, tensor: Tensor) -> NDArray[Any] | None:
        wait_for_copies()
        return numpy_conversion.elements_of(tensor)

    def fallback_advice(self, step: int | None) -> str:
        tool = "A forward hook that tests each module's output" if step is None else "torch.autograd.detect_anomaly"
        return f"{tool} may show the place."

    def trace_input_pipeline(self, trace: Trace, program_has_ended: bool) -> bool:
        return False

    def shared_store(self) -> SharedStore | None:
        is_shared = process_group.has_peers() and process_group.is_store_reachable()
        return process_group.ProcessGroupStore() if is_shared else None

    def _note_fatal_error(self, error: BaseException | None, has_device_failed: bool) -> None:
        """Notes on the open segment the error that ended the program, if its last call may have led to that error.

        Ranks that can only replay together do not replay an error, since the other ranks may not have it.
        """
        segment = self.steps.builder.segment
        last_call = next((entry for entry in reversed(segment.entries) if isinstance(entry, CallEntry)), None)
        fatal_error = FatalError.of(error, is_in_step=self.steps.has_graph)
        if not (last_call and fatal_error) or self.variables.sharding.replays_together:
            return
        is_test = not (last_call.module_states or last_call.needs_gradients)  # A single op, which may be a comparison.
        if has_device_failed or last_call.has_raised or (is_test and fatal_error.was_raised_at(last_call.stack)):
            segment.fatal_error = fatal_error

    def _note_device_failure(self, error: BaseException | None) -> bool:
        """Returns whether an error means that a device has failed, and if so switches the hooks off.

        The program gets the same error when it next uses that device.
        """
        if is_failure := is_device_failure(error):
            self._has_device_failed = True
            self._guard.is_open = False
        return is_failure
