"""Lets the workers of one job stop at the same step, since one that stops alone leaves the others waiting for it."""

import itertools

from torch import distributed

from dumpdb.recording.recorder import Recorder

_recordings = itertools.count()


class Peers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._key = f"dumpdb/{next(_recordings)}/stop"
        self._last_step: int | None = None

    @property
    def are_there(self) -> bool:
        return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)

    def agree_on_stop(self, trains: bool, is_shared: bool) -> None:
        """A spoiled weight `is_shared` by all. Of other harm the peers learn within the next step."""
        recorder = self._recorder
        if not self.are_there or not recorder.stops_at_harm:
            return
        store = distributed.distributed_c10d._get_default_store()
        if self._last_step is None and recorder.is_harmed and not is_shared:
            self._last_step = int(store.compare_set(self._key, "", str(recorder.steps + 1)))
        elif self._last_step is None and trains and not recorder.is_harmed and store.check([self._key]):
            self._last_step = int(store.get(self._key))
        if self._last_step is not None:
            recorder.is_held = recorder.steps < self._last_step and not is_shared
            recorder.is_harmed |= not recorder.is_held
