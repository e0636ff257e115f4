"""The file names and Arrow schemas of a recording, which the recorder and the reader share."""

import re

import pyarrow as pa

VERSION = 2
VERSION_KEY, RUN_KEY = b"dumpdb.recording", b"dumpdb.run"  # Keys in the metadata of a file's schema.
DEBUG_OP = "RECORDED"  # The `debug_op` of every recorded tensor.

JOURNAL, VITALS = "journal.arrows", "vitals.arrows"
LAST_GOOD, CLAIM_FILE, VERDICT_FILE, REPLAY_FILE = "last_good", "job.json", "verdict.json", "replay.json"
ALERTS_FILE = "alerts.jsonl"
# Matches the files that an ingest reads. The group is the recording's name.
FILE = re.compile(r"(?:.*/)?(rec-[0-9a-f]+(?:-w[0-9]+)?)\.(?:journal|vitals|(?:ops|values)-[0-9]+)\.arrows", re.DOTALL)
_JSON_FILES = "|".join(map(re.escape, (CLAIM_FILE, VERDICT_FILE, REPLAY_FILE, ALERTS_FILE)))
_SAVED_STEP = r"rec-[^/]+\.step-[0-9]+\.(?:json|draft|[^/]+\.safetensors)"
# Matches the files that belong to a recording but that an ingest does not read.
OTHER_FILE = re.compile(rf"(?:.*/)?(?:{LAST_GOOD}[^/]*\.(?:h5|npz|pt)|{_JSON_FILES}|{_SAVED_STEP})", re.DOTALL)


def ops_file(name: str, number: int) -> str:
    """Returns the name of the file that holds the ops and statistics of one run of the recording `name`."""
    return f"{name}.ops-{number:06}.arrows"


def values_file(name: str, number: int) -> str:
    """Returns the name of the file that holds the tensor values of one run of the recording `name`."""
    return f"{name}.values-{number:06}.arrows"


def saved_step_file(name: str, number: int) -> str:
    """Returns the name of the JSON file of the step that the recording `name` has saved for one of its incidents."""
    return f"{name}.step-{number:06}.json"


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns, {VERSION_KEY: str(VERSION)})


_TEXT, _INT, _LONG = pa.string(), pa.int32(), pa.int64()
COUNTS = ("element_count", "nan_count", "pos_inf_count", "neg_inf_count", "zero_count")
MAGNITUDES = ("min", "max", "mean", "std", "l2_norm")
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
