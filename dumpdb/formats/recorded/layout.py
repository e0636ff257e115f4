"""The file names and constants of a recording, which the recorder and the reader share."""

import re

VERSION = 2
VERSION_KEY, RUN_KEY = b"dumpdb.recording", b"dumpdb.run"  # Keys in the metadata of a file's schema.
DEBUG_OP = "RECORDED"  # The `debug_op` of every recorded tensor.
COUNTS = ("element_count", "nan_count", "pos_inf_count", "neg_inf_count", "zero_count")
MAGNITUDES = ("min", "max", "mean", "std", "l2_norm")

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
