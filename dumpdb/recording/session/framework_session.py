"""What records one framework. A program may import two, and which of them trains shows only later."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.recorder import Recorder
from dumpdb.recording.session.analysis_client import say
from dumpdb.recording.session.directories import worker_number
from dumpdb.recording.settings import Settings
from dumpdb.recording.trace.writer import RecordingWriter


class Lane:
    def __init__(self, directory: Path, settings: Settings, on_fault: Callable[[Exception], None]) -> None:
        self._files = RecordingWriter(directory, worker_number())
        self.recorder = Recorder(self._files, settings, on_fault)
        self.guard = HookGuard(self.recorder)

    def attach(self, framework: str, on_steps: Callable[[int, Mapping[str, float]], None]) -> None:
        def tell_steps(steps: int, levels: dict[str, float]) -> None:
            if not (self.recorder.is_looking or self.recorder.is_harmed):
                on_steps(steps, levels)

        try:
            adapter = import_module(f"dumpdb.recording.adapters.{framework}.adapter").create(self.recorder, self.guard)
            self.recorder.adapter = adapter
            adapter.attach()
        except (AttributeError, ImportError, KeyError) as lack:  # The other framework may be the one that trains.
            self.guard.is_open = False
            self.detach()
            self.recorder.adapter = None
            version = getattr(sys.modules[framework], "__version__", "of this version")
            message = f"{framework} {version} is not watched ({lack}). Upgrade it, or dumpdb if that is the older."
            self.recorder.gap("not_watched", message)
            say(f"dumpdb: Warning: {message}")
        else:
            self._files.keep_flushing(tell_steps, self.recorder.on_fault)

    def attach_to_keras(self, framework: str) -> None:
        if self.recorder.adapter:
            import_module(f"dumpdb.recording.adapters.{framework}.keras_hooks").KerasHooks(
                self.recorder.adapter
            ).attach()

    def detach(self) -> None:
        if self.recorder.adapter:
            self.recorder.adapter.detach()

    def abandon(self) -> None:
        self.recorder.tape.clear()
        with suppress(Exception):
            self._files.flush()
        self._files.close()
