"""`Row` and `Answer`, the types that queries return."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from itertools import islice
from operator import itemgetter
from typing import Any, TypeVar

from dumpdb.errors import InputError
from dumpdb.query.cells import aligned, table_cell
from dumpdb.text import counted, printable

_SHOWN_ROWS = 100


class Row(Mapping[str, Any]):
    """One row of an answer: a read-only mapping whose columns are also attributes.

    `row.node_name` and `row["node_name"]` are the same, and `dict(row)` has all the columns.
    """

    __slots__ = ("_positions", "_values")

    def __init__(self, positions: Mapping[str, int], values: Sequence[Any]) -> None:
        self._positions = positions  # The index of each column in `values`. The rows of an answer share it.
        self._values = values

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
    """The result of a question: a list of rows that also knows what may be missing from it.

    It prints as a table, shows as HTML in Jupyter, and converts to a DataFrame with `df()` or `pl()`.

    Attributes:
        columns: The names of all the columns.
        gaps: Sentences on whatever could have hidden a row, such as damaged files or unknown statistics.
        undecided: The gaps about tensors that a filter cannot decide. More data from the job would not close them.
        notes: Other sentences about the answer, such as the run that it came from.
        shown_columns: The columns to print, or an empty list for all.
    """

    def __init__(
        self, rows: Iterable[RowType], columns: Sequence[str], gaps: Iterable[str] = (), notes: Iterable[str] = ()
    ) -> None:
        super().__init__(rows)
        self.columns = list(columns)
        self.gaps = list(gaps)
        self.notes = list(notes)
        self.undecided: list[str] = []
        self.shown_columns: list[str] = []

    def values(self, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        """Yields the values of these columns for each row."""
        positions = None  # Rows usually share one dict of positions, so `pick` is rarely rebuilt.
        pick: Callable[[Sequence[Any]], Any] = tuple
        for row in self:
            if not isinstance(row, Row):
                yield [getattr(row, column) for column in columns]
                continue
            if row._positions is not positions:
                positions = row._positions
                pick = itemgetter(*(positions[column] for column in columns))
            yield pick(row._values) if len(columns) > 1 else [pick(row._values)]

    def shared(self, columns: Sequence[str]) -> dict[str, Any]:
        """Returns the name and value of each of these columns that is the same in every row."""
        first = zip(columns, next(self.values(columns), ()), strict=False)
        return {column: value for column, value in first if all(row[0] == value for row in self.values([column]))}

    @property
    def passes_check(self) -> bool:
        """Whether nothing was found, and nothing could have been missed."""
        return not self and not self.gaps

    @property
    def default_columns(self) -> list[str]:
        """The columns that a printed table shows: `shown_columns`, or all if that is empty."""
        return self.shown_columns or self.columns

    @property
    def footer_lines(self) -> list[str]:
        """The lines that are printed after the table: the notes, and a warning for each gap."""
        return [*self.notes, *(f"Warning: {gap}" for gap in self.gaps)]

    def df(self) -> Any:
        """Returns a pandas DataFrame with every column."""
        return _import_optional("pandas").DataFrame(list(map(list, self.values(self.columns))), columns=self.columns)

    to_pandas = df

    def pl(self) -> Any:
        """Returns a Polars DataFrame with every column."""
        return _import_optional("polars").DataFrame(
            {name: [row[0] for row in self.values([name])] for name in self.columns}, strict=False
        )

    def __str__(self) -> str:
        rows, footer = self._as_shown()
        table = aligned(self.default_columns, rows)[0] if rows or not footer else []
        return ("".join(table) + "\n".join(footer)).strip("\n")

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """Shows the table in IPython."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        """Shows the table and its footer in Jupyter."""
        import html

        rows, footer = self._as_shown()
        text = html.escape("\n".join(footer).strip("\n"))
        content = ""
        if rows or not text:
            body = "".join(_html_row("td", row) for row in rows)
            content += f"<table><thead>{_html_row('th', self.default_columns)}</thead><tbody>{body}</tbody></table>"
        if text:
            content += f'<pre style="white-space: pre-wrap">{text}</pre>'
        # Without these classes, Jupyter would take dollar signs in a name for mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _as_shown(self) -> tuple[list[Sequence[Any]], list[str]]:
        """Returns the first rows with only the printed columns, and the lines that follow them."""
        more = len(self) - _SHOWN_ROWS
        left_out = [f"{counted(more, 'more row')} left out. df() gives all."] if more > 0 else []
        return list(islice(self.values(self.default_columns), _SHOWN_ROWS)), [
            *left_out,
            *map(printable, self.footer_lines),
        ]


class Verdict(Answer[Row]):
    """An answer with a conclusion, such as that of `why`. Its repr is its printed text, not a list of rows."""

    def __repr__(self) -> str:
        return str(self)


def _html_row(tag: str, values: Sequence[Any]) -> str:
    import html

    cells = []
    for value in values:
        side = "right" if type(value) in (int, float) else "left"
        cells.append(f'<{tag} style="text-align: {side}">{html.escape(table_cell(value))}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"


def _import_optional(name: str) -> Any:
    """Imports a DataFrame library, which dumpdb does not depend on."""
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"This method needs {name}, which is not installed. Run: pip install {name}") from error


def rows_of(columns: Sequence[str], values: Iterable[Sequence[Any]]) -> Answer[Row]:
    """Builds an answer from column names and a sequence of values for each row."""
    positions = {name: position for position, name in enumerate(columns)}
    return Answer((Row(positions, row) for row in values), columns)
