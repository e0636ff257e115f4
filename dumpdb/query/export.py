"""Writes the tables as Parquet."""

import json
import os
from pathlib import Path

from dumpdb.errors import InputError
from dumpdb.query.rows import Answer, Row, rows_of
from dumpdb.query.session import Scope, Session
from dumpdb.sources.base import reason

_IN_DUMP = "$dump IS NULL OR dump = $dump"
_IN_GRAPHS = f"graph_id IN (SELECT graph_id FROM runs WHERE {Scope.CONDITION})"
_TABLES = {
    "dumps": f"FROM dumps WHERE ({_IN_DUMP}) AND dump IN (SELECT dump FROM runs WHERE {Scope.CONDITION}) ORDER BY dump",
    "runs": f"FROM runs WHERE {Scope.CONDITION} ORDER BY dump, run",
    "data": f"FROM data WHERE {Scope.CONDITION}",
    # Not every reader knows Parquet's JSON type.
    "nodes": f"SELECT * REPLACE (attributes::VARCHAR AS attributes) FROM nodes WHERE {_IN_GRAPHS}",
    "edges": f"FROM edges WHERE {_IN_GRAPHS}",
    "watches": f"FROM watches WHERE {_IN_GRAPHS}",
    "problems": f"FROM problems WHERE ({_IN_DUMP}) AND coalesce(run = $run, true)",
}
# Untold, pandas reads integers with a NULL among them as floats, which rounds a 64-bit hash.
_HASH_TYPE = {"name": "content_hash", "pandas_type": "uint64", "numpy_type": "UInt64", "metadata": None}
_PANDAS_TYPES = json.dumps({"index_columns": [], "columns": [_HASH_TYPE]})
_MORE_OPTIONS = {"data": f", KV_METADATA {{pandas: '{_PANDAS_TYPES}'}}"}


def export_parquet(session: Session, directory: str | os.PathLike[str], scope: Scope) -> Answer[Row]:
    session.check(scope)
    folder = output_directory(directory)
    written = []
    for table, query in _TABLES.items():
        path = str(folder / f"{table}.parquet")
        options = "FORMAT parquet, COMPRESSION zstd" + _MORE_OPTIONS.get(table, "")
        count = session.value(f"COPY ({query}) TO $path ({options})", path=path, **scope.parameters)
        written.append((table, count, path))
    return rows_of(("table", "rows", "path"), written)


def output_directory(directory: str | os.PathLike[str]) -> Path:
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{directory} cannot be made a directory: {reason(error)}. Export to another place."
        ) from error
    return Path(directory).absolute()
