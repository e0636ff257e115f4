"""Recognises, parses and makes the names of the files and directories in a tfdbg dump.

A tensor file's name gives its timestamp and collision number. The tensor's node, slot and debug op come from the file's
content (see events.py), not from its name.
"""

import re
from functools import lru_cache
from itertools import filterfalse

METADATA_PREFIX = "_tfdbg_"
DEVICE_PREFIX = "_tfdbg_device_"
FETCHES_FILE = "_tfdbg_fetches_info_"
FEED_KEYS_FILE = "_tfdbg_feed_keys_info_"

# What `dumpdb listen` adds: its working directory beside the run directories, and files within them.
LISTENER_DIRECTORY = "_tfdbg_listener"
TRACEBACK_FILE = "_tfdbg_traceback"
SOURCE_FILE_PREFIX = "_tfdbg_source_file_"
DISABLED_WATCHES_FILE = "_tfdbg_disabled_watches"
PROBLEM_FILE_PREFIX = "_tfdbg_problem_"
_LISTENER_FILE = re.compile(
    rf"{TRACEBACK_FILE}|{SOURCE_FILE_PREFIX}[0-9]+|{DISABLED_WATCHES_FILE}|{PROBLEM_FILE_PREFIX}[a-z_]+"
)

_TIME = r"(?P<time>0|[1-9][0-9]{0,17})"
# TensorFlow appends -1, -2, ... to a name that is already taken within the same microsecond.
_COLLISION = r"(?:-(?P<collision>[1-9][0-9]{0,8}))?"

RUN_DIRECTORY = re.compile(r"run_(?P<time>[0-9]{13,18})_[0-9a-f]+")
GRAPH_FILE = re.compile(rf"_tfdbg_graph_(?:hash[0-9]+_)?{_TIME}{_COLLISION}")
CORE_FILE = re.compile(rf"_tfdbg_core_metadata_(?:sessionrun(?P<index>[0-9]{{1,18}})_)?{_TIME}{_COLLISION}")

# A tensor file is `<stem>_<suffix>`. A stem ends in a slot and a debug op, or names an input or output of a node.
TIME_SUFFIX = re.compile(_TIME + _COLLISION)
WATCH_STEM = re.compile(r".+_[0-9]+_Debug[A-Za-z0-9]+", re.DOTALL)
NODE_IO_STEM = re.compile(r".+[:_](?:in|out)[:_][0-9]+", re.DOTALL)


def base_name(path: str) -> str:
    """Returns the last segment of a path. Paths of a source use `/` on every system."""
    return path.rpartition("/")[2]


def is_metadata(path: str) -> bool:
    """Returns whether a path is named like a file of a run that holds no tensor, such as a graph file."""
    name = base_name(path)
    is_event = name in (FETCHES_FILE, FEED_KEYS_FILE) or GRAPH_FILE.fullmatch(name) or CORE_FILE.fullmatch(name)
    return bool(is_event) or is_listener_file(path)


def is_listener_file(path: str) -> bool:
    """Returns whether a path is named like one of the files that `dumpdb listen` adds to a run directory."""
    return bool(_LISTENER_FILE.fullmatch(base_name(path)))


def split_metadata(paths: list[str]) -> tuple[list[str], list[str]]:
    """Splits paths into two lists: all other files, and the metadata files."""
    in_directory = "/" + METADATA_PREFIX
    candidates = [path for path in paths if in_directory in path or ("/" not in path and METADATA_PREFIX in path)]
    found = list(filter(is_metadata, candidates))
    return list(filterfalse(set(found).__contains__, paths)), found


@lru_cache(100_000)
def is_tensor_stem(stem: str) -> bool:
    """Returns whether a path without its timestamp is named like a tensor file."""
    return bool(WATCH_STEM.fullmatch(stem) or NODE_IO_STEM.fullmatch(stem))


def is_tensor_file(path: str) -> bool:
    """Returns whether a path is named like a tensor file, such as `node_0_DebugIdentity_<timestamp>`."""
    stem, _, suffix = path.rpartition("_")
    return bool(TIME_SUFFIX.fullmatch(suffix)) and is_tensor_stem(stem)


def is_resource_fork(path: str) -> bool:
    """Returns whether a path is named like the `._name` file that macOS keeps beside `name`.

    A node may have such a name too, so this is only a reason to excuse a file that fails to parse.
    """
    return base_name(path).startswith("._")


def graph_file_name(graph_hash: int, time: int) -> str:
    """Returns the name that TensorFlow gives the file of a partition graph."""
    return f"_tfdbg_graph_hash{graph_hash}_{time}"


def core_file_name(session_run_index: int, time: int) -> str:
    """Returns the name that TensorFlow gives the file of a run's core metadata."""
    index = session_run_index % 10**18  # CORE_FILE matches at most 18 digits.
    return f"_tfdbg_core_metadata_sessionrun{index:014}_{time}"


def directory_of_device(device: str) -> str:
    """Returns the name of the directory that holds a device's tensors and graphs."""
    return DEVICE_PREFIX + device.replace("/", ",").replace(":", "_")


@lru_cache(256)
def device_of_directory(directory: str) -> str:
    """Decodes the device from the name of a device directory.

    The name loses the difference between `:` and `_`, so use this only where no event names the device.
    """
    fields = []
    for field in directory.removeprefix(DEVICE_PREFIX).split(","):
        key, _, value = field.partition("_")
        if key == "device":
            value = ":".join(value.rsplit("_", 1))  # XLA_CPU_0 is XLA_CPU:0.
        fields.append(f"{key}:{value}" if value else key)
    return "/".join(fields)
