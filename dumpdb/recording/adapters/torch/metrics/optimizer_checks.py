"""Checks an optimizer like Adam for gradients near its epsilon, and for float16 state that underflows."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from dumpdb.recording.adapter import MetricKey, Observation, Sink
from dumpdb.recording.adapters.adam_settings import AdamSettings, Gradient, epsilon_metrics
from dumpdb.recording.adapters.float16_state import FIRST_STEP_OF_UNDERFLOW, is_float16_moment
from dumpdb.recording.adapters.torch.metrics.step_metrics import MetricCollector
from dumpdb.recording.adapters.torch.model.sharding import local_part
from dumpdb.recording.adapters.torch.model.variables import Variables
from dumpdb.recording.adapters.torch.tensors.device_reads import DeviceReads
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain


def gradients_over_epsilon(
    sink: Sink, name: str, optimizer: object, variables: Variables, metrics: MetricCollector
) -> dict[MetricKey, float]:
    """Returns the `epsilon_metrics` of a PyTorch or Keras optimizer, from the norms that the step has measured."""
    gradients = []
    for settings, tensors in _groups_of(optimizer):
        sink.on_observation(settings.observation(name))
        for tensor in tensors:
            if (variable := variables.get(tensor)) and variable in metrics.gradients:
                norm = metrics.gradients[variable] / (metrics.numbers.scale or 1)
                gradients.append(Gradient(variable.name, tuple(tensor.shape), norm, settings.epsilon))
    return epsilon_metrics(name, gradients)


def check_underflow(sink: Sink, name: str, optimizer: object, reads: DeviceReads) -> None:
    """Reports the share of a float16 second moment that is 0, of the elements whose first moment or gradient is not."""
    if not isinstance(optimizer, Optimizer) or sink.steps < FIRST_STEP_OF_UNDERFLOW:
        return
    counts = []
    for parameter, state in list(optimizer.state.items()):
        if not (isinstance(state, dict) and isinstance(parameter, Tensor)):
            continue
        moment = next((value for key, value in state.items() if is_float16_moment(key, value)), None)
        moving = state.get("exp_avg", parameter.grad)
        if moment is not None and moving is not None and moment.shape == moving.shape:
            moment, moving = local_part(moment), local_part(moving)
            if is_plain(moment) and is_plain(moving):
                is_moving = moving != 0
                counts.append(torch.stack([(is_moving & (moment == 0)).count_nonzero(), is_moving.count_nonzero()]))

    def report(totals: list[float]) -> None:
        if totals[0]:
            sink.on_observation(Observation(name, "state_underflow", totals[0] / totals[1]))

    if counts:
        reads.add(torch.stack([count.to(counts[0].device) for count in counts]).sum(0).float(), report)


def _groups_of(optimizer: object) -> Iterator[tuple[AdamSettings, list[Tensor]]]:
    if isinstance(optimizer, Optimizer):
        groups = [(AdamSettings.of(group), group["params"]) for group in optimizer.param_groups]
    else:
        trained = getattr(optimizer, "_trainable_variables", ())
        groups = [(AdamSettings.of(vars(optimizer)), [variable.value for variable in trained])]
    yield from ((settings, tensors) for settings, tensors in groups if settings)
