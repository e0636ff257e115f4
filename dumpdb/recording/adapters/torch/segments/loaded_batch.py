"""What is remembered of a batch that a DataLoader has returned: its place in the epoch, its indexes and its texts."""

import bisect
import operator
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset, _DatasetKind

from dumpdb.recording.adapters.torch.segments.exec_context import RngState
from dumpdb.recording.trace.batches import Sample, SampleAxis, Shape
from dumpdb.recording.trace.ops import Frame

MOST_CHARACTERS = 200  # Of a text field. A longer text is cut.
_MOST_FIELDS = 16
_DEEPEST_FIELD = 3
_KEY_BYTES = 40
_FIELD_BYTES = 150
_MOST_NAMED_PARTS = 32  # Of a ConcatDataset. Each name that is looked up takes a walk over the program's variables.
_ID_NAME = re.compile(r"(.*[._])?(u?u?id|idx|index|key|row)|(.*\.)?(ids|indices|indexes)", re.IGNORECASE)
Fields = dict[str, str | int]


class Shuffling(NamedTuple):
    """The state of the generators that may shuffle a loader, just before a pass over it."""

    rng: RngState
    generators: Sequence[Tensor]  # Of the loader's own.


@dataclass(eq=False, slots=True)
class LoaderPass:
    """One iteration over a loader."""

    epoch: int
    on_trained: "Callable[[LoaderPass, int], None]"  # Called with the number of each segment that trains on it.
    location: Sequence[Frame] = ()  # Where the program took its first batch.
    dataset_size: int | None = None
    shuffling: Shuffling | None = None


class IndexMap(NamedTuple):
    """Translates an index of a Subset or a ConcatDataset into one of the dataset beneath. It holds no data."""

    name: str
    parts: Sequence["IndexMap"] = ()
    indices: Sequence[int] | None = None  # Of a Subset.
    ends: Sequence[int] = ()  # Of the parts of a ConcatDataset.
    offset: int = 0

    @classmethod
    def of(cls, dataset: Any, name_of: Callable[[Any], str | None], path: str | None = None) -> "IndexMap":
        """`path` is an expression for the dataset, which is used if the program has no variable for it."""
        name = name_of(dataset) or path
        kind = type(dataset)
        if not name and kind is TensorDataset and dataset.tensors:
            name = name_of(dataset.tensors[0])
        shown = name or kind.__name__
        if issubclass(kind, Subset) and kind.__getitem__ is Subset.__getitem__:
            return cls(shown, [cls.of(dataset.dataset, name_of, name and f"{name}.dataset")], dataset.indices)
        if issubclass(kind, ConcatDataset) and kind.__getitem__ is ConcatDataset.__getitem__:
            name_of_part = name_of if len(dataset.datasets) <= _MOST_NAMED_PARTS else lambda _: None
            parts = [
                cls.of(part, name_of_part, f"{shown}.datasets[{number}]")
                for number, part in enumerate(dataset.datasets)
            ]
            return cls(shown, parts, ends=dataset.cumulative_sizes)
        return cls(shown)

    def is_outdated(self, dataset: Any) -> bool:
        """Whether the program has since given a Subset other indices, as it does in active learning."""
        if self.indices is not None:
            return self.indices is not getattr(dataset, "indices", None) or self.parts[0].is_outdated(dataset.dataset)
        return bool(self.ends) and (
            self.ends is not getattr(dataset, "cumulative_sizes", None)
            or any(map(IndexMap.is_outdated, self.parts, dataset.datasets))
        )

    def row_of(self, key: Any) -> tuple[int | None, str | None]:
        """Returns a sampler's key as an index of the innermost dataset, and its name. A key may be no index at all."""
        try:
            index = operator.index(key)
            if self.indices is not None:
                return self.parts[0].row_of(self.indices[index])
            if self.ends:
                index %= self.ends[-1]
                part = bisect.bisect(self.ends, index)
                return self.parts[part].row_of(index - (self.ends[part - 1] if part else 0))
        except (TypeError, ValueError, LookupError, RuntimeError):
            return None, None
        return (index + self.offset, self.name) if abs(index) < 2**62 else (None, None)


