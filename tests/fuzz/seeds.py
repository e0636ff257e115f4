"""The first inputs of each fuzz target: pieces of the real dumps in the corpus."""

import os
from functools import cache
from pathlib import Path

from dumpdb.formats.debugger_v2 import file_sets
from dumpdb.formats.debugger_v2.decode import records
from dumpdb.formats.protos import parse
from dumpdb.formats.tfdbg import file_names
from tests import support
from tests.fuzz.targets import SEPARATOR
from tests.listening import fake_client

MOST_BYTES = 32 << 10
# How many records each V2 target takes of the graphs, the executions and the traces.
_V2_SHARES = {"v2_traces": (20, 2, 60), "v2_executions": (10, 30, 5), "v2_graphs": (150, 4, 20)}
_NOTATION = [b"a:0[0, :5]", b"a[..., -1, ::2,]", b"0,1e-8", b"[[-inf, -1], [1, inf]]", b"-" * 20_000 + b"1"]


def seeds(target):
    """Returns up to 100 inputs for a target, spread evenly over their sizes."""
    found = sorted(
        {seed for seed in _candidates(target) if len(seed) <= MOST_BYTES}, key=lambda seed: (len(seed), seed)
    )
    return found[:: len(found) // 100 + 1]


def _candidates(target):
    match target:
        case "tensor_event":
            return _contents(file_names.is_tensor_file)
        case "numeric_summary":
            summaries = _contents(lambda name: "_DebugNumericSummary_" in name or "_DebugNanCount_" in name)
            return [parse("Event", event).summary.value[0].tensor.tensor_content for event in summaries]
        case "file_names":
            return [os.fsencode("\n".join(path.parts[-3:])) for path in _tfdbg_files()]
        case "graph_file":
            return [parse("Event", event).graph_def for event in _contents(file_names.GRAPH_FILE.fullmatch)]
        case "core_metadata":
            whole = _contents(file_names.CORE_FILE.fullmatch)
            return whole + [parse("Event", event).log_message.message.encode() for event in whole]
        case "v2_records":
            files = [Path(f"{stem}.{file_sets.TRACES}") for stem in _v2_stems()]
            others = [_file_set(stem, (1, 1, 1, 2, 1, 1), marked=False) for stem in _v2_stems()[::4]]
            traces = [SEPARATOR.join(_payloads(path)[:3]) for path in files]
            return [path.read_bytes()[:600] for path in files] + traces + others
        case "grpc_stream":
            return [SEPARATOR.join(events) for events in _streams()]
        case "slices_and_ranges":
            return _NOTATION
    return [_file_set(stem, (1, 1, 5, *_V2_SHARES[target])) for stem in _v2_stems()]


@cache
def _tfdbg_files():
    return sorted(path for path in (support.unpacked("tfdbg") / "dumps").rglob("*") if path.is_file())


def _streams():
    code = [fake_client.traceback("/a.py", {"a": 1}), fake_client.source_file("/a.py", "a = 1")]
    yield [*code, fake_client.graph("a", "b", gated=True), fake_client.core(), fake_client.tensor("a")]
    for path in sorted((support.unpacked("tfdbg") / "dumps" / support.NEWEST).rglob("_tfdbg_core_*"))[::4]:
        yield fake_client.events_of(path.parent, chunk_bytes=16)


def _contents(is_wanted):
    return [path.read_bytes() for path in _tfdbg_files() if is_wanted(path.name)]


def _v2_stems():
    return sorted(path.with_suffix("") for path in support.unpacked("debugger_v2").rglob("tfdbg_events.*.metadata"))


def _payloads(path):
    content = path.read_bytes()
    return [content[start : start + length] for start, length, *_ in records._scan(content)[0].tolist()]


def _file_set(stem, counts, marked=True):
    """Encodes the last `counts` records of each file of a Debugger V2 file set as one input for `v2_file_set`.

    Unless `marked`, the records lack the byte that says which file they are from.
    """
    pieces = []
    for number, (suffix, count) in enumerate(zip(file_sets.SUFFIXES, counts, strict=True)):
        for payload in _payloads(Path(f"{stem}.{suffix}"))[-count:]:
            event = parse("DebugEvent", payload)
            event.DiscardUnknownFields()
            # Source text and stacks would draw most of the mutations.
            if event.HasField("source_file"):
                del event.source_file.lines[2:]
            for kind in filter(event.HasField, ("graph_op_creation", "execution")):
                location = parse("CodeLocation", getattr(event, kind).code_location)
                location.DiscardUnknownFields()
                del location.stack_frame_ids[:-1]
                getattr(event, kind).code_location = location.SerializeToString()
            pieces.append((bytes([number]) if marked else b"") + event.SerializeToString())
    return SEPARATOR.join(pieces)
