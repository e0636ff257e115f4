"""A client that speaks the protocol as TensorFlow does, and builds its events. It needs no TensorFlow."""

import json
import queue
from contextlib import suppress

import grpc
import numpy as np

from dumpdb.formats.protos import message_class, parse
from dumpdb.formats.tfdbg import file_names

DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"
TIME = 1_700_000_000_000_000
OFF, ON, BREAKPOINT = 1, 2, 3
Event = message_class("Event")


class Stream:
    """One call of SendEvents, on a connection of its own. `states` has the watches as the replies have set them."""

    def __init__(self, port, states=None):
        self.states = {} if states is None else states
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)])
        self._events = queue.SimpleQueue()
        send = self.channel.stream_stream("/tensorflow.EventListener/SendEvents")
        self.replies = send(iter(self._events.get, None), timeout=60)

    def send(self, *events):
        """Sends events, and reads a reply wherever TensorFlow would."""
        for event in events:
            self.send_only(event)
            if _awaits_reply(event, self.states):
                self.read_reply()
        return self

    def send_only(self, event):
        self._events.put(event)

    def read_reply(self):
        self._apply(next(self.replies))

    def close(self):
        """Ends the stream in good order, and returns how many replies were left."""
        self._events.put(None)
        left = [self._apply(reply) for reply in self.replies]
        self.channel.close()
        return len(left)

    def die(self):
        self.channel.close()
        self._events.put(None)

    def _apply(self, reply):
        for change in parse("EventReply", reply).debug_op_state_changes:
            key = f"{change.node_name}:{change.output_slot}:{change.debug_op}"
            if change.state == OFF:
                del self.states[key]  # TensorFlow logs an error if it is not there.
            else:
                self.states[key] = change.state


def _awaits_reply(serialized, states):
    with suppress(Exception):
        event = Event.FromString(serialized)
        if event.summary.value:
            fields = json.loads(event.summary.value[0].metadata.plugin_data.content)
            is_last = fields["chunkIndex"] == fields["numChunks"] - 1
            return is_last and states.get(event.summary.value[0].node_name) == BREAKPOINT
        if event.graph_def:
            _, number, count, _ = event.graph_def.split(b"|", 3)
            return int(number) == int(count) - 1
        return bool(event.log_message.message)
    return False


def core(step=0, fetch="loss:0", path="", index=None, time=None):
    fields = {
        "global_step": -1,
        "session_run_index": step + 1 if index is None else index,
        "executor_step_index": step,
        "input_names": [],
        "output_names": [fetch],
        "target_nodes": [],
        "grpc_path": path,
    }
    return Event(wall_time=time or TIME + 1000 * step, log_message={"message": json.dumps(fields)}).SerializeToString()


def graph(*names, op="Exp", gated=False, device=DEVICE):
    """Returns the one chunk of a graph in which each of these nodes is watched."""
    nodes = [{"name": name, "op": op, "device": device} for name in names] + [
        {
            "name": f"__dbg_{name}:0_0_DebugIdentity",
            "op": "DebugIdentity",
            "device": device,
            "attr": {"gated_grpc": message_class("AttrValue")(b=gated)},
        }
        for name in names
    ]
    return graph_chunks(message_class("Graph")(node=nodes).SerializeToString(), 7, device, TIME - 1, 1 << 20)[0]


def graph_chunks(content, graph_hash, device, time, size):
    pieces = [content[start : start + size] for start in range(0, len(content), size)]
    return [
        Event(
            wall_time=time, graph_def=f"{graph_hash},{device},{time}|{number}|{len(pieces)}|".encode() + piece
        ).SerializeToString()
        for number, piece in enumerate(pieces)
    ]


def tensor(name, values=(1.0,), time=TIME + 1, device=DEVICE, debug_op="DebugIdentity", chunk=(0, 1)):
    values = np.asarray(values, "<f4")
    fields = {"device": device, "outputSlot": 0, "numChunks": chunk[1], "chunkIndex": chunk[0]}
    value = {
        "node_name": f"{name}:0:{debug_op}",
        "tensor": {"dtype": 1, "tensor_shape": {"dim": [{"size": len(values)}]}, "tensor_content": values.tobytes()},
        "metadata": {"plugin_data": {"plugin_name": "debugger", "content": json.dumps(fields).encode()}},
    }
    return Event(wall_time=time, summary={"value": [value]}).SerializeToString()


def in_chunks(serialized, size):
    """Splits a tensor's event into chunks of `size` bytes, or of one string each."""
    whole = Event.FromString(serialized).summary.value[0].tensor
    content = whole.tensor_content
    pieces = [{"tensor_content": content[start : start + size]} for start in range(0, len(content), size)]
    pieces += [{"string_val": [string]} for string in whole.string_val]
    chunks = []
    for number, piece in enumerate(pieces):
        event = Event.FromString(serialized)
        value = event.summary.value[0]
        value.tensor.CopyFrom(type(whole)(dtype=whole.dtype, tensor_shape=whole.tensor_shape, **piece))
        fields = json.loads(value.metadata.plugin_data.content) | {"numChunks": len(pieces), "chunkIndex": number}
        value.metadata.plugin_data.content = json.dumps(fields, separators=(",", ":")).encode()
        chunks.append(event.SerializeToString())
    return chunks or [serialized]


def events_of(run_directory, chunk_bytes):
    """Returns the graphs, the core metadata and the tensors of a real dump's run, as TensorFlow would send them."""
    graphs, cores, tensors = [], [], []
    for path in sorted(filter(lambda path: path.is_file(), run_directory.rglob("*"))):
        content = path.read_bytes()
        if file_names.GRAPH_FILE.fullmatch(path.name):
            graph_hash, time = path.name.removeprefix("_tfdbg_graph_hash").split("_")
            device = file_names.device_of_directory(path.parent.name)
            graphs += graph_chunks(Event.FromString(content).graph_def, graph_hash, device, int(time), 50 * chunk_bytes)
        elif file_names.CORE_FILE.fullmatch(path.name):
            cores.append(content)
        elif file_names.is_tensor_file(path.name):
            tensors += in_chunks(content, chunk_bytes)
    return graphs + cores + tensors


def call(port, method, message):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        channel.unary_unary(f"/tensorflow.EventListener/{method}")(message, timeout=60)


def traceback(path, lines_by_node):
    """Returns a CallTraceback in which each node was made by one line of a file."""
    entries = [
        {"name": name, "code_def": {"traces": [{"file_id": 1, "lineno": line, "function_id": 2}]}}
        for name, line in lines_by_node.items()
    ]
    log = {"log_entries": entries, "id_to_string": {0: "none", 1: path, 2: "build"}}
    return message_class("CallTraceback")(graph_traceback=log).SerializeToString()


def source_file(path, *lines):
    files = [{"file_path": path, "lines": lines}]
    return message_class("DebuggedSourceFiles")(source_files=files).SerializeToString()
