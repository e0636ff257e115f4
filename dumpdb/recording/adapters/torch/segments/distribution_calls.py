"""Presents a call of a `torch.distributions` class as a single op, in place of the dozen ops that it runs.

Such an op takes the attributes of the distribution as its first argument, so a replay needs none of the program's
objects.
"""

from collections.abc import Callable
from typing import Any

from torch import distributions

from dumpdb.recording.adapters.torch.segments.function_kinds import FunctionInfo, FunctionKind

_METHODS = ("__init__", "sample", "rsample", "log_prob", "entropy")
# These keep only tensors and plain values, and never change one. The others hold transforms or inner distributions,
# and a subclass may keep its state anywhere, so their own ops are recorded one by one.
_SIMPLE_DISTRIBUTIONS = (
    *("Bernoulli", "Binomial", "Categorical", "Cauchy", "Chi2", "ContinuousBernoulli", "Dirichlet", "Exponential"),
    *("Gamma", "Geometric", "Laplace", "LowRankMultivariateNormal", "MultivariateNormal", "Normal", "Poisson"),
    *("Uniform", "VonMises"),
)


class DistributionOp:
    """One method of one class of distributions, as a function of the distribution's attributes."""

    def __init__(self, distribution_type: type, name: str, method: Callable[..., Any]) -> None:
        self.__name__ = distribution_type.__name__ if name == "__init__" else name
        self.info = FunctionInfo(FunctionKind.COMPUTE, draws="sample" in name, compares=False, is_inequality=False)
        self._type = distribution_type
        self._method = method

    def __call__(self, attributes: dict[str, Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Replays the method on a new distribution, and returns the op's outputs."""
        distribution: Any = object.__new__(self._type)
        vars(distribution).update(attributes)
        return outputs_of(self._method(distribution, *args, **kwargs), distribution, attributes)


def outputs_of(result: Any, distribution: Any, earlier_attributes: dict[str, Any]) -> list[Any]:
    """Returns a method's result, and the attributes that it has set, such as `probs` at its first use."""
    attributes = vars(distribution)
    if result is not None and len(attributes) == len(earlier_attributes):
        return [result]
    return [result, *(value for name, value in attributes.items() if result is None or name not in earlier_attributes)]


def ops_by_method() -> dict[tuple[type, str], dict[type, DistributionOp]]:
    """Returns the ops, by the class that defines a method and its name, and then by the type of the distribution."""
    ops: dict[tuple[type, str], dict[type, DistributionOp]] = {}
    for type_name in _SIMPLE_DISTRIBUTIONS:
        kind = getattr(distributions, type_name)
        for name in _METHODS:
            owner = next(base for base in kind.__mro__ if name in vars(base))
            ops.setdefault((owner, name), {})[kind] = DistributionOp(kind, name, vars(owner)[name])
    return ops
