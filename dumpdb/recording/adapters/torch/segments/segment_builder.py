"""Builds a segment: its entries, and copies of the tensors that they take from outside, so that it can be replayed."""

from collections import deque
from collections.abc import Container, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dumpdb.recording.adapter import Segment
from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.segments.batch_content import UnusedBatches
from dumpdb.recording.adapters.torch.segments.data_origins import DataOrigin
from dumpdb.recording.adapters.torch.segments.entries import CallEntry, Entry, EscapedTensor, Marker, TensorSlot
from dumpdb.recording.adapters.torch.segments.loaded_batch import LoadedBatch
from dumpdb.recording.adapters.torch.segments.segment_data import LoadedData
from dumpdb.recording.adapters.torch.tensors.host_copies import copy_to_host, wait_for_copies
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_freed, is_plain, size_of
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict

_ENTRY_BYTES = 1000  # An estimate of the memory that an entry's objects take.
_ALWAYS_COPIED_BYTES = 1_000_000  # A larger tensor is copied again only when its version counter has changed.
_RECENT_SEGMENTS = 8
_uses_data = attrgetter("uses_data")
_UNSEEN_PRODUCER = "a gradient passes through a tensor that the recorder did not see being computed"


class SegmentHistory:
    """What is remembered from one segment to the next: the recent builders, and facts about tensors."""

    def __init__(self, most_copied_bytes: float) -> None:
        self.most_copied_bytes = most_copied_bytes  # A larger tensor is kept itself, and trusted not to change.
        self.builders: deque[SegmentBuilder] = deque(maxlen=_RECENT_SEGMENTS)  # The latest first.
        self.copies: WeakIdDict[tuple[int, Tensor]] = WeakIdDict()  # Of large inputs, each with its version.
        self.origins: WeakIdDict[DataOrigin] = WeakIdDict()
        self.uses_data: WeakIdDict[bool] = WeakIdDict()  # For scalars and gradients that outlast their slots.
        self.unused_batches = UnusedBatches(most_copied_bytes)
        self.closed_count = 0
        self.set_up = SegmentBuilder(self)  # The ops that made a bad value before training began.

    def has(self, tensor: Tensor) -> bool:
        """Returns whether a recent segment computed a tensor, or an op before training used or computed it."""
        return self.set_up.has(tensor) or any(builder.output_slot_of(tensor) for builder in self.builders)

    def wait_for_inputs(self, segments: Container[Segment]) -> None:
        """Waits until the segments' copies of their inputs are on the host. Those of older segments already are."""
        if any(builder.segment in segments and not builder.data.is_on_host for builder in self.builders):
            wait_for_copies()


