"""Fetches the rows of the table `data` that meet a condition, however many there are.

The rows are wide and a sort holds all of them in memory, so a long answer is fetched in pages: one query for each range
of the first sort key.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from dumpdb.query.datum import Datum, data_of, public_columns, select_data
from dumpdb.query.rows import Answer
from dumpdb.query.session import Session

if TYPE_CHECKING:
    import pyarrow as pa

FEW_ROWS = 5000  # Fetching up to this many as Python objects is faster than importing Arrow.
PAGE_ROWS = 200_000
BATCH_ROWS = 8192
_SAMPLES_PER_PAGE = 100

# The last columns of the tables that `find` and `lt` print.
FOUND_COLUMNS = ("nan_count", "pos_inf_count", "neg_inf_count", "min", "max")
LISTED_COLUMNS = ("dump_size_bytes",)


class Matches:
    """The rows that meet a condition, counted but not yet fetched. `gaps`, `notes` and `undecided` are as in Answer."""

    def __init__(
        self,
        session: Session,
        condition: str,
        parameters: Mapping[str, Any],
        keys: Sequence[str],
        reverse: bool,
        limit: int,
    ) -> None:
        """Counts the rows. `keys` are the sort columns. `limit` is 0 for all; a limit needs time order."""
        self._session = session
        self._condition = condition
        self._parameters = parameters
        self._limit = limit
        self._page_key = keys[0]
        self._reverse = reverse
        self._order = ", ".join(f"{key} DESC" if reverse else key for key in keys)
        self._source = f"FROM _core_located_data() data WHERE {condition}"
        earliest = f" ORDER BY timestamp LIMIT {limit}" if limit else ""
        self._count, self._last_timestamp = session.rows(
            f"SELECT count(*), max(timestamp) FROM (SELECT timestamp {self._source}{earliest})", **parameters
        )[0].values()
        self.gaps: list[str] = []
        self.notes: list[str] = []
        self.undecided: list[str] = []
        self.on_fetched: Callable[[], None] = lambda: None  # Called after the last query, to release the database.

    def __len__(self) -> int:
        return int(self._count)

    @property
    def passes_check(self) -> bool:
        """Whether nothing was found, and nothing could have been missed."""
        return not self and not self.gaps

    @property
    def are_few(self) -> bool:
        """Whether the rows are better fetched as Python objects than through Arrow."""
        return len(self) <= FEW_ROWS

    @property
    def has_pages(self) -> bool:
        """Whether the rows take several queries, between which the database stays open."""
        return len(self) > PAGE_ROWS

    @cached_property
    def columns(self) -> list[str]:
        """The names of the public columns."""
        return public_columns(self._every_column)

    def shared(self, columns: Sequence[str]) -> dict[str, Any]:
        """Returns the name and value of each of these columns that is the same in every row."""
        rows = f"{self._source} ORDER BY {self._order} LIMIT {self._limit}" if self._limit else self._source
        extremes = ", ".join(f"[min({column}), max({column})] AS {column}" for column in columns)
        found = self._session.rows(f"SELECT {extremes} FROM ({rows})", **self._parameters)[0]
        return {column: least for column, (least, greatest) in found.items() if least == greatest}

    def fetched(self) -> Answer[Datum]:
        """Fetches all the rows."""
        found = self._as_objects() if self.are_few else self._in_arrow()
        found.gaps, found.notes, found.undecided = self.gaps, self.notes, self.undecided
        return found

    def batches(self, columns: Sequence[str], most: int = 0) -> Iterator["pa.RecordBatch"]:
        """Yields these columns of all rows, or of the first `most`, as Arrow batches. Call it only once."""
        limit = min(filter(None, (most, self._limit)), default=0)
        pages = [("true", dict[str, Any]())] if limit else self._pages()
        for number, (within, bounds) in enumerate(pages, 1):
            query = f"SELECT {', '.join(columns)} {self._source} AND {within} ORDER BY {self._order}"
            if limit:
                query += f" LIMIT {limit}"
            page = self._session.connection.sql(query, params={**self._parameters, **bounds}).to_arrow_table(BATCH_ROWS)
            if number == len(pages):
                self.on_fetched()
            yield from filter(len, page.to_batches(BATCH_ROWS))
            del page  # Frees it before the next one is fetched.

    @cached_property
    def _every_column(self) -> list[str]:
        return self._session.rows("FROM _core_located_data() LIMIT 0").columns

    def _as_objects(self) -> Answer[Datum]:
        """Fetches the rows without Arrow. A bound on the timestamp lets DuckDB skip the later rows."""

        def select(within: str) -> Answer[Datum]:
            condition = f"{self._condition} AND {within}"
            return select_data(self._session, condition, self._parameters, self._order, self._limit)

        found = select(f"timestamp <= {self._last_timestamp}" if self else "false")
        # A condition such as random() < 0.1 does not find the same rows twice.
        return found if len(found) == len(self) else select("true")

    def _in_arrow(self) -> Answer[Datum]:
        from dumpdb.query.arrow_columns import rows_in

        columns = self._every_column
        return data_of(columns, (row for batch in self.batches(columns) for row in rows_in(batch)))

    def _pages(self) -> list[tuple[str, dict[str, Any]]]:
        """Splits the query into pages of about PAGE_ROWS rows, each a range of the first sort key.

        The bounds come from a sample, but the ranges cover every row. Returns a SQL condition and its parameters for
        each page, in the order of the answer.
        """
        page_count = math.ceil(len(self) / PAGE_ROWS)
        key = self._page_key
        if page_count <= 1:
            return [("true", {})]
        sample = self._session.column(
            f"FROM (SELECT {key} {self._source} AND {key} IS NOT NULL) "
            f"USING SAMPLE {page_count * _SAMPLES_PER_PAGE} ROWS ORDER BY 1",
            **self._parameters,
        )
        bounds = list(dict.fromkeys(sample[_SAMPLES_PER_PAGE::_SAMPLES_PER_PAGE]))
        if not bounds:
            return [("true", {})]
        pages: list[tuple[str, dict[str, Any]]] = [
            (f"{key} < $high", {"high": bounds[0]}),
            *((f"{key} >= $low AND {key} < $high", {"low": low, "high": high}) for low, high in pairwise(bounds)),
            (f"{key} >= $low", {"low": bounds[-1]}),
        ]
        return [*(reversed(pages) if self._reverse else pages), (f"{key} IS NULL", {})]


def data_columns(rows: Answer[Datum] | Matches, *last_columns: str) -> list[str]:
    """Chooses the columns of `data` to show in a table, ending with `last_columns`.

    `dump`, `device`, `debug_op` and `occurrence` are shown only if they differ between rows.
    """
    optional = ("dump", "device", "debug_op", "occurrence")
    constant = rows.shared(optional) if rows else optional
    columns = ["dump", "run", "rel_timestamp", "tensor_name", *optional[1:], "op_type", "dtype", "shape"]
    return [*(column for column in columns if column not in constant), *last_columns]
