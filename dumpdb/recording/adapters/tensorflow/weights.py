"""Saves the last good weights."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from dumpdb.recording.adapters.tensorflow.variables import Variables, key_of
from dumpdb.recording.replay.snapshots import HostSnapshot


def save(snapshot: HostSnapshot, stem: Path, variables: Variables, model: Any) -> list[str]:
    """`model` is the one that Keras last trained, if any."""
    if not snapshot.arrays:
        return []
    if (
        model is not None
        and model.built
        and any(variables.is_in(snapshot, key_of(each)) for each in model.trainable_variables)
    ):
        path = stem.with_name(f"{stem.name}.weights.h5")
        try:
            with variables.set_to(snapshot), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model.save_weights(path)
        except Exception:  # Not every model can save itself.
            path.unlink(missing_ok=True)
        else:
            return [f"The last good weights load with model.load_weights({str(path)!r})."]
    path = stem.with_name(f"{stem.name}.npz")
    arrays = {
        variables.name_of(variables.handle_id(key)): _portable(value)
        for key, value in snapshot.arrays.items()
        if value.dtype != object
    }
    np.savez(path, **{name + "_" * (name in ("file", "allow_pickle")): array for name, array in arrays.items()})
    loading = f"v.assign(numpy.load({str(path)!r})[NAME])"
    return [f"The last good weights load one by one with {loading}. In Keras, NAME is v.path."]


def _portable(array: Any) -> Any:
    """NumPy's files know no bfloat16."""
    return array.astype(np.float32) if array.dtype.kind == "V" else array
