"""Puts a saved step into today's PyTorch program. Its hooks exist only under `dumpdb replay`.

They run just before the recorder's own, which then watch the step like any other.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import dataloader

from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.adapter import TorchAdapter
from dumpdb.recording.adapters.torch.capture.calls import CallKind
from dumpdb.recording.adapters.torch.detection import on_training
from dumpdb.recording.adapters.torch.model.model_names import name_in_program
from dumpdb.recording.adapters.torch.op_context import stack_of
from dumpdb.recording.adapters.torch.saved_step.datasets import LoaderDataset
from dumpdb.recording.adapters.torch.saved_step.loading import StateLoader, follow_schedule
from dumpdb.recording.adapters.torch.saved_step.random_state import set_state
from dumpdb.recording.adapters.torch.saved_step.selections import SelectionSupplier
from dumpdb.recording.adapters.torch.saved_step.single_rank import run_alone
from dumpdb.recording.adapters.torch.segments.function_kinds import FunctionInfo, FunctionKind
from dumpdb.recording.adapters.torch.segments.loaded_batch import LoadedBatch
from dumpdb.recording.adapters.torch.state.step_starts import settings_of
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of, tensor_of
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.hooks.patching import Patches, hide_frame
from dumpdb.recording.saved_step.batches import Delivery
from dumpdb.recording.saved_step.injection import Injection
from dumpdb.recording.step_contents import SavedBatch, set_python_random_state

_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)


class Injector:
    """Gives today's program the saved state, batches, feeds and random numbers."""

    def __init__(self, adapter: TorchAdapter, injection: Injection) -> None:
        self._adapter = adapter
        self._injection = injection
        self._loader = StateLoader(injection.variables)
        self._patches = Patches()  # They stay until the process ends.
        self._delivery: Delivery | None = None  # The batch that a loader is just returning.
        self._delivered: dict[LoadedBatch, SavedBatch] = {}
        self._pass_numbers: WeakIdDict[object] = WeakIdDict()
        # For each optimizer that has been loaded: its position among the saved ones, and today's hyperparameters.
        self._optimizers: WeakIdDict[tuple[int | None, list[dict[str, Any]]]] = WeakIdDict()
        self._scalers: WeakIdDict[bool] = WeakIdDict()
        self._consumer = ""  # The name of the op or the module that is about to run.
        self._selections = SelectionSupplier(injection)

    def attach(self) -> None:
        """Installs the hooks, and seeds the program's set-up as the job's was."""
        adapter, patches, saved = self._adapter, self._patches, self._injection.saved
        set_state(saved["program"]["random"])
        if rank := saved["program"]["rank"]:
            run_alone(patches, rank["RANK"], rank["WORLD_SIZE"])
        calls = type(adapter.calls)
        patches.wrap(calls, "begin", before=self._before_call)
        patches.wrap(calls, "begin_op", before=self._before_op)
        patches.wrap(calls, "on_update_by_closure", before=lambda _, optimizer: self._before_update(optimizer))
        patches.wrap(type(adapter.loaders), "on_batch", after=self._after_batch)
        patches.wrap(type(adapter.state.history.set_up), "_new_input_slot", before=self._before_input)
        adapter.hooks.patches.wrap(torch.amp.GradScaler, "scale", before=self._before_scaling)
        for iterator in _ITERATORS:
            patches.replace(iterator, "_next_data", self._with_saved_batches(iterator._next_data))
        if self._selections.has_selections:
            hooks = type(adapter.hooks)
            patches.replace(hooks, "__torch_function__", self._with_saved_rows(hooks.__torch_function__))
        if any(step["inputs"]["details"]["has_unsaved_rows"] and step["position"]["step"] for step in saved["steps"]):
            self._injection.findings.add_obstacle("The step's rows of a tensor from the set-up could not be saved.")
        earlier = saved["state"]["details"]["earlier_optimizers"]
        self._injection.is_model_due = lambda: adapter.steps.starts.made_optimizers >= earlier
        self._injection.on_protection = self._forbid_saving
        on_training(patches, self._injection.protect_files)

    def _forbid_saving(self) -> None:
        """Switches off the functions that write checkpoints without Python's `open`."""
        for module in (torch, torch.serialization):
            self._patches.set(module, "save", lambda *_, **__: None)
        if safetensors := sys.modules.get("safetensors.torch"):
            self._patches.set(safetensors, "serialize_file", lambda *_, **__: None)
        if keras := sys.modules.get("keras"):
            for name in ("save", "save_weights"):
                self._patches.set(keras.Model, name, lambda *_, **__: None)

    # Where the step begins, and its state

    def _before_call(self, _: Any, kind: CallKind, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if kind is CallKind.UPDATE:
            self._before_update(args[0])
        elif kind not in (CallKind.LOADER, CallKind.GRADIENT_UTILITY):
            module = args[0] if kind is CallKind.MODULE else None
            self._consumer = getattr(function, "__name__", "") if module is None else type(module).__name__
            has_weights = module is None or any(tensor.requires_grad for tensor in module.parameters())
            if self._begin_if_due(torch.is_grad_enabled() and has_weights, leaves([args, kwargs]), module):
                self._adapter.steps.before_call()  # It may end a step, after which the next one's numbers apply.
                self._set_random_state()

    def _before_op(
        self, _: Any, function: Callable[..., Any], info: FunctionInfo, args: Any, kwargs: Any, __: FrameType
    ) -> None:
        tensors = leaves([args, kwargs])
        is_training = info.kind is FunctionKind.COMPUTE and torch.is_grad_enabled()
        self._consumer = getattr(function, "__name__", "")
        has_begun = self._begin_if_due(is_training and any(tensor.requires_grad for tensor in tensors), tensors, None)
        if has_begun and info.draws and tensors:
            self._set_random_state()

    def _begin_if_due(self, starts_training: bool, operands: list[Tensor], module: Module | None) -> bool:
        """Begins the saved step if it is due, and loads what the op needs. Returns whether the step has begun."""
        injection, adapter = self._injection, self._adapter
        origins = (adapter.state.history.origins.get(tensor) for tensor in operands)
        uses_batch = any(origin and origin.loaded in self._delivered for origin in origins)
        if is_due := injection.is_due(stack_of(sys._getframe()), starts_training, uses_batch):
            adapter.steps.close()
            injection.begin()
            adapter.entry_recorder.has_begun = True
            adapter.models.search(sys._getframe())
        if injection.has_begun:
            if module is not None:
                adapter.entry_recorder.register_module(module)
            loaded = injection.variables.loaded
            self._load_variables(operands)
            if is_due or (injection.variables.loaded > loaded and not adapter.steps.builder.segment.entries):
                injection.on_state_replaced()
        return injection.has_begun

    def _load_variables(self, operands: list[Tensor]) -> None:
        """Loads the models that have been found since the last call, and the operands that are weights of no model."""
        models = self._adapter.models
        for name, root in sorted(models.roots.items(), key=lambda root: -len(list(root[1].parameters()))):
            if not all(map(self._loader.has_seen, root.parameters())) or hasattr(root, "fit"):
                self._loader.load_module(root, name)
                self._injection.findings.device = next((tensor.device.type for tensor in root.parameters()), None)
        optimizers = filter(None, (tracked.reference() for tracked in self._adapter.steps.starts.optimizers))
        trained = [tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]]
        for tensor in (*trained, *(tensor for tensor in operands if tensor.requires_grad and tensor.is_leaf)):
            if not (self._loader.has_seen(tensor) or models.known_name_of(tensor)):
                name = models.find_name_of(tensor).name
                is_saved = name in self._injection.variables.unused_shapes()
                if not models.known_name_of(tensor) and (is_saved or any(tensor is other for other in trained)):
                    self._loader.load_tensors({name: tensor})

    def _before_update(self, optimizer: Optimizer) -> None:
        """Loads an optimizer at its first update, and gives it the hyperparameters of each saved step."""
        injection, loader = self._injection, self._loader
        if not injection.has_begun or injection.keeps_initial_state:
            return
        starts = self._adapter.steps.starts
        schedulers = [
            scheduler
            for tracked in starts.schedulers
            if (scheduler := tracked.reference()) and scheduler.optimizer.param_groups is optimizer.param_groups
        ]
        if not (known := self._optimizers.get(optimizer)):
            self._load_variables([])
            known = loader.saved_optimizer(optimizer), list(map(settings_of, optimizer.param_groups))
            self._optimizers.put(optimizer, known)
            if known[0] is not None:
                loader.load_optimizer(optimizer, known[0])
                loader.load_schedulers(schedulers, known[0])
                injection.findings.matched.append(f"{type(optimizer).__name__}'s state")
        position, todays_first = known
        if position is not None:
            loader.set_hyperparameters(
                optimizer, position, injection.step["inputs"]["details"]["groups"][position], todays_first
            )
            if len(schedulers) == 1 and follow_schedule(schedulers[0]):
                loader.changed.append("`lr`")
        for change in loader.changed:
            injection.findings.add_change(change)
        for note in loader.notes:
            injection.findings.add_note(note)

    def _before_scaling(self, scaler: torch.amp.GradScaler, *_: Any, **__: Any) -> None:
        if self._injection.has_begun and not self._scalers.get(scaler):
            self._scalers.put(scaler, True)
            self._loader.load_scaler(scaler)

    def _set_random_state(self) -> None:
        if state := self._injection.next_draw(self._consumer):
            set_state(state)

    # The data

    def _with_saved_batches(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps the method by which a DataLoader's iterator gets its next batch."""

        def next_data(iterator: Any) -> Any:
            try:
                own = original(iterator)
            except BaseException as error:
                hide_frame(error)
                raise
            if not self._injection.is_model_due():
                return own
            if not self._pass_numbers.get(iterator) or not iterator._num_yielded:
                self._pass_numbers.put(iterator, object())
            with torch._C.DisableTorchFunction():
                self._delivery = self._injection.batches.next_batch(
                    id(iterator._dataset),
                    self._pass_numbers.get(iterator),
                    stack_of(sys._getframe()),
                    LoaderDataset(iterator),
                    own,
                )
            if not self._delivery:
                return own
            if not self._delivery.saved["random"]:  # The loop may draw from these between the loader and the model.
                set_python_random_state(self._injection.step["inputs"]["details"]["random"]["python"])
            return self._delivery.batch

        return next_data

    def _after_batch(self, loaded: LoadedBatch, *_: Any) -> None:
        """Gives a delivered batch its saved position and rows, so that the verdict names those."""
        if delivery := self._delivery:
            self._delivery = None
            self._delivered[loaded] = saved = delivery.saved
            loaded.number, loaded.keys = saved["number"], delivery.keys or ()
            loaded.loader_pass.epoch = saved["epoch"] or 0
            loaded.loader_pass.on_trained = lambda *_: None

    def _before_input(self, builder: Any, tensor: Tensor) -> None:
        """Gives a tensor that the step takes from outside its saved values, before the recorder copies it."""
        injection = self._injection
        if not injection.has_begun or builder is not self._adapter.steps.builder:
            return
        origin = self._adapter.state.history.origins.get(tensor)
        if origin and origin.loaded in self._delivered:
            injection.batches.note_use(self._delivered[origin.loaded])
            return
        scales = [part for scaler, _ in self._scalers.items() for part in (scaler._scale, scaler._growth_tracker)]
        if tensor.grad_fn or tensor.is_inference() or not is_plain(tensor) or any(tensor is part for part in scales):
            return

        def table() -> NDArray[Any] | None:
            """Returns the nearest tensor that has the table's rows in the form in which the step takes them."""
            if not origin:
                return None
            origin.find_table(lambda table: name_in_program(table, sys._getframe()))
            rows = origin.table.shape[:1] if origin.table else None
            fitting = (ancestor.tensor() for ancestor in origin.ancestors() if ancestor.shape[:1] == rows)
            return next((array_of(whole) for whole in fitting if whole is not None), None)

        frame = sys._getframe()
        name = name_in_program(tensor, frame)
        values = injection.feeds.replacement(array_of(tensor), self._consumer, stack_of(frame), name, table)
        if values is not None:
            tensor.data = tensor_of(values).to(tensor.device, tensor.dtype)  # The dataset that it views stays as it is.
            self._adapter.state.history.origins.drop(tensor)

    def _with_saved_rows(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the recorder's function mode, so that `X[rows]` takes the saved rows."""

        @private_api.never_compiled
        def torch_function(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(function, "__name__", "") == "__getitem__":
                args = args[0], self._selections.index_for(args[0], args[1], stack_of(sys._getframe()))
            return original(mode, function, types, args, kwargs)

        return torch_function
