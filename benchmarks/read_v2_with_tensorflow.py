"""Reads every value of a Debugger V2 dump with TensorFlow's reader, and prints the bad ones with its time."""

import json
import sys
import time

from tensorflow.python.debug.lib.debug_events_reader import DebugDataReader

BAD_COUNTS = slice(5, 8)  # Of a FULL_HEALTH vector.


def main() -> None:
    started = time.perf_counter()
    with DebugDataReader(sys.argv[1]) as reader:
        reader.update()
        traces = map(reader.read_graph_execution_trace, reader.graph_execution_traces(digest=True))
        found = [
            (trace.output_slot, round(trace.wall_time * 1e6))
            for trace in traces
            if any(trace.debug_tensor_value[BAD_COUNTS])
        ]
        found += [
            (slot, round(execution.wall_time * 1e6))
            for execution in map(reader.read_execution, reader.executions(digest=True))
            for slot, value in enumerate(execution.debug_tensor_values or ())
            if value and any(value[BAD_COUNTS])
        ]
    print(json.dumps({"seconds": time.perf_counter() - started, "found": found}))


if __name__ == "__main__":
    main()
