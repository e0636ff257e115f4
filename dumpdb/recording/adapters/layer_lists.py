"""Makes the observations that list layers: the frozen ones, and those in training mode during a validation."""

from collections.abc import Sequence

from dumpdb.recording.adapter import Observation

_MOST_LISTED = 6


def frozen_layers(names: Sequence[str], share_of_weights: float) -> Observation:
    """Returns the observation of a model's frozen layers, of which there is at least one."""
    return Observation(names[0], "frozen_layers", share_of_weights, names[0], _listed(names))


def layers_in_training_mode(names: Sequence[str]) -> Observation:
    """Returns the observation of the dropout and batch norm layers that a validation has left on."""
    return Observation(names[0], "training_mode", len(names), names[0], _listed(names))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f"`{name}`" for name in names[:_MOST_LISTED]) + more