class LoaderSource:
    """The dataset of a loader, and its collate function."""

    def __init__(self, dataset: Any, indexes: IndexMap, keeps_order: bool) -> None:
        self.dataset_id = id(dataset)
        self.indexes = indexes
        self.keeps_order = keeps_order
        self.were_workers_compared = False
        self.dataset: Callable[[], Any] = lambda: None  # Each returns None if it is gone or not needed.
        self.collate: Callable[[], Any] = lambda: None

    def keep_for_check(self, dataset: Any, collate: Any, sampler: Any) -> None:
        """Remembers the dataset and the collate function for as long as the program has them."""
        self.dataset, self.collate = _reference_to(dataset, sampler), _reference_to(collate, sampler)


def _reference_to(value: Any, owner: Any) -> Callable[[], Any]:
    """Returns a weak reference. A value that can have none, such as a list, is held for as long as `owner` lives."""
    if type(value).__weakrefoffset__:
        return weakref.ref(value)
    if not type(owner).__weakrefoffset__:
        return lambda: None
    held = [value]
    owner_reference = weakref.ref(owner, lambda _: held.clear())
    return lambda: held[0] if owner_reference() is not None else None


class CheckedRows(NamedTuple):
    """The result of comparing a batch with its dataset."""

    items: Sequence[int | None]  # For each row, the position of its key.
    fields: Sequence[Fields]  # For each key, those of the dataset's item.


@dataclass(eq=False, slots=True)
class LoadedBatch:
    """A batch that a loader has returned. It holds none of its tensors."""

    loader_pass: LoaderPass
    number: int
    source: LoaderSource
    keys: Sequence[Any] = ()  # What the sampler gave for it.
    is_one_item: bool = False  # The dataset returned the whole batch for one key.
    shapes: list[Shape] = field(default_factory=list)
    columns: dict[str, Sequence[str | int]] = field(default_factory=dict)  # Its texts and ids.
    node_offsets: list[int] | None = None  # For a batch of graphs, where the nodes of each begin, and their total.
    checked: CheckedRows | None = None
    serial: int = 0  # Counts the batches of all loaders.
    rng: RngState | None = None  # From just before the dataset was read, unless workers read it.
    is_bad_again: bool | None = None  # Whether its rows hold a NaN or an infinity each time that they are read.

    @property
    def position(self) -> tuple[int, int]:
        """Its epoch and its number in the epoch."""
        return self.loader_pass.epoch, self.number

    @property
    def size(self) -> int:
        """The number of rows. A collate function may have dropped some, or put the batch on the second axis."""
        count = 0 if self.is_one_item else len(self.keys)
        if self.node_offsets:
            return len(self.node_offsets) - 1
        lengths = [*(shape[0] for shape in self.shapes if len(shape) == 1), *map(len, self.columns.values())]
        if count and (count in lengths or (self.source.keeps_order and (count,) in (s[:1] for s in self.shapes))):
            return count
        shorter = [length for length in lengths if length < count or not count]
        if count and not shorter and any(count in shape[:2] for shape in self.shapes):
            return count
        return next(iter([*shorter, *(shape[0] for shape in self.shapes if shape)]), count)

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that it takes."""
        return _KEY_BYTES * len(self.keys) + _FIELD_BYTES * sum(map(len, self.columns.values()))

    @property
    def needs_check(self) -> bool:
        """Whether only a comparison with the dataset can tell which key each row has."""
        return bool(self.keys) and not (self.source.keeps_order or self.is_one_item or self.checked)

    def axis_of(self, shape: Shape) -> SampleAxis | None:
        """Returns where the samples lie in one of its tensors."""
        size = self.size
        if self.node_offsets and shape[:1] == (self.node_offsets[-1],):
            return SampleAxis.along(0, np.repeat(np.arange(size), np.diff(self.node_offsets)))
        if size not in shape[: 1 if self.node_offsets else 2]:
            return None
        return SampleAxis.along(shape.index(size), np.arange(size))

    def samples(self, with_fields: bool) -> list[Sample]:
        """Returns a sample for each row, and then one without a position for each key that has no known row."""
        size = self.size
        items: Sequence[int | None] = [None] * size
        if self.keys and (self.is_one_item or len(self.keys) == 1):
            items = [0] * size
        elif self.source.keeps_order and len(self.keys) == size:
            items = range(size)
        elif self.checked and self.checked.items:
            items = self.checked.items
        unplaced = sorted(set(range(len(self.keys))).difference(items))
        columns = {name: column for name, column in self.columns.items() if len(column) == size}
        samples = []
        for position, item in [*enumerate(items), *((None, item) for item in unplaced)]:
            index, dataset = (None, None) if item is None else self.source.indexes.row_of(self.keys[item])
            fields = (
                dict(self.checked.fields[item]) if self.checked and self.checked.fields and item is not None else {}
            )
            if position is not None:
                fields |= {name: column[position] for name, column in columns.items()}
            samples.append(Sample(position, index, None, self.number, dataset, (with_fields and fields) or None))
        return samples


def size_of_dataset(dataset: Any) -> int | None:
    """Returns the number of rows of a dataset that has indices."""
    try:
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    except Exception:  # A loader with a sampler of its own never asks.
        return None


def fetch_batch(dataset: Any, collate: Any, is_collated: bool, keys: Sequence[Any]) -> Any:
    """Reads a batch as a DataLoader does. Without `is_collated`, the dataset itself makes a batch of the keys."""
    fetcher = _DatasetKind.create_fetcher(_DatasetKind.Map, dataset, is_collated, collate, False)
    return fetcher.fetch(list(keys) if is_collated or len(keys) > 1 else keys[0])


def has_items(batch: Any) -> bool:
    """Whether a batch has named parts, as a dict has. That of a recommender may have a tensor called `items`."""
    return callable(getattr(batch, "items", None))


def named_parts(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields the parts of a batch or of a dataset's item, with names such as `meta.path`, or `1` in a tuple.

    A list that begins with a text or a number is one part, except for the item itself.
    """
    pairs: Any = None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        pairs = zip(value._fields, value, strict=True)
    elif isinstance(value, tuple | list):
        is_plain = bool(value) and isinstance(value[0], str | int | float | np.generic)
        if not is_plain or (not depth and len(set(map(type, value))) > 1):
            pairs = enumerate(value[:_MOST_FIELDS])
    elif isinstance(value, Mapping) or (not depth and has_items(value)):
        pairs = value.items()
    elif not depth and hasattr(value, "__dict__") and not isinstance(value, Tensor):
        pairs = vars(value).items()
    if pairs is None:
        yield name or "0", value
    elif depth < _DEEPEST_FIELD:
        for key, part in pairs:
            yield from named_parts(part, f"{name}.{key}" if name else str(key), depth + 1)


