"""Runs the readers on bytes in memory, with no database."""

import struct
from dataclasses import dataclass
from io import BytesIO

import google_crc32c

from dumpdb.formats.debugger_v2 import file_sets
from dumpdb.formats.debugger_v2.incremental import planning
from dumpdb.formats.interface import AwaitedTask, DumpPart, PlanContext
from dumpdb.sources.base import FileStamp, Listing, Source

FILE_SET = "tfdbg_events.1.host"


@dataclass
class MemorySource(Source):
    """A source whose files are a dict from path to bytes."""

    files: dict
    location: str = "memory"

    def within(self, directory):
        prefix = f"{directory}/"
        return MemorySource({path[len(prefix) :]: data for path, data in self.files.items() if path.startswith(prefix)})

    def full_path(self, path):
        return path

    def scan(self, directory):
        return Listing([path for path in self.files if path.rpartition("/")[0] == directory])

    def open(self, path):
        return BytesIO(self.files[path])

    def stamp(self, path):
        return FileStamp(len(self.files[path]), 0)


def checked(data):
    """Returns the data followed by its masked CRC-32C, as in a TFRecord file."""
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(payload):
    """Frames a payload as one TFRecord."""
    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def plain(rows):
    """Returns a reader's tables as lists of dicts, once Arrow has checked their buffers."""
    for table in rows.tables.values():
        table.validate(full=True)
    return {name: table.to_pylist() for name, table in rows.tables.items()}


def read_file_set(source):
    """Yields the rows of the whole plan of a Debugger V2 file set."""
    context = PlanContext(source, links=None, statistics=True, state=None, revisit=False, indexed=dict, on_gone=str)
    plan = planning.plan(DumpPart(file_sets.FORMAT, "", FILE_SET), context)
    answer = None
    while True:
        try:
            step = plan.send(answer)
        except StopIteration:
            return
        if isinstance(step, AwaitedTask):
            answer = step.work()
            if step.meanwhile:
                yield step.meanwhile()
        else:
            answer = None
            yield step
