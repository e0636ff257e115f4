"""Compares gradients with the epsilon of an optimizer like Adam. It imports no framework, and reads no tensor."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dumpdb.recording.adapter import MetricKey, Observation


class AdamSettings(NamedTuple):
    """The settings of an optimizer that divides each update by the root of a second moment plus epsilon."""

    epsilon: float
    beta2: float

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "AdamSettings | None":
        """Reads a PyTorch parameter group or the attributes of a Keras optimizer. None for another kind."""
        betas = settings.get("betas")
        beta2 = betas[1] if isinstance(betas, tuple | list) and len(betas) == 2 else settings.get("beta_2")
        epsilon = settings.get("eps", settings.get("epsilon"))
        return cls(epsilon, beta2) if isinstance(epsilon, float) and isinstance(beta2, float) and epsilon > 0 else None

    def observation(self, optimizer: str) -> Observation:
        """Returns beta2 as an observation, by which the analysis of a spike works out the second moment."""
        return Observation(optimizer, "beta2", self.beta2)


class Gradient(NamedTuple):
    """The size of one variable's gradient, without any loss scale."""

    name: str
    shape: tuple[int, ...]
    norm: float
    epsilon: float


def epsilon_metrics(optimizer: str, gradients: Iterable[Gradient]) -> dict[MetricKey, float]:
    """Returns the measures `over_epsilon` and `epsilon`, for the weight matrix at the 33rd percentile of that ratio.

    Biases and embeddings are left out: a gradient of theirs may be 0, or nearly so, by design.
    """
    ratios = sorted(
        (gradient.norm / math.sqrt(math.prod(gradient.shape)) / gradient.epsilon, gradient.epsilon)
        for gradient in gradients
        if len(gradient.shape) > 1 and 0 < gradient.norm < math.inf
        if not ("emb" in gradient.name.lower() or gradient.name.endswith("bias"))
    )
    if not ratios:
        return {}
    ratio, epsilon = ratios[len(ratios) // 3]
    return {MetricKey(optimizer, "over_epsilon"): ratio, MetricKey(optimizer, "epsilon"): epsilon}