class SegmentBuilder:
    """Collects the entries of one segment, and knows the slot of each tensor that they use."""

    def __init__(self, history: SegmentHistory) -> None:
        self.segment = Segment()
        self.origin: LoadedBatch | None = None  # The latest batch.
        self.bad_origin: LoadedBatch | None = None  # The first batch whose loss or gradient is bad.
        self._history = history
        self.data = LoadedData(self.segment.given)
        self._slots: WeakIdDict[TensorSlot] = WeakIdDict()
        self.slot_of = self._slots.get  # Returns a tensor's slot, or None.
        # Each module or optimizer's state, with what was last saved of it, by its id.
        self.saved_states: dict[int, tuple[object, Any]] = {}
        # For each input from outside that has a graph: the builder of the segment that computed it, if known.
        self._producers: dict[TensorSlot, SegmentBuilder | None] = {}

    def has(self, tensor: Tensor) -> bool:
        """Returns whether this segment has used or computed a tensor."""
        return self._slots.get(tensor) is not None

    def belongs_to_step(self, tensor: Tensor) -> bool:
        """Returns whether this segment has used or computed a tensor, or the tensor is part of a batch."""
        return self.has(tensor) or bool((origin := self._history.origins.get(tensor)) and origin.is_in_step)

    def saved_state_of(self, owner: object) -> Any:
        """Returns what this segment or a recent one has last put into `saved_states` for an object, or None."""
        for builder in (self, *self._history.builders):
            if found := builder.saved_states.get(id(owner)):
                return found[1]
        return None

    def output_slot_of(self, tensor: Tensor) -> TensorSlot | None:
        """Returns a tensor's slot if this segment computed the tensor, and otherwise None."""
        slot = self._slots.get(tensor)
        return slot if slot in self.segment.made else None

    def find(self, tensor: Tensor) -> TensorSlot | None:
        """Returns the slot under which this segment or a recent one computed a tensor."""
        return next(filter(None, (builder.output_slot_of(tensor) for builder in (self, *self._history.builders))), None)

    def computed_tensors(self) -> list[Tensor]:
        """Returns the tensors that this segment computed and that still exist."""
        return [tensor for tensor, slot in self._slots.items() if slot in self.segment.made]

    def forget(self, tensor: Tensor) -> None:
        """Drops a tensor's slot, so that its next use takes it as a new input."""
        self._slots.drop(tensor)

    def add_input(self, tensor: Tensor, inputs: list[TensorSlot]) -> TensorSlot:
        """Appends a tensor's slot to `inputs` and returns it. A tensor from outside gets a slot, and is copied."""
        slot = self._slots.get(tensor) or self._new_input_slot(tensor)
        inputs.append(slot)
        return slot

    def add(self, entry: Entry) -> None:
        self.segment.entries.append(entry)
        self.segment.size += _ENTRY_BYTES

    def add_call(self, call: CallEntry, outputs: Iterable[Tensor | None], is_container: bool = False) -> None:
        """Adds a call that has run, and gives its outputs slots. An output that is a variable is passed as None.

        `is_container` is for an output such as new zeros, which the program may fill with data later.
        """
        segment = self.segment
        self.add(call)
        if rng_state := call.exec_context.rng_state:
            segment.size += rng_state.cpu.nbytes
        uses_data = is_container or bool(call.module_states) or any(map(_uses_data, call.inputs))
        for slot in call.written:
            slot.uses_data |= uses_data
        name = call.name
        slots: list[TensorSlot | None] = []
        call.outputs = slots
        is_differentiable = False
        for index, tensor in enumerate(outputs):
            if tensor is None:
                slots.append(None)
            else:
                slots.append(slot := self._new_output_slot(tensor, uses_data, (name, call.stack, index)))
                is_differentiable |= slot.requires_grad
        segment.differentiable_calls += is_differentiable

    def add_side_output(self, tensor: Tensor) -> TensorSlot:
        """Returns a slot for a tensor that a call has computed, and has not returned."""
        return self._new_output_slot(tensor)

    def copy_producers_of(self, losses: Iterable[TensorSlot]) -> None:
        """Copies calls from earlier segments into this segment, if the gradient of `losses` flows through them.

        A GAN needs this: its generator is trained on images that were computed in the discriminator's step.
        """
        if not self._producers:
            return
        for slot in needed_by(self.segment.entries, losses, with_gradient=True)[1] & self._producers.keys():
            if producer := self._producers.pop(slot):
                self._copy_producers(producer, slot)
            else:
                self.segment.unreplayable_reason = _UNSEEN_PRODUCER

    def close(self) -> Segment:
        """Returns the finished segment, and adds this builder to the history."""
        self._producers.clear()
        if self.segment.trains:  # It has waited for the device to read its loss, after the earlier copies were queued.
            for earlier in self._history.builders:
                earlier.data.is_on_host = True
        self._history.builders.appendleft(self)
        self._history.closed_count += 1
        if shown := self.bad_origin or self.origin:
            for batch, had_gradients in self.data.batches.items():
                if self.segment.trains and (had_gradients or batch is self.origin):
                    batch.loader_pass.on_trained(batch.loader_pass, self._history.closed_count)
            self.segment.epoch, self.segment.batch = shown.position
            self.segment.data = self.data
            self.data.shown = shown
        return self.segment

    def _new_output_slot(self, tensor: Tensor, uses_data: bool = True, produced_by: Any = None) -> TensorSlot:
        slot = TensorSlot(tensor.requires_grad, uses_data, produced_by)
        if not tensor.ndim:
            self._history.uses_data.put(tensor, uses_data)
        self._slots.put(tensor, slot)
        self.segment.made.add(slot)
        return slot

    def _new_input_slot(self, tensor: Tensor) -> TensorSlot:
        """Returns a slot for a tensor that the segment uses for the first time, and keeps what a replay needs of it."""
        history = self._history
        has_graph = tensor.grad_fn is not None
        if has_graph and (slot := self._slot_of_escaped(tensor)):
            return slot
        if self is not history.set_up and (slot := history.set_up.output_slot_of(tensor)):
            self._copy_producers(history.set_up, slot)
            self._slots.put(tensor, slot)
            return slot

        origin = history.origins.get(tensor)
        loaded = origin and origin.loaded
        producer = None if loaded else self._find_producer(tensor, has_graph)
        slot = (producer and producer.output_slot_of(tensor)) or TensorSlot(tensor.requires_grad)
        if not slot.produced_by and (uses_data := history.uses_data.get(tensor)) is not None:
            slot.uses_data = uses_data
            slot.name = "scalar" if uses_data else None
        if has_graph:
            self._producers[slot] = producer
        if origin:
            if origin.is_in_step:
                slot.name = origin.name
            slot.origin = origin
        if loaded:
            self.origin = loaded
            if loaded not in self.data.batches:
                self.data.batches[loaded] = torch.is_grad_enabled()
                self.segment.size += loaded.nbytes
                if copy := history.unused_batches.take(loaded):
                    self.data.contents[loaded] = copy.content
                    self.segment.size += copy.nbytes
        self._slots.put(tensor, slot)
        slot.device = tensor.device
        self.segment.given[slot] = self._copy_of(tensor)
        return slot

    def _find_producer(self, tensor: Tensor, has_graph: bool) -> "SegmentBuilder | None":
        """Returns the builder of the recent segment that computed a tensor."""
        for builder in self._history.builders:
            if builder.output_slot_of(tensor) or (has_graph and builder._slot_of_escaped(tensor)):
                return builder
        return None

    def _slot_of_escaped(self, tensor: Tensor) -> TensorSlot | None:
        """Returns a new slot for a tensor that left one of this segment's calls other than as its result, or else None.

        The call is found by the tensor's autograd node, and the slot is added to its `escapes`.
        """
        number = tensor.grad_fn._sequence_nr()
        for call in reversed(self.segment.entries):
            if isinstance(call, CallEntry) and number in call.nodes:
                slot = self._new_output_slot(tensor)
                call.escapes += (EscapedTensor(slot, (number - call.nodes.start, tensor.output_nr)),)
                return slot
        return None

    def _copy_of(self, tensor: Tensor) -> Tensor:
        """Returns the values to keep for an input: a new copy, an earlier one, or a very large tensor itself."""
        if (size := size_of(tensor)) > self._history.most_copied_bytes or is_freed(tensor):
            return tensor.detach()
        version = private_api.version_of(tensor) if size > _ALWAYS_COPIED_BYTES else None
        if version is not None and (known := self._history.copies.get(tensor)) and known[0] == version:
            return known[1]
        copy = copy_to_host(tensor) if is_plain(tensor) else tensor.detach().clone()
        self.segment.size += size
        if version is not None:
            self._history.copies.sweep()
            self._history.copies.put(tensor, (version, copy))
        return copy

    def _copy_producers(self, producer: "SegmentBuilder", slot: TensorSlot) -> None:
        """Prepends to this segment the calls by which `producer` computed `slot`, and adds their saved inputs."""
        calls, slots = needed_by(producer.segment.entries, [slot])
        moved = set(map(id, calls))  # Some may have been copied for another slot, and must still come first.
        self.segment.entries[:] = [*calls, *(entry for entry in self.segment.entries if id(entry) not in moved)]
        self.segment.given |= {
            needed: producer.segment.given[needed] for needed in slots & producer.segment.given.keys()
        }
        self.segment.given.pop(slot, None)


def mark_assignment(builders: Iterable[SegmentBuilder], key: str, tensor: Tensor) -> None:
    """Adds a `write` marker to the segment that computed `tensor`, saying that it has replaced the variable `key`.

    The marker is needed because a Python assignment runs no op.
    """
    for builder in builders:
        if slot := builder.output_slot_of(tensor):
            builder.add(Marker("write", slot, key))


def needed_by(
    entries: list[Any], wanted: Iterable[TensorSlot], with_gradient: bool = False
) -> tuple[list[CallEntry], set[TensorSlot]]:
    """Returns the calls that compute the `wanted` slots, in order, and those slots with all slots they depend on.

    With `with_gradient`, it follows only the outputs that require a gradient, and in-place ops.
    """
    calls = []
    slots = set(wanted)
    for call in reversed(entries):
        if not isinstance(call, CallEntry):
            continue
        outputs = [*call.outputs, *call.written, *(escape.slot for escape in call.escapes)]
        follows_all = not with_gradient or call.written
        if any(slot in slots and (follows_all or slot.requires_grad) for slot in outputs if slot):
            calls.append(call)
            slots.update(call.inputs)
    return calls[::-1], slots
