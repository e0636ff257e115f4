"""Finds the modules and optimizers that a compiled or transformed function may use."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

_DEEPEST_FUNCTION = 3  # How many references deep the search goes.
_MOST_SEARCHED_ITEMS = 100


def reachable_owners(things: Iterable[Any], depth: int = 0) -> Iterator[Module | Optimizer]:
    """Yields the modules and optimizers among `things`, and those that a function among them refers to.

    It follows lists, partials, the objects of bound methods, closures and the globals that a function names.
    """
    for thing in things:
        if isinstance(thing, Module | Optimizer):
            yield thing
        elif depth == _DEEPEST_FUNCTION or isinstance(thing, Tensor | type):
            continue
        elif isinstance(thing, list | tuple):
            yield from reachable_owners(thing[:_MOST_SEARCHED_ITEMS], depth + 1)
        elif isinstance(thing, functools.partial):
            yield from reachable_owners([thing.func, *thing.args, *thing.keywords.values()], depth)
        elif hasattr(thing, "__func__"):
            owner = thing.__self__
            attributes = () if isinstance(owner, Module) else getattr(owner, "__dict__", {}).values()
            yield from reachable_owners([owner, *attributes], depth + 1)
        elif code := getattr(thing, "__code__", None):
            named = [thing.__globals__.get(name) for name in code.co_names]
            for cell in thing.__closure__ or ():
                with suppress(ValueError):
                    named.append(cell.cell_contents)
            yield from reachable_owners(named, depth + 1)