def columns_of(batch: Any) -> dict[str, Sequence[str | int]]:
    """Returns copies of a batch's lists of texts, and of its integers that are named like ids. No device is read."""
    columns: dict[str, Sequence[str | int]] = {}
    for name, part in named_parts(batch):
        if isinstance(part, Tensor | np.ndarray):
            is_readable = part.ndim == 1 and (not isinstance(part, Tensor) or (type(part) is Tensor and part.is_cpu))
            if not (is_readable and _ID_NAME.fullmatch(name)) or getattr(part, "is_sparse", False):
                continue
            part = part.tolist()  # A worker's tensor would keep a file descriptor open.
        if isinstance(part, tuple | list) and part and len(columns) < _MOST_FIELDS:
            if all(isinstance(text, str) for text in part):
                columns[name] = [str(text)[:MOST_CHARACTERS] for text in part]
            elif _ID_NAME.fullmatch(name) and all(type(number) is int for number in part):
                columns[name] = list(part)
    return columns


def fields_of(item: Any) -> Fields:
    """Returns the texts of a dataset's item, and its integers that are named like ids."""
    fields: Fields = {}
    for name, part in named_parts(item):
        if isinstance(part, str) and len(fields) < _MOST_FIELDS:
            fields[name] = str(part)[:MOST_CHARACTERS]
        elif isinstance(part, int | np.integer) and _ID_NAME.fullmatch(name):
            fields[name] = int(part)
    return fields
