"""Finds the lines of the recorded program in today's source, which a fix has edited."""

import ast
import difflib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from dumpdb.recording.saved_step.program import main_path, source_of, user_files, user_files_among
from dumpdb.recording.step_contents import Program
from dumpdb.recording.trace.ops import Frame

_LONGEST_EDIT = 20  # Lines. A line within a longer rewritten block counts as lost.
_EVALUATES = re.compile(r"eval|valid|sanity|predict", re.IGNORECASE)  # The name of a library's function or file.


class _EditedFile:
    """One source file, as it was recorded and as it is today."""

    def __init__(self, path: str, recorded_text: str) -> None:
        self.path = path
        self.text = source_of(path)
        self.recorded_text = recorded_text
        # Without indentation, so that a line is still found inside a new `with` or `if`.
        self.recorded_lines = [line.strip() for line in recorded_text.split("\n")]
        self.lines = [line.strip() for line in self.text.split("\n")]

    @cached_property
    def _edits(self) -> Sequence[tuple[str, int, int, int, int]]:
        return difflib.SequenceMatcher(None, self.recorded_lines, self.lines, autojunk=False).get_opcodes()

    @cached_property
    def _loops(self) -> list[range]:
        with suppress(SyntaxError, ValueError):
            loops = (node for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.For | ast.While))
            return [range(loop.lineno, (loop.end_lineno or loop.lineno) + 1) for loop in loops]
        return []

    @property
    def has_other_code(self) -> bool:
        """Whether the file has changed in more than its comments and its layout."""
        with suppress(SyntaxError, ValueError):
            if self.text != self.recorded_text:
                return ast.dump(ast.parse(self.text)) != ast.dump(ast.parse(self.recorded_text))
        return self.text != self.recorded_text

    def lines_for(self, recorded_line: int) -> range:
        """Returns today's lines for a recorded line: the same line, or the lines that have replaced or follow it."""
        for kind, start, end, new_start, new_end in self._edits:
            if start < recorded_line <= end:
                if kind == "equal":
                    return range(recorded_line + new_start - start, recorded_line + new_start - start + 1)
                if new_end - new_start <= _LONGEST_EDIT:
                    return range(new_start + 1, max(new_end, new_start + 1) + 1)
        return range(0)

    def is_new(self, line: int) -> bool:
        """Whether one of today's lines has been added or edited."""
        return any(kind != "equal" and start < line <= end for kind, _, _, start, end in self._edits)

    def loop_around(self, lines: range) -> range | None:
        """Returns the lines of the innermost loop that holds the last of some lines."""
        return min((loop for loop in self._loops if lines and lines[-1] in loop), key=len, default=None)


