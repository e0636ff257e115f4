"""Remembers the norms of large variables, so that the norm after one update serves as the norm before the next."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.model.variables import Variable
from dumpdb.recording.adapters.torch.tensors.device_reads import DeviceReads


@dataclass(slots=True)
class KnownNorm:
    """A variable's norm, and what tells whether the variable has been written since."""

    address: int
    version: int | None
    value: float = 0  # It arrives through `DeviceReads`.
    changed_rows: int = 0  # By sparse updates since the variable was read. `value` has been corrected for them.


class KnownNorms:
    """Reads variables whole, and keeps their norms."""

    def __init__(self, reads: DeviceReads) -> None:
        self._reads = reads
        self._norms: dict[Variable, KnownNorm] = {}

    def read(self, tensors: Mapping[Variable, Tensor]) -> dict[Variable, KnownNorm]:
        """Measures the norms of tensors, and returns them."""
        norms = {
            variable: KnownNorm(tensor.data_ptr(), private_api.version_of(tensor))
            for variable, tensor in tensors.items()
        }

        def receive(values: Mapping[Variable, float]) -> None:
            for variable, value in values.items():
                norms[variable].value = value

        self._reads.add_norms(list(tensors), list(tensors.values()), receive)
        self._norms |= norms
        return norms

    def current(self, tensors: Mapping[Variable, Tensor]) -> dict[Variable, KnownNorm]:
        """Returns the norms of tensors, and reads only those that may have changed.

        A norm that is corrected for sparse updates is read again once those have touched as many rows as there are.
        """
        unknown = {}
        for variable, tensor in tensors.items():
            norm = self._norms.get(variable)
            if (
                norm is None
                or (norm.address, norm.version) != (tensor.data_ptr(), private_api.version_of(tensor))
                or norm.changed_rows >= len(tensor)
            ):
                unknown[variable] = tensor
        self.read(unknown)
        return {variable: self._norms[variable] for variable in tensors}

    def forget(self, variable: Variable) -> None:
        """Has a variable read again when its norm is next needed."""
        self._norms.pop(variable, None)

    def sweep(self) -> None:
        """Frees the norms of variables that are gone."""
        self._norms = {variable: norm for variable, norm in self._norms.items() if variable.tensor() is not None}
