"""Reads a batch of tensor files into rows of the `tensors` and `layouts` tables.

This is the hot path of a tfdbg ingest. Small files are read in blocks, matched against templates and measured together.
Large files are streamed one by one.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa

from dumpdb.caches import BoundedCache
from dumpdb.formats.arrow_tables import NO_PROBLEMS, SCHEMAS, TensorLayout, table
from dumpdb.formats.columns import table_of_columns, table_of_lists, transposed
from dumpdb.formats.interface import ReadTask, RowBatch, SharedRows
from dumpdb.formats.problems import Damaged, Problem, lost, stray
from dumpdb.formats.statistics import Integers, Statistics
from dumpdb.formats.tfdbg import file_names, summaries, templates
from dumpdb.formats.tfdbg.events import read_event
from dumpdb.formats.tfdbg.templates import NO_LAYOUT, FileMatches, FileTemplate
from dumpdb.formats.tfdbg.tensor_names import TensorFiles, parse_tensor_files, stem_of
from dumpdb.sources.base import NOT_READ, Block, Source, joined_blocks

SMALL_FILE_BYTES = 256 << 10  # Larger files are streamed one by one.
_TASK_BYTES = 128 << 20  # How many bytes of large files one task reads.
_HEADER_ONLY_BYTES = 8 << 10  # Without statistics, reading a file whole pays only up to about one page.


def read_tensors(source: Source, paths: Sequence[str], statistics: bool, nan_last: bool) -> RowBatch:
    """Reads tensor files of one part. Without `statistics`, their elements are not measured."""
    return read_tensors_of_parts([(source, paths)], statistics, nan_last)[0].of_part()


def read_tensors_of_parts(
    parts: Sequence[tuple[Source, Sequence[str]]], statistics: bool, nan_last: bool
) -> list[SharedRows]:
    """Reads tensor files of several parts as one batch, and returns the rows of each part.

    Large files are split into groups by size, and returned as tasks in `deferred_reads`. If there is only one part
    (run directory), the first group is read here.
    """
    files = [parse_tensor_files(paths) for _, paths in parts]
    batch = _TensorBatch(files, statistics, nan_last)
    largest = SMALL_FILE_BYTES if statistics else _HEADER_ONLY_BYTES
    blocks = chain.from_iterable(
        source.read_small(part_files.paths, largest) for (source, _), part_files in zip(parts, files, strict=True)
    )
    batch.add_blocks(joined_blocks(blocks) if len(parts) > 1 else blocks)
    results = [RowBatch(files_read=len(paths)) for _, paths in parts]
    for index, unread in batch.unread.items():
        source, _ = parts[index]
        groups = _split_by_size(unread, _TASK_BYTES if statistics else math.inf)
        if len(parts) == 1:
            for row in groups.pop(0):
                batch.add_large(source, row)
        for group in groups:
            paths = [batch.paths[row] for row in group]
            results[index].deferred_reads.append(ReadTask(partial(read_tensors, source, paths, statistics, nan_last)))
            results[index].files_read -= len(paths)
    tables, bounds = batch.tables()
    for rows, problems in zip(results, batch.problems, strict=True):
        rows.tables = tables | {"problems": table("problems", problems) if problems else NO_PROBLEMS}
    return [SharedRows(rows, "tensors", slice(*bounds[index : index + 2])) for index, rows in enumerate(results)]


def _split_by_size(sizes: dict[int, int], max_bytes: float) -> list[list[int]]:
    """Splits rows into groups of about `max_bytes`, so that one step with large tensors keeps every worker busy."""
    groups: list[list[int]] = [[]]
    total = 0
    for row, size in sizes.items():
        if groups[-1] and total + size > max_bytes:
            groups.append([])
            total = 0
        groups[-1].append(row)
        total += size
    return groups


class _TensorBatch:
    """Collects the results for the tensor files of one part or more. A "row" is a file's index among them all."""

    def __init__(self, parts: Sequence[TensorFiles], measure: bool, nan_last: bool) -> None:
        self._measure, self._nan_last = measure, nan_last
        self.paths = list(chain.from_iterable(part.paths for part in parts))
        self._names = np.concatenate([part.names for part in parts])
        self._first_rows = [0, *accumulate(len(part.paths) for part in parts)]
        self.problems: list[list[Problem]] = [list(map(stray, part.strays)) for part in parts]
        count = len(self.paths)
        self._statistics = Statistics(count)
        self._sizes, self._modified_ns = np.zeros(count, np.int64), np.zeros(count, np.int64)
        # For each part, the sizes of the files that are large, or could not be read.
        self.unread: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._matches = FileMatches([], [], [], [])
        self._summaries: defaultdict[str, dict[int, bytes]] = defaultdict(dict)

    def add_blocks(self, blocks: Iterable[Block]) -> None:
        """Parses and measures the small files, and notes the others in `unread`.

        Blocks come in the order of the rows.
        """
        for block in blocks:
            self._add_block(block)

    def _add_block(self, block: Block) -> None:
        first_row = len(self._matches.templates)
        span = slice(first_row, first_row + len(block.paths))
        self._sizes[span], self._modified_ns[span] = block.sizes, block.modified_ns
        found = templates.recognise(block, self._names[span])
        for column, more in zip(self._matches, found, strict=True):
            column.extend(more)  # type: ignore[attr-defined]
        for index in np.flatnonzero(np.array(found.layout_ids) == NO_LAYOUT).tolist():
            row, start, size = first_row + index, block.starts[index], block.sizes[index]
            if start == NOT_READ:
                self.unread[self._part_of(row)][row] = size
                continue
            try:
                self._add_small(row, bytes(block.buffer[start : start + size]))
            except Damaged as error:
                self._add_failure(row, error)
        if self._measure:
            self._measure_block(span, block)

    def _measure_block(self, span: slice, block: Block) -> None:
        """Measures the files whose elements are in the block, one dtype at a time."""
        found = self._matches.templates[span]
        facts = templates.facts_of(found)
        starts = np.add(self._matches.offsets[span], block.starts)
        lengths, dtypes = facts["length"], facts["dtype"]
        for dtype in set(dtypes[lengths > 0].tolist()):
            chosen = np.flatnonzero((dtypes == dtype) & (lengths > 0))
            self._statistics.measure_spans(
                found[chosen[0]].tensor.dtype, block.buffer, chosen + span.start, starts[chosen], lengths[chosen]
            )

    def _add_small(self, row: int, content: bytes) -> None:
        """Parses a file that matched no template. `_measure_block` measures its elements, unless they are inline."""
        template = templates.of_content(stem_of(self.paths[row]), content)
        tensor = template.tensor
        if not template.layout.has_values:
            self._add_summary(row, template, content[tensor.offset : tensor.offset + tensor.length])
            return
        if self._measure and not tensor.length:
            self._statistics.measure([row], [tensor], b"", [0])
        self._matches.set(row, template.without_elements())

    def add_large(self, source: Source, row: int) -> None:
        """Streams one of the files in `unread`. A failure becomes a problem."""
        try:
            self._stream(source, row)
        except (Damaged, OSError) as error:
            self._add_failure(row, error)

    def tables(self) -> tuple[dict[str, pa.Table], list[int]]:
        """Returns the tables, and the bounds of the parts in `tensors`: where each begins, and where the last ends."""
        facts = templates.facts_of(self._matches.templates)
        layout_ids = np.array(self._matches.layout_ids, np.int64)
        rows = np.flatnonzero(layout_ids != NO_LAYOUT)
        self._statistics.set(slice(None), initialized=facts["initialized"], element_count=facts["element_count"])
        measured = np.full(len(self.paths), self._measure)
        for debug_op, contents in self._summaries.items():
            summaries.decode(self._statistics, debug_op, list(contents), list(contents.values()), self._nan_last)
            measured[list(contents)] = True
        columns = self._statistics.columns | {
            "layout_id": layout_ids,
            "timestamp": self._names["timestamp"],
            "collision": self._names["collision"],
            "file_offset": np.zeros(len(self.paths), np.int64),
            "dump_size_bytes": self._sizes,
            "modified_ns": self._modified_ns,
            "measured": measured,
        }
        if len(rows) < len(self.paths):
            columns = {name: values[rows] for name, values in columns.items()}
        tables = {
            "tensors": table_of_columns(SCHEMAS["tensors"], columns),
            "layouts": self._layouts_table(layout_ids, rows),
        }
        return tables, np.searchsorted(rows, self._first_rows).tolist()

    def _layouts_table(self, ids: Integers, rows: Integers) -> pa.Table:
        """Returns the distinct layouts of the rows. Successive steps have the same ones, so the tables are cached."""
        numbers, first = np.unique(ids[rows], return_index=True)
        key = numbers.tobytes()
        found = _layout_tables.get(key)
        if found is None:
            chosen = rows[first].tolist()
            layouts = [self._matches.templates[row].layout for row in chosen]
            columns = dict(zip(TensorLayout._fields, transposed(layouts, len(TensorLayout._fields)), strict=True))
            columns["node_name"] = [self._matches.node_names[row] for row in chosen]
            columns["path_stem"] = [stem_of(self.paths[row]) for row in chosen]
            found = table_of_lists(SCHEMAS["layouts"], [numbers.tolist(), *columns.values()])
            _layout_tables[key] = found
        return found

    def _part_of(self, row: int) -> int:
        return bisect_right(self._first_rows, row) - 1

    def _add_failure(self, row: int, error: Damaged | OSError) -> None:
        path = self.paths[row]
        timestamp = int(self._names["timestamp"][row])
        problem = stray(path) if file_names.is_resource_fork(path) else lost(path, error, timestamp)
        self.problems[self._part_of(row)].append(problem)

    def _stream(self, source: Source, row: int) -> None:
        size, self._modified_ns[row] = source.stamp(self.paths[row])
        self._sizes[row] = size
        with source.open(self.paths[row]) as file:
            template = templates.of_event(stem_of(self.paths[row]), read_event(file, size))
            if not template.layout.has_values:
                file.seek(template.tensor.offset)
                self._add_summary(row, template, file.read(template.tensor.length))
                return
            if self._measure:
                self._statistics.measure_file(row, template.tensor, file)
        self._matches.set(row, template.without_elements())

    def _add_summary(self, row: int, template: FileTemplate, content: bytes) -> None:
        """Keeps the content of a summary op's file, for `tables` to decode with all the others."""
        content = content or template.tensor.inline
        debug_op = template.layout.debug_op
        self._matches.set(row, templates.of_summarised(template.layout, *summaries.watched_type(debug_op, content)))
        self._summaries[debug_op][row] = content


_layout_tables: BoundedCache[bytes, pa.Table] = BoundedCache(32)
