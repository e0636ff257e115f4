"""Source files and stack frames."""

import re
from collections.abc import Iterable

import pyarrow as pa

from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import Message, parse
from dumpdb.formats.tables import table

Stack = tuple[int, ...]  # Frame numbers, outermost first.

FRAMEWORK, LIBRARY, USER = range(3)
_FRAMEWORK = re.compile(
    r"/(tensorflow(_core)?/python|(tf_)?keras/src|(site|dist)-packages/(tensorflow\w*|(tf_)?keras|IPython|ipykernel))/"
    r"|/lib/python[0-9.]+/(?!(site|dist)-packages/)|/Lib/(?!site-packages/)|^<frozen|__autograph_generated_file"
)
_LIBRARY = re.compile(r"/(site|dist)-packages/")


class Code:
    """Numbers the frames of one or more file sets."""

    def __init__(self) -> None:
        self._files: dict[str, list[str]] = {}
        self._frames: list[tuple[str | None, int, str]] = []
        self._numbers: dict[str, int] = {}
        self._stacks: dict[bytes, Stack] = {}
        self._gradient_frames: set[int] = set()
        self.lost_frames: set[str] = set()

    def add(self, source_files: Iterable[Message | None], stack_frames: Iterable[Message | None]) -> None:
        paths: list[str] = []
        countable = True  # A frame names its file by position, which damage makes unknown from there on.
        for event in source_files:
            countable = countable and event is not None
            if event is not None:
                self._files[event.source_file.file_path] = list(event.source_file.lines)
                paths += [event.source_file.file_path] * countable
        for event in filter(None, stack_frames):
            place = event.stack_frame_with_id.file_line_col
            self._numbers[event.stack_frame_with_id.id] = len(self._frames)
            if place.func == "imperative_grad":
                self._gradient_frames.add(len(self._frames))
            self._frames.append(
                (paths[place.file_index] if 0 <= place.file_index < len(paths) else None, place.line, place.func)
            )

    def stack(self, code_location: bytes) -> Stack:
        if code_location not in self._stacks:
            try:
                ids = list(parse("CodeLocation", code_location).stack_frame_ids)
            except Damaged:
                ids = []
            for lost in (frame for frame in ids if frame not in self._numbers):
                self.lost_frames.add(lost)
                self._numbers[lost] = len(self._frames)
                self._frames.append((None, 0, ""))
            self._stacks[code_location] = tuple(self._numbers[frame] for frame in ids)
        return self._stacks[code_location]

    def is_in_gradient(self, stack: Stack) -> bool:
        return not self._gradient_frames.isdisjoint(stack)

    def tables(self) -> dict[str, pa.Table]:
        frames = (
            (number, path, line or None, function or None) for number, (path, line, function) in enumerate(self._frames)
        )
        files = ((path, _ownership(path), lines) for path, lines in self._files.items())
        return {"source_files": table("source_files", files), "frames": table("frames", frames)}


def _ownership(path: str) -> int:
    path = path.replace("\\", "/")
    return FRAMEWORK if _FRAMEWORK.search(path) else LIBRARY if _LIBRARY.search(path) else USER
