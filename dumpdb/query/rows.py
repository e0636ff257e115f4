"""What queries return."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeVar


class Row(Mapping[str, Any]):
    """One row. A column reads as `row.node_name` or as `row["node_name"]`."""

    __slots__ = ("_positions", "_values")

    def __init__(self, positions: Mapping[str, int], values: Sequence[Any]) -> None:
        self._positions, self._values = positions, values

    def __getitem__(self, column: str) -> Any:
        return self._values[self._positions[column]]

    def __getattr__(self, column: str) -> Any:
        if column.startswith("_") or column not in self._positions:
            raise AttributeError(column)
        return self[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.items())})"


RowType = TypeVar("RowType")


class Answer(list[RowType]):
    """A list of rows that knows its columns, and what may be missing from it.

    `gaps` are sentences on losses and unknown statistics that could hide a row; `notes` are other things to know.
    `undecided` are the gaps that more of the same dump would not close: tensors that a filter cannot judge.
    """

    def __init__(
        self, rows: Iterable[RowType], columns: Sequence[str], gaps: Iterable[str] = (), notes: Iterable[str] = ()
    ) -> None:
        super().__init__(rows)
        self.columns, self.gaps, self.notes = list(columns), list(gaps), list(notes)
        self.undecided: list[str] = []

    def values(self, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        """Each row as a sequence of these columns."""
        layout = None
        pick: Callable[[Sequence[Any]], Any] = tuple
        for row in self:
            if not isinstance(row, Row):
                yield [getattr(row, column) for column in columns]
                continue
            if row._positions is not layout:
                layout, pick = row._positions, itemgetter(*(row._positions[column] for column in columns))
            yield pick(row._values) if len(columns) > 1 else [pick(row._values)]

    def shared(self, columns: Sequence[str]) -> dict[str, Any]:
        """Those of these columns that have the same value in every row, with that value."""
        first = zip(columns, next(self.values(columns), ()), strict=False)
        return {column: value for column, value in first if all(row[0] == value for row in self.values([column]))}

    @property
    def passes_check(self) -> bool:
        """Whether nothing was found, and nothing could have been missed."""
        return not self and not self.gaps


def rows_of(columns: Sequence[str], values: Iterable[Sequence[Any]]) -> Answer[Row]:
    positions = {name: position for position, name in enumerate(columns)}
    return Answer((Row(positions, row) for row in values), columns)
