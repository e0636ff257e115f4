"""Notices gradients that the program never clears or never applies, and reports them as observations."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from dumpdb.recording.adapter import Observation, Sink
from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.model.model_names import ModelNames
from dumpdb.recording.adapters.torch.model.variables import Variable
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict

_FIRST_REPORT = 5  # Backward passes. Each later report comes after twice as many.


class UnclearedGradients:
    """Counts the updates in a row for which a variable's gradient still held that of the update before."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._counts: dict[Variable, int] = {}  # Of the variables whose gradient was not seen to be cleared since.
        # The id and the version of each gradient before a step's first backward pass.
        self._marks: dict[Variable, tuple[int, int | None]] = {}

    def mark(self, left: Mapping[Variable, Tensor]) -> None:
        """Takes the gradients that are there before a step's first backward pass."""
        self._marks = {
            variable: (id(gradient), private_api.version_of(gradient)) for variable, gradient in left.items()
        }

    def untouched(self, gradients: Mapping[Variable, Tensor]) -> list[Variable]:
        """Returns the variables whose gradient that pass has not added to. The program may assign theirs later."""
        marks, self._marks = self._marks, {}
        return [
            variable
            for variable, mark in marks.items()
            if variable not in gradients
            or mark == (id(gradients[variable]), private_api.version_of(gradients[variable]))
        ]

    def discard(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            self._counts.pop(variable, None)

    def on_left_norms(self, left: Mapping[Variable, float]) -> None:
        """Takes the norms of the gradients that `mark` was given."""
        self._counts = {variable: count for variable, count in self._counts.items() if left.get(variable)}

    def forget(self) -> None:
        """Notes that the program may have cleared or replaced any gradient."""
        self._counts = {}

    def after_update(self, variables: Collection[Variable]) -> None:
        counts = self._counts
        if counts.keys().isdisjoint(variables):  # The usual case.
            counts.update(dict.fromkeys(variables, 0))
            return
        for variable in variables:
            counts[variable] = counts.get(variable, -1) + 1
        worst = max(variables, key=counts.__getitem__)
        self._sink.on_observation(Observation(_subject_of(worst), "uncleared_gradient", counts[worst], worst.layer))


class UnusedGradients:
    """Counts the backward passes that give a gradient to a parameter which has never changed, and finds out why."""

    def __init__(self, sink: Sink, models: ModelNames) -> None:
        self._sink = sink
        self._models = models
        # For each optimizer: None until it steps, and then whether it has ever had a gradient to apply.
        self._optimizers: WeakIdDict[tuple[bool | None]] = WeakIdDict()
        self._counts: Counter[Variable] = Counter()
        self._marks: WeakIdDict[tuple[int | None, int]] = WeakIdDict()  # Of each tensor, at its first gradient.
        self._reported: dict[Observation, Variable] = {}

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.put(optimizer, (None,))

    def on_step(self, optimizer: Optimizer, has_gradients: bool) -> None:
        (had_gradients,) = self._optimizers.get(optimizer) or (None,)
        if not had_gradients:
            self._optimizers.put(optimizer, (has_gradients,))

    def after_backward(self, variables: Iterable[Variable]) -> None:
        """Takes the variables that have a gradient, and reports the first of each kind whose count has doubled."""
        if not (untrained := [variable for variable in variables if not variable.is_trained]):
            return
        self._counts.update(untrained)
        due = []
        for variable in untrained:
            reports, remainder = divmod(count := self._counts[variable], _FIRST_REPORT)
            if count == 1 and (tensor := variable.tensor()) is not None:
                self._marks.put(tensor, _mark_of(tensor))
            elif not remainder and reports.bit_count() == 1:
                due.append(variable)
        if due:
            self._report(due)

    def withdraw_trained(self) -> None:
        """Withdraws the observations of variables that have been updated after all."""
        for observation, variable in list(self._reported.items()):
            if variable.is_trained:
                self._sink.on_observation(observation)
                del self._reported[observation]

    def _report(self, variables: list[Variable]) -> None:
        self._counts = Counter({known: count for known, count in self._counts.items() if known.tensor() is not None})
        self._marks.sweep()
        holders = {id(tensor): optimizer for optimizer, _ in self._optimizers.items() for tensor in _held_by(optimizer)}
        measures: set[str] = set()
        for variable in variables:
            tensor = variable.tensor()
            if not isinstance(tensor, Parameter) or self._marks.get(tensor) != _mark_of(tensor):
                continue  # It is an input, or has been written in a way that the recorder did not see.
            measure, optimizer = self._explain(tensor, holders.get(id(tensor)))
            if measure and measure not in measures:
                measures.add(measure)
                name = optimizer and type(optimizer).__name__
                observation = Observation(_subject_of(variable), measure, self._counts[variable], variable.layer, name)
                self._sink.on_observation(observation)
                self._reported[observation._replace(value=0)] = variable

    def _explain(self, parameter: Tensor, holder: Optimizer | None) -> tuple[str | None, Optimizer | None]:
        """Returns the measure for a parameter that is never updated, and the optimizer that is at fault."""
        working = [optimizer for optimizer, (has_had_gradients,) in self._optimizers.items() if has_had_gradients]
        if holder and self._optimizers.get(holder) != (None,):
            return "cleared_before_step", holder
        if holder:
            trained = (tensor for optimizer in working for tensor in _held_by(optimizer))
            trains_only_inputs = working and not any(map(self._models.known_name_of, trained))  # Adversarial inputs.
            return None if trains_only_inputs else "idle_optimizer", holder
        for optimizer, (has_had_gradients,) in self._optimizers.items():
            if has_had_gradients is False and (not working or _holds_same_shape(optimizer, parameter)):
                return "wrong_parameters", optimizer
            if has_had_gradients and self._holds_predecessor(optimizer, parameter):
                return "wrong_parameters", optimizer
        return "not_in_optimizer", None

    def _holds_predecessor(self, optimizer: Optimizer, parameter: Tensor) -> bool:
        """Whether an optimizer holds a weight like this one that is in no model, as after a head is replaced."""
        return parameter.ndim > 1 and any(
            held.shape[1:] == parameter.shape[1:] and held.grad is None and not self._models.known_name_of(held)
            for held in _held_by(optimizer)
            if held.requires_grad and held not in optimizer.state
        )


def _held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return (tensor for group in groups for tensor in group["params"] if not is_lazy(tensor))


def _holds_same_shape(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Whether an optimizer holds a weight matrix of the same shape, as one that was made for a copy does."""
    return parameter.ndim > 1 and any(held.shape == parameter.shape for held in _held_by(optimizer))


def _subject_of(variable: Variable) -> str:
    """Returns a variable's name, with the `#2` that tells it from the same variable of an earlier model."""
    return variable.name + "".join(variable.key.partition("#")[1:])


def _mark_of(tensor: Tensor) -> tuple[int | None, int]:
    """Returns a value that changes when a tensor is written in place, or given new data."""
    return private_api.version_of(tensor), tensor.data_ptr()
