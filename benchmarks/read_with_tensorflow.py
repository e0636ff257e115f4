"""Finds the bad tensors of every run below a directory with TensorFlow's reader, and prints them with its time."""

import json
import sys
import time
from pathlib import Path

from tensorflow.python.debug.lib.debug_data import DebugDumpDir, has_inf_or_nan


def main() -> None:
    started = time.perf_counter()
    found = [
        (datum.node_name, datum.output_slot, datum.timestamp)
        for run in sorted(Path(sys.argv[1]).iterdir())
        for datum in DebugDumpDir(str(run)).find(has_inf_or_nan)
    ]
    print(json.dumps({"seconds": time.perf_counter() - started, "found": found}))


if __name__ == "__main__":
    main()
