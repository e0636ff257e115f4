"""The Arrow schemas of a recording's files, which the recorder and the reader share."""

import pyarrow as pa

from dumpdb.formats.recorded.layout import COUNTS, MAGNITUDES, VERSION, VERSION_KEY


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns, {VERSION_KEY: str(VERSION)})


_TEXT, _INT, _LONG = pa.string(), pa.int32(), pa.int64()
_OUTPUT = pa.struct(
    {"slot": _INT, "dtype": _TEXT, "shape": pa.list_(_LONG), "checksum": pa.uint64()}
    | dict.fromkeys(COUNTS, _LONG)
    | dict.fromkeys(MAGNITUDES, pa.float64())
    | {"values_offset": _LONG, "values_bytes": _LONG}
)

JOURNAL_SCHEMA = _schema(event=_TEXT, content=_TEXT)
VITALS_SCHEMA = _schema(
    step=_INT,
    epoch=_INT,
    batch=_INT,
    timestamp=_LONG,
    sheet_id=_INT,
    readings=pa.list_(pa.float32()),
    global_step=_LONG,
)
OPS_SCHEMA = _schema(
    **dict.fromkeys(("name", "op_type", "device", "attributes", "role", "layer", "phase"), _TEXT),
    forward_op=_INT,
    timestamp=_LONG,
    inputs=pa.list_(pa.struct({"index": _INT, "op": _INT, "slot": _INT})),
    outputs=pa.list_(_OUTPUT),
    stack=pa.list_(pa.struct({"file_path": _TEXT, "line": _INT, "function": _TEXT})),
)
VALUES_SCHEMA = _schema(dtype=_TEXT, shape=pa.list_(_LONG), content=pa.large_binary())
