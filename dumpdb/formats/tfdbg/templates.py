"""Caches parsed tensor files, so that most files need no parsing.

The files of one tensor in different steps differ only in their wall time and their elements, and those of two tensors
with the same dtype and shape also in the node's name. A template holds the result of parsing one file, for the others.
`recognise` finds the templates of a whole block from the files' outlines, and `of_content` that of any one file.
"""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.caches import BoundedCache
from dumpdb.formats.arrow_tables import TensorLayout
from dumpdb.formats.dtypes import STRING, DType
from dumpdb.formats.problems import Damaged
from dumpdb.formats.stored_tensor import StoredTensor
from dumpdb.formats.tfdbg import file_names, outlines, summaries
from dumpdb.formats.tfdbg.events import TensorEvent, read_small_event
from dumpdb.formats.tfdbg.tensor_names import stem_of
from dumpdb.sources.base import Block

_WALL_TIME_TAG, _WALL_TIME_BYTES = 0x09, 9  # An Event begins with this tag and a double.
_MAX_TEMPLATES = 100_000
# The numbers that tensors.py needs for each file. `length` is 0 unless the file holds elements to measure.
_FACTS = np.dtype([(name, np.int64) for name in ("initialized", "element_count", "dtype", "length")])
_pack_facts = struct.Struct(f"={_FACTS.itemsize // 8}q").pack


class FileTemplate(NamedTuple):
    """A parsed tensor file without its wall time and elements, reusable for that tensor's files in other steps."""

    facts: bytes  # One packed _FACTS record, so that joining those of a batch gives NumPy columns.
    layout_id: int
    layout: TensorLayout
    tensor: StoredTensor
    head: bytes = b""  # What lies between the wall time and the elements.
    tail: bytes = b""  # What follows the elements.

    def without_elements(self) -> "FileTemplate":
        """Returns the template without any inline elements, so that keeping it costs little memory."""
        return self._replace(tensor=replace(self.tensor, inline=b"")) if self.tensor.inline else self


class FileMatches(NamedTuple):
    """What is known of some files, as parallel lists. A template may be another node's, so these are given apart."""

    templates: list[FileTemplate]
    layout_ids: list[int]
    node_names: list[str]
    offsets: list[int]  # Of the elements in the file.

    def set(self, index: int, template: FileTemplate) -> None:
        """Gives a file its own template."""
        self.templates[index], self.layout_ids[index] = template, template.layout_id
        self.node_names[index], self.offsets[index] = template.layout.node_name, template.tensor.offset


class _Kind(NamedTuple):
    """The template of one file, for all the files whose outlines are of its kind."""

    template: FileTemplate
    layout_id: Callable[[str, str], int]  # Takes a file's node name and path stem.


NO_LAYOUT = -1
NONE = FileTemplate(  # A placeholder for a file that has no row.
    _pack_facts(0, 0, 0, 0),
    NO_LAYOUT,
    TensorLayout("", "", 0, "", "", True, None, None, False),
    StoredTensor(STRING, (), False),
)
_NO_KIND = _Kind(NONE, lambda _node_name, _stem: NO_LAYOUT)  # For files that must be parsed one by one.
_known: BoundedCache[tuple[str, int], FileTemplate] = BoundedCache(_MAX_TEMPLATES)  # By path stem and file size.
_kinds: BoundedCache[int, _Kind] = BoundedCache(_MAX_TEMPLATES)
_layout_ids: BoundedCache[int, int] = BoundedCache(_MAX_TEMPLATES)  # By the key of an outline.
_dtype_numbers = count(1)


def facts_of(templates: Sequence[FileTemplate]) -> NDArray[Any]:
    """Returns each template's dtype, element count and other numbers as a structured array."""
    return np.frombuffer(b"".join([template.facts for template in templates]), _FACTS)


