"""The dumps that are measured. A new one needs an entry here, a generator and a TensorFlow reader."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import measure

HERE = Path(__file__).resolve().parent
PLANTED_FAULT = "layer_0/attention/weights"


@dataclass(frozen=True)
class Workload:
    name: str
    options: str  # For the generator.
    generator: str = "make_training_dump.py"
    reader: str = "read_with_tensorflow.py"  # Prints JSON: its `seconds`, and the bad tensors as `found`.
    identity: tuple[str, ...] = ("node_name", "output_slot", "timestamp")  # The columns of each row of `found`.

    def generated(self, data: Path, tensorflow_python: str) -> Path:
        root = data / self.name
        if not root.exists():
            print(f"Generating {root}", file=sys.stderr)
            partial = data / f"{self.name}.partial"  # An interrupted generator must not leave a smaller workload.
            shutil.rmtree(partial, ignore_errors=True)
            data.mkdir(parents=True, exist_ok=True)
            measure(tensorflow_python, HERE / self.generator, partial, *self.options.split())
            partial.rename(root)
        return root


_DEBUGGER_V2 = {"reader": "read_v2_with_tensorflow.py", "identity": ("output_slot", "timestamp")}
_TEN_STEPS = "--layers 6 --width 32 --steps 10 --bad-step 7"
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("steps10", _TEN_STEPS),
        Workload("shuffled", _TEN_STEPS, "make_shuffled_dump.py"),
        Workload("steps100", "--layers 6 --width 32 --steps 100 --bad-step 70"),
        Workload("wide", "--layers 1 --width 512 --steps 6 --bad-step 4 --batch 16 --length 128"),
        Workload("chain", "--nodes 50000", "make_chain_dump.py"),
        Workload("runs1000", "--runs 1000", "make_small_runs_dump.py"),
        Workload("runs2000", "--runs 2000", "make_small_runs_dump.py"),
        Workload("runs8000", "--runs 8000", "make_small_runs_dump.py"),
        Workload("v2", "FULL_HEALTH 1117 1005", "make_debugger_v2_dump.py", **_DEBUGGER_V2),
        Workload("v2x10", "FULL_HEALTH 11173 10055", "make_debugger_v2_dump.py", **_DEBUGGER_V2),
        Workload("mobilenet", "100 90", "make_mobilenet_dump.py", **_DEBUGGER_V2),
    )
}
