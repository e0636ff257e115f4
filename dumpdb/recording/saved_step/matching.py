"""Pairs the variables of a saved step with those of today's program, and merges their hyperparameters."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

Shapes = Mapping[str, Sequence[int] | None]  # By name, in the model's order. A lazy parameter has no shape yet.

_NUMBER = re.compile(r"[_#]?[0-9]+")
_MOST_ANCHORS = 40
_MOST_PREFIXES = 20


def pair_names(today: Shapes, saved: Shapes) -> dict[str, str]:
    """Returns the saved name for each of today's names that has a counterpart of its shape.

    The numbers in names shift when a layer is added, and Keras numbers its layers anew in each model. So names that
    differ only in their numbers are paired in order if there are equally many. Then come equal names, and last what has
    been renamed: the same last part of the name, or else a shape that only one of each has.
    """
    pairs: dict[str, str] = {}

    def pair_by(key_of: Callable[[str], Hashable], is_certain: Callable[[int, int], bool]) -> None:
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        taken = set(pairs.values())
        for side, (shapes, done) in enumerate([(today, pairs.keys()), (saved, taken)]):
            for name, shape in shapes.items():
                if name not in done and shape is not None:
                    groups[key_of(name), tuple(shape)][side].append(name)
        for names, saved_names in groups.values():
            if set(names) != set(saved_names) and is_certain(len(names), len(saved_names)):
                pairs.update(zip(names, saved_names, strict=False))

    pair_by(lambda name: _NUMBER.sub("", name), lambda count, saved_count: count == saved_count)
    taken = set(pairs.values())
    for name, shape in today.items():
        if name not in pairs and name in saved and name not in taken and _fits(shape, saved[name]):
            pairs[name] = name
    pair_by(lambda name: _NUMBER.sub("", name), lambda *_: True)
    pair_by(lambda name: re.split(r"[./]", name)[-1], lambda count, saved_count: count == saved_count)
    pair_by(lambda name: None, lambda count, saved_count: count == saved_count == 1)
    return pairs


def pair_model(today: Shapes, saved: Shapes, name: str | None) -> dict[str, str]:
    """Like `pair_names`, for the dotted paths within one model. The saved names begin with the name of their model.

    Either side may be wrapped, as by peft or Lightning, which adds a prefix to each path. If several saved models fit
    equally well, the one called `name` is taken, or else the first.
    """
    prefixes = _likely_prefixes(today, saved)
    order = {saved_name: position for position, saved_name in enumerate(saved)}

    def merit(pair: tuple[str, str]) -> tuple[int, bool, int]:
        own, other = pair
        fitting = [
            order[candidate]
            for path, shape in today.items()
            if path.startswith(own) and (candidate := other + path[len(own) :]) in saved
            if _fits(shape, saved[candidate])
        ]
        return len(fitting), other.startswith(f"{name}."), -min(fitting, default=0)

    own, other = max(prefixes, key=merit, default=("", f"{name}."))
    if other.startswith(f"{name}.") and (own or other != f"{name}."):  # The same model, of which a part was renamed.
        within = {saved_name for saved_name in saved if saved_name.startswith(f"{name}.")}
    else:
        within = {saved_name for saved_name in saved if saved_name.startswith(other)}
    renamed = {other + path[len(own) :] if path.startswith(own) else f"?{path}": path for path in today}
    found = pair_names(
        {new: today[path] for new, path in renamed.items()},
        {saved_name: shape for saved_name, shape in saved.items() if saved_name in within},
    )
    return {renamed[new]: saved_name for new, saved_name in found.items()}


def _likely_prefixes(today: Shapes, saved: Shapes) -> list[tuple[str, str]]:
    """Returns pairs of prefixes, today's and the saved one, without which some names of both are equal."""
    by_last_part = defaultdict(list)
    for name in saved:
        by_last_part[name.rpartition(".")[2]].append(name)
    votes: Counter[tuple[str, str]] = Counter()
    for path in list(today)[:: 1 + len(today) // _MOST_ANCHORS]:
        for name in by_last_part[path.rpartition(".")[2]]:
            if _fits(today[path], saved[name]):
                own, other = path.split("."), name.split(".")
                while own and len(other) > 1 and own[-1] == other[-1]:
                    own.pop()
                    other.pop()
                votes["".join(f"{part}." for part in own), "".join(f"{part}." for part in other)] += 1
    return [pair for pair, _ in votes.most_common(_MOST_PREFIXES)]


def _fits(shape: Sequence[int] | None, saved_shape: Sequence[int] | None) -> bool:
    return shape is None or saved_shape is None or tuple(shape) == tuple(saved_shape)


def is_renamed(name: str, saved_name: str) -> bool:
    """Whether two paired names differ in more than a prefix, or the numbers that Keras gives its layers."""
    if "/" in name:
        name, saved_name = _NUMBER.sub("", name), _NUMBER.sub("", saved_name)
    return not (f".{name}".endswith(f".{saved_name.partition('.')[2]}") or f".{saved_name}".endswith(f".{name}"))


def are_equal(first: Any, second: Any) -> bool:
    """Whether two plain values are equal. A tuple that has been saved comes back as a list."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return bool(first == second or (first != first and second != second))


def merged(first: Any, saved: Any, today: Any) -> Any:
    """Returns the value to use for an attribute, given its value in the job's first step, in the saved step and today.

    What training has changed is state, and is restored. Anything else is a setting, which a fix may have changed.
    """
    if are_equal(first, saved):
        return today
    return tuple(saved) if isinstance(today, tuple) and isinstance(saved, list) else saved


def merged_rate(first: float | None, saved: float, today: float) -> float:
    """Returns the saved learning rate, scaled as today's initial rate is against the job's."""
    if first is not None and are_equal(first, saved):
        return today
    return saved * (today / first) if first and first != today else saved