def recognise(block: Block, names: outlines.Outlines) -> FileMatches:
    """Matches the files of a block with templates. The caller must parse the files that get NO_LAYOUT."""
    found = outlines.of_tensors(block, names)
    firsts, numbers = outlines.kinds(found)
    examples = zip(firsts, found[firsts][["kind", "offset", "length"]].tolist(), strict=True)
    distinct = [_kinds.get(kind) or _new_kind(block, first, kind, *elements) for first, (kind, *elements) in examples]
    kinds = list(map(distinct.__getitem__, numbers.tolist()))
    node_names = outlines.node_names(block.buffer, found)
    keys = found["key"].tolist()
    layout_ids: list[Any] = list(map(_layout_ids.get, keys))
    if None in layout_ids:
        layout_ids = [
            layout_id or kind.layout_id(node_name, stem_of(path))
            for layout_id, kind, node_name, path in zip(layout_ids, kinds, node_names, block.paths, strict=True)
        ]
        _layout_ids.add_all(keys, layout_ids)
    return FileMatches([kind.template for kind in kinds], layout_ids, node_names, found["offset"].tolist())


def _new_kind(block: Block, index: int, kind: int, offset: int, length: int) -> _Kind:
    """Parses the first file of a kind. The others share its template if it has elements where its outline says."""
    found = _NO_KIND
    if length:
        start = block.starts[index]
        with suppress(Damaged):
            template = of_content(stem_of(block.paths[index]), bytes(block.buffer[start : start + block.sizes[index]]))
            if template.layout.has_values and (template.tensor.offset, template.tensor.length) == (offset, length):
                found = _Kind(template, template.layout.id_by_name())
    _kinds[kind] = found
    return found


def of_content(stem: str, content: bytes) -> FileTemplate:
    """Returns the template of a file in memory, parsing it only if no cached template matches."""
    known = _known.get((stem, len(content)))
    has_wall_time = bool(content) and content[0] == _WALL_TIME_TAG
    if known and has_wall_time and content.startswith(known.head, _WALL_TIME_BYTES) and content.endswith(known.tail):
        return known
    event = read_small_event(content)
    offset, length = event.tensor.offset, event.tensor.length
    if not length or not has_wall_time:
        return of_event(stem, event)
    template = of_event(stem, event, content[_WALL_TIME_BYTES:offset], content[offset + length :])
    _known[stem, len(content)] = template
    return template


def of_event(stem: str, event: TensorEvent, head: bytes = b"", tail: bytes = b"") -> FileTemplate:
    """Builds a template from a parsed event."""
    tensor = event.tensor
    is_summary = event.debug_op in summaries.SUMMARY_OPS
    if is_summary:
        summaries.check_summary(event.debug_op, tensor)
    device = event.device
    if not device and stem.startswith(file_names.DEVICE_PREFIX):
        device = file_names.device_of_directory(stem.partition("/")[0])
    layout = TensorLayout(
        device,
        event.node_name,
        event.output_slot,
        event.debug_op,
        path_stem=stem,
        stamped=True,
        dtype=tensor.dtype.name,
        shape=tensor.shape,
        has_values=not is_summary,
    )
    facts = _pack_facts(tensor.initialized, tensor.element_count, _dtype_number(tensor.dtype), tensor.length)
    return FileTemplate(facts, layout.identity(), layout, tensor, head, tail)


@lru_cache(_MAX_TEMPLATES)
def of_summarised(summary: TensorLayout, dtype: str | None, shape: tuple[int, ...] | None) -> FileTemplate:
    """Returns a template with the dtype and shape of the tensor that was summarised, in place of the summary's own."""
    layout = summary._replace(dtype=dtype, shape=shape)
    return FileTemplate(NONE.facts, layout.identity(), layout, NONE.tensor)


@cache
def _dtype_number(dtype: DType) -> int:
    """Returns a number that identifies the dtype in this process, so that NumPy can group files by it."""
    return next(_dtype_numbers)
