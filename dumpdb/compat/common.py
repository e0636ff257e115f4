"""Run keys. Stands in for tensorflow.python.debug.lib.common."""

import json
from typing import Any, NamedTuple

GRPC_URL_PREFIX = "grpc://"


class RunKey(NamedTuple):
    feed_names: list[str]
    fetch_names: list[str]


def get_graph_element_name(elem: Any) -> str:
    return str(getattr(elem, "name", elem))


def get_flattened_names(feeds_or_fetches: Any) -> list[str]:
    """The names in nested lists, tuples and dicts. Of a dict it is the values that count, as in tfdbg."""
    match feeds_or_fetches:
        case dict():
            return get_flattened_names(list(feeds_or_fetches.values()))
        case list() | tuple():
            return [name for member in feeds_or_fetches for name in get_flattened_names(member)]
    return [get_graph_element_name(feeds_or_fetches)]


def get_run_key(feed_dict: Any, fetches: Any) -> str:
    """The JSON array [feed names, fetch names], the shape of the column runs.run_key."""
    return json.dumps([get_flattened_names(side) for side in (feed_dict, fetches)])
