"""Reads off an operator's schema what it takes, gives and changes."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dumpdb.recording.adapters.torch.arrays import name_of_dtype

_NUMBERS = ("number", "Optional[number]", "Tensor", "float", "List[number]")
_OVERWRITES = re.compile(r"(copy|fill|zero|normal|uniform|random|bernoulli|exponential|set)_")
_EACH = re.compile(r"_foreach_(.*)|(_fused_(?:adamw?|sgd|adagrad)_|_amp_foreach_non_finite_check_and_unscale_)")
_STATISTICS = ("running_mean", "running_var")  # Batch norms change them, though their schemas do not say so.


class Part(NamedTuple):
    """An op, or what an op on lists of tensors does at one place in them."""

    op_type: str
    operands: list[Tensor | float]
    written: list[Tensor]
    attributes: dict[str, Any]
    position: int | None = None


def parts_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Part]:
    name = operator.__name__.partition(".")[0]
    name = name if operator.namespace == "aten" else f"{operator.namespace}.{name}"
    given = [
        (argument, args[at] if at < len(args) else kwargs.get(argument.name))
        for at, argument in enumerate(operator._schema.arguments)
    ]
    if not (each := _EACH.fullmatch(name)):
        return [_part(name, given)]
    count = len(args[0])
    return [
        _part(each[1] or each[2], [(key, _at(value, at, count)) for key, value in given])._replace(position=at)
        for at in range(count)
    ]


def _at(value: Any, index: int, count: int) -> Any:
    return (value[index] if len(value) == count else None) if isinstance(value, list | tuple) else value


def _part(op_type: str, given: Sequence[tuple[Any, Any]]) -> Part:
    part = Part(op_type, [], [], {})
    is_training = any(argument.name == "training" and value for argument, value in given)
    for at, (argument, value) in enumerate(given):
        tensors = [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]
        is_written = bool(argument.alias_info and argument.alias_info.is_write)
        if is_written or (is_training and argument.name in _STATISTICS):
            part.written.extend(tensors)
        if argument.is_out or (at == 0 and _OVERWRITES.fullmatch(op_type)):
            continue
        part.operands.extend(tensors)
        if type(value) in (int, float) and str(argument.type) in _NUMBERS:
            part.operands.append(float(value))
        elif not tensors:
            part.attributes.update(_plain(argument.name, value))
    return part


def _plain(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.dtype):
        yield name, name_of_dtype(value)
    elif isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        yield name, value
    elif isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
        yield name, list(value)
