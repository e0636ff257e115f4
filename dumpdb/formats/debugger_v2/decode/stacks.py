"""Decodes source files and stack frames, and numbers the stacks that ops and executions refer to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dumpdb.formats.arrow_tables import table
from dumpdb.formats.columns import from_list, from_numpy
from dumpdb.formats.debugger_v2.decode.variable_names import variable_made_at
from dumpdb.formats.ownership import USER, ownerships_of
from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import Message, parse

Frame = tuple[str | None, int, str]  # File path (None if unknown), line and function.
Stack = tuple[int, ...]  # Indices into `CodeIndex.frames`, outermost first.
SourceTexts = dict[str, pa.Array]  # The lines of each source file, by path.

_NO_LINES = from_list([], pa.string())


@dataclass
class CodeIndex:
    """The frames and stacks of one or more file sets, and the few facts that are needed from their source files."""

    frames: list[Frame] = field(default_factory=list)
    frame_numbers: dict[str, int] = field(default_factory=dict)  # By the frame's id in the dump.
    missing_frame_count: int = 0  # Frames that a stack refers to, but that are missing from the file of frames.
    stacks: list[Stack] = field(default_factory=list)
    ownerships: dict[str, int] = field(default_factory=dict)  # By path: whose file it is, such as the user's.
    variables: list[tuple[int, str]] = field(default_factory=list)  # Each frame that makes a variable, with its name.
    backend_lines: list[str] = field(default_factory=list)  # The user's lines that mention KERAS_BACKEND.

    def __post_init__(self) -> None:
        self._stack_numbers = {stack: number for number, stack in enumerate(self.stacks)}
        self._by_code_location: dict[bytes, int] = {}

    def add(self, source_files: Iterable[Message | None], stack_frames: Iterable[Message | None]) -> SourceTexts:
        """Adds the frames of one file set and returns its source files.

        A None in the input marks damaged records, and a tuple has the path and the lines of a plain source file.
        """
        # A frame names its file by position. After a damaged record, the positions are unknown.
        paths: list[str] = []
        are_positions_known = True
        texts = {}
        for event in source_files:
            if event is None:
                are_positions_known = False
                continue
            if isinstance(event, tuple):
                file_path, texts[file_path] = event
            else:
                file_path = event.source_file.file_path
                texts[file_path] = from_list(event.source_file.lines[:], pa.string())
            if are_positions_known:
                paths.append(file_path)
        for event in filter(None, stack_frames):
            location = event.stack_frame_with_id.file_line_col
            path = paths[location.file_index] if 0 <= location.file_index < len(paths) else None
            self.frame_numbers[event.stack_frame_with_id.id] = len(self.frames)
            self.frames.append((path, location.line, location.func))
        return texts

    def scan_sources(self, texts: SourceTexts) -> None:
        """Stores each file's owner, the variable names and the KERAS_BACKEND lines. Later ingests reuse these."""
        self.ownerships = ownerships_of(texts)
        names = (variable_made_at(texts.get(path or "", _NO_LINES), line) for path, line, _ in self.frames)
        self.variables = [(frame, name) for frame, name in enumerate(names) if name is not None]
        user_files = (lines.to_pylist() for path, lines in texts.items() if self.ownerships[path] == USER)
        self.backend_lines = [line for lines in user_files for line in lines if "KERAS_BACKEND" in line]

    def stack_number(self, code_location: bytes) -> int:
        """Returns the index in `stacks` of a serialized CodeLocation, adding the stack if it is new."""
        number = self._by_code_location.get(code_location)
        if number is not None:
            return number
        try:
            frame_ids = parse("CodeLocation", code_location).stack_frame_ids[:]
        except Damaged:
            frame_ids = []
        for frame_id in frame_ids:
            if frame_id not in self.frame_numbers:
                self.missing_frame_count += 1
                self.frame_numbers[frame_id] = len(self.frames)
                self.frames.append((None, 0, ""))
        stack = tuple(map(self.frame_numbers.__getitem__, frame_ids))
        number = self._stack_numbers.setdefault(stack, len(self.stacks))
        if number == len(self.stacks):
            self.stacks.append(stack)
        self._by_code_location[code_location] = number
        return number

    def is_in_user_function(self, frame: int, function: str) -> bool:
        """Returns whether a frame is in a function named `function`, in a file that the user wrote."""
        path, _, name = self.frames[frame]
        return name == function and path is not None and ownerships_of([path])[path] == USER

    def variable_name(self, stack: Stack) -> str:
        """Returns the name of the variable created by the outermost frame of `stack` that creates any, or ""."""
        names = dict(self.variables)
        return next((names[frame] for frame in stack if frame in names), "")

    def tables(self, texts: SourceTexts | None) -> dict[str, pa.Table]:
        """Returns the tables `source_files` and `frames`. Without `texts`, each file keeps its stored lines."""
        frames = (
            (number, path, line or None, function or None) for number, (path, line, function) in enumerate(self.frames)
        )
        files = table("source_files", ((path, ownership, None) for path, ownership in self.ownerships.items()))
        if texts:
            lines = [texts[path] for path in self.ownerships]
            offsets = from_numpy(np.cumsum([0, *map(len, lines)]), pa.int32())
            files = files.set_column(2, "lines", pa.ListArray.from_arrays(offsets, pa.concat_arrays(lines)))
        return {"source_files": files, "frames": table("frames", frames)}


def frame_locations(frames: Iterable[Frame]) -> list[str]:
    """Returns each frame as `path:function` with forward slashes, for matching against patterns."""
    return [f"{path}:{function}".replace("\\", "/") for path, _, function in frames]
