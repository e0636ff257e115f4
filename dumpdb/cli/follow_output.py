"""Prints the result of --until, for `ingest --follow` and `listen`."""

from collections.abc import Iterable
from typing import NamedTuple

from dumpdb.cli.app import say
from dumpdb.cli.tensor_list_output import print_tensor_list
from dumpdb.database import Database
from dumpdb.errors import unwarned, warn
from dumpdb.query.datum import Datum
from dumpdb.query.find import Predicate
from dumpdb.query.rows import Answer


class Until(NamedTuple):
    """The options --until and -fenn."""

    text: str  # The filter as the user wrote it.
    filter: str | Predicate
    exclude_node_names: str | None


def print_match(db: Database, dumps: Iterable[str], until: Until, found: Datum | None, output_format: str) -> None:
    """Prints the tensor that has passed the filter. If there is none, it says whether one may have been missed."""
    print_tensor_list(Answer([found] if found else [], list(found or ())), output_format, "nan_count", "min", "max")
    if found:
        say(f"Stopped at {found.tensor_name} in run {found.run}.")
    elif [gap for dump in dumps for gap in _warn_of_search_gaps(db, until, dump)]:
        say(f"Nothing was seen to pass {until.text}, but it cannot be ruled out.")
    else:
        say(f"No tensor has passed {until.text}.")


def _warn_of_search_gaps(db: Database, until: Until, dump: str) -> list[str]:
    """Warns of anything that could have hidden a match in the dump, and returns those gaps.

    A Python filter has already seen every tensor, so it is not called again. Gaps about tensors that the filter could
    not decide are returned without a warning, since `follow` has issued it.
    """
    with unwarned():
        cheap_filter = (lambda *_: True) if callable(until.filter) else until.filter
        found = db.find(cheap_filter, first_n=1, exclude_node_names=until.exclude_node_names, dump=dump)
    for gap in found.gaps:
        if gap not in found.undecided:
            warn(gap)
    return found.gaps