class SourceMap:
    """Compares the stacks of the recorded program with those of today's."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._files: dict[str, _EditedFile] = {}
        self._is_users: dict[str, bool] = {}

    def changed_files(self) -> list[str]:
        """Returns the names of the user's modules whose code differs from the recorded one."""
        imported = {*user_files(), main_path()}
        files = [self._file(path) for path in self._program["sources"]]
        changed = (file for file in files if file.path in imported and file.has_other_code)
        return [os.path.basename(file.path) for file in changed]

    def can_find(self, recorded: Sequence[Frame]) -> bool:
        """Whether a recorded stack has lines of the user's, and all of them have a counterpart today."""
        frames = self._recorded_frames(recorded)
        return bool(frames) and all(lines for _, lines, _ in frames)

    def is_at(self, recorded: Sequence[Frame], stack: Sequence[Frame]) -> bool:
        """Whether today's stack is at a recorded one. An edit may have moved the op into or out of a function."""
        if not self._is_at_user_lines(recorded, stack):
            return False
        in_libraries = {function for path, _, function in recorded if path not in self._program["sources"]}
        return in_libraries.issubset(function for _, _, function in stack) or self.is_at_new_line(stack)

    def _is_at_user_lines(self, recorded: Sequence[Frame], stack: Sequence[Frame]) -> bool:
        pairs = list(zip(self._recorded_frames(recorded), self._user_frames(stack, recorded), strict=False))
        return bool(pairs) and all(file.path == path and line in lines for (file, lines, _), (path, line) in pairs)

    def is_in_loop_of(self, recorded: Sequence[Frame], stack: Sequence[Frame]) -> bool:
        """Whether today's stack is at a recorded one, or at a new line of the innermost loop around it."""
        if self.is_at(recorded, stack):
            return True
        return self._line_in_loop(recorded, stack) is not None and self.is_at_new_line(stack)

    def is_at_same_loader(self, recorded: Sequence[Frame], stack: Sequence[Frame]) -> bool:
        """Whether today's stack takes a batch where a recorded one did. A loop may have a second such line."""
        if self.is_evaluating(recorded) != self.is_evaluating(stack):
            return False
        found = self._line_in_loop(recorded, stack)
        return self._is_at_user_lines(recorded, stack) or (found is not None and found[0] == found[1])

    def is_at_new_line(self, stack: Sequence[Frame]) -> bool:
        """Whether today's stack passes through a line that has been added or edited."""
        files = {file.path: file for file in map(self._file, self._program["sources"])}
        return any(path not in files or files[path].is_new(line) for path, line in self._user_frames(stack))

    def is_evaluating(self, stack: Sequence[Frame]) -> bool:
        """Whether a library's code on a stack validates. The user's frames are the same as when it trains."""
        names = (
            f"{os.path.basename(path)} {function}"
            for path, _, function in stack
            if not (path in self._program["sources"] or self._is_user_file(path))
        )
        return any(map(_EVALUATES.search, names))

    def _line_in_loop(self, recorded: Sequence[Frame], stack: Sequence[Frame]) -> tuple[str, str] | None:
        """If today's stack is in the innermost loop of a recorded one, returns the text of their lines in that loop."""
        frames, todays = self._recorded_frames(recorded), self._user_frames(stack, recorded)
        loops = [file.loop_around(lines) for file, lines, _ in frames]
        depth = max((depth for depth, loop in enumerate(loops) if loop), default=len(todays))
        if depth >= len(todays):
            return None
        spans = [*(lines for _, lines, _ in frames[:depth]), loops[depth] or range(0)]
        for (file, _, _), lines, (path, line) in zip(frames, spans, todays, strict=False):
            if file.path != path or line not in lines:
                return None
        file, _, recorded_line = frames[depth]
        return file.recorded_lines[recorded_line - 1], file.lines[todays[depth][1] - 1]

    def _recorded_frames(self, recorded: Sequence[Frame]) -> list[tuple[_EditedFile, range, int]]:
        """Returns for each of the user's frames in a recorded stack: its file, today's lines, and the recorded line."""
        files = [(self._file(path), line) for path, line, _ in recorded if path in self._program["sources"]]
        return [(file, file.lines_for(line), line) for file, line in files]

    def _user_frames(self, stack: Sequence[Frame], recorded: Sequence[Frame] = ()) -> list[tuple[str, int]]:
        """Returns the user's frames, from the function with which `recorded` begins. A spawned rank had no caller."""
        frames = [frame for frame in stack if self._is_user_file(frame[0])]
        outermost = next((function for path, _, function in recorded if path in self._program["sources"]), None)
        start = next((index for index, (_, _, function) in enumerate(frames) if function == outermost), 0)
        return [(path, line) for path, line, _ in frames[start:]]

    def _is_user_file(self, path: str) -> bool:
        if path not in self._is_users:
            self._is_users[path] = bool(user_files_among([path]))
        return self._is_users[path]

    def _file(self, recorded_path: str) -> _EditedFile:
        if recorded_path not in self._files:
            text = self._program["sources"][recorded_path]
            self._files[recorded_path] = _EditedFile(self._todays_path(recorded_path), text)
        return self._files[recorded_path]

    def _todays_path(self, recorded_path: str) -> str:
        """Returns where a recorded file is today. The project may have moved, and the script may have another name."""
        recorded_main, main = self._program["main"], main_path()
        if not (recorded_main and main):
            return recorded_path
        if recorded_path == recorded_main:
            return main
        relative = os.path.relpath(recorded_path, os.path.dirname(recorded_main))
        moved = os.path.normpath(os.path.join(os.path.dirname(main), relative))
        return moved if os.path.exists(moved) else recorded_path
