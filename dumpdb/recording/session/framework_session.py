"""Connects one framework's adapter to a recorder. A program may import two frameworks, and then has two of these."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from dumpdb.recording.adapter import Adapter, Sink
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.patching import Patches
from dumpdb.recording.ranks import ProcessGroup
from dumpdb.recording.recorder import Listener, Recorder, RecorderState
from dumpdb.recording.saved_step.injection import Injection
from dumpdb.recording.settings import Settings
from dumpdb.recording.trace.recording_writer import RecordingWriter


class FrameworkSession:
    """Loads a framework's adapter by name, and owns its recorder, hook guard and writer."""

    def __init__(self, framework: str, writer: RecordingWriter, settings: Settings, listener: Listener) -> None:
        self.writer = writer
        self._listener = listener
        self._package = f"dumpdb.recording.adapters.{framework}"
        self._settings = settings
        self.recorder = Recorder(self._make_adapter, writer, settings, listener)

    def attach(self, on_steps: Callable[[int, Mapping[str, float]], None]) -> None:
        """Installs the hooks. Every few seconds `on_steps` gets the number of steps and their latest loss and norms."""

        def pass_on(steps: int, levels: dict[str, float]) -> None:
            if self.recorder.state is RecorderState.WATCHING:
                on_steps(steps, levels)

        self.recorder.adapter.attach()
        if self._settings.replayed_step:
            self._inject(Path(self._settings.replayed_step))
        self.writer.keep_flushing(pass_on, self._listener.on_fault)

    def watch_groups(self, patches: Patches, on_group: Callable[[ProcessGroup], None]) -> None:
        """Calls `on_group` with the current process group and each later one, if the adapter supports groups."""
        if find_spec(name := f"{self._package}.process_group"):
            groups = import_module(name)
            groups.on_joining(patches, on_group)
            if group := groups.current_group():
                on_group(group)

    def attach_to_keras(self) -> None:
        """Installs the adapter's hooks into Keras, which runs on this framework."""
        import_module(f"{self._package}.keras_hooks").KerasHooks(self.recorder.adapter).attach()

    def end(self, error: BaseException | None, program_has_ended: bool) -> None:
        """Lets the recorder finish its work, and removes the hooks."""
        try:
            self.guard.run_always(self.recorder.end, (error, program_has_ended), {})
        finally:
            self.detach()

    def detach(self) -> None:
        """Removes the hooks, and writes nothing."""
        self.guard.is_open = False
        self.recorder.adapter.detach()

    def abandon(self) -> None:
        """Stops recording after a fault in the recorder. Any thread may call it. The hooks stay, but do nothing."""
        self.guard.is_open = False
        self.recorder.abandon()
        with suppress(Exception):
            self.writer.flush()
        self.writer.close()

    def _inject(self, path: Path) -> None:
        """Prepares to put a saved step into the program, if the step was recorded with this framework."""
        recorder = self.recorder
        injection = Injection(path, self.writer.directory, recorder)
        if injection.saved["framework"] == recorder.adapter.framework:
            recorder.injection = injection
            import_module(f"{self._package}.injector").Injector(recorder.adapter, injection).attach()

    def _make_adapter(self, sink: Sink) -> Adapter:
        self.guard = HookGuard(sink)
        adapter: Adapter = import_module(f"{self._package}.adapter").create(sink, self.guard)
        return adapter
