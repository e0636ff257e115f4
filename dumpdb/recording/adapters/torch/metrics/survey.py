"""Runs a *survey*: the checks of activations, weights, optimizers and replicas that only a few steps get."""

from collections.abc import Iterable

import torch

from dumpdb.recording.adapter import MetricKey, Observation, Segment, Sink
from dumpdb.recording.adapters.float16_state import float16_state_metrics
from dumpdb.recording.adapters.torch.metrics import batch_checks, optimizer_checks
from dumpdb.recording.adapters.torch.metrics.activation_stats import ActivationProbe
from dumpdb.recording.adapters.torch.metrics.module_settings import ModuleSettings
from dumpdb.recording.adapters.torch.metrics.step_metrics import MetricCollector
from dumpdb.recording.adapters.torch.model.variables import Variable
from dumpdb.recording.adapters.torch.process_group import has_peers
from dumpdb.recording.adapters.torch.state.program_state import ProgramState
from dumpdb.recording.metrics.activation_stats import survey_metrics


class Surveyor:
    """Returns the metrics of a survey step, and reports its observations."""

    def __init__(self, sink: Sink, state: ProgramState, probe: ActivationProbe, metrics: MetricCollector) -> None:
        self.module_settings = ModuleSettings(sink, state)
        self._sink = sink
        self._state = state
        self._probe = probe
        self._metrics = metrics
        self._compared_batches = 0

    def survey(
        self, segment: Segment, optimizers: list[tuple[str, object]], unconnected: Iterable[Variable]
    ) -> dict[MetricKey, float]:
        """Returns the metrics of a survey step.

        `optimizers` have stepped, and come with their names. `unconnected` are their variables with no gradient.
        """
        found = survey_metrics(self._probe.seen) | float16_state_metrics(optimizers)
        for variable in unconnected:
            if not variable.is_trained:
                measure = "left_out" if variable.layer in self._probe.layers_without_gradients else "unconnected"
                found[MetricKey(variable.name, measure, variable.layer)] = 1.0
        variables = self._state.variables
        with torch.no_grad():
            for name, optimizer in optimizers:
                found |= optimizer_checks.gradients_over_epsilon(self._sink, name, optimizer, variables, self._metrics)
                optimizer_checks.check_underflow(self._sink, name, optimizer, self._metrics.reads)
        self.module_settings.report_frozen()
        if has_peers():
            self._compare_with_peers(segment)
        return found

    def _compare_with_peers(self, segment: Segment) -> None:
        """Notes what `health` compares between ranks. Ranks that split a model rightly differ in their weights."""
        sharding = self._state.variables.sharding
        trained = next(iter(self._metrics.updates), None)
        if trained and not (sharding.replays_together or sharding.updates_together):
            self._sink.on_observation(Observation(trained.name, "replica", 1))
        # Under tensor parallelism all ranks have the same batch.
        splits_data = not sharding.replays_together or sharding.is_data_parallel
        if splits_data and self._compared_batches < batch_checks.COMPARED_SURVEYS:
            self._compared_batches += 1
            self._sink.on_observation(batch_checks.checksum_of_step(segment, self._sink.steps))
