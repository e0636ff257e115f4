"""Handles the events of one stream: has them stored, shows them to the user's handler, and gives the replies."""

import time
from collections.abc import Callable
from pathlib import Path

from dumpdb.formats.problems import Damaged
from dumpdb.listening.chunks import ChunkJoiner
from dumpdb.listening.clients import Graph, read_graph
from dumpdb.listening.dump_writer import DumpWriter, Run
from dumpdb.listening.events import CoreMetadata, DebugWatch, GraphChunk, Malformed, TensorChunk, parse_event
from dumpdb.listening.handlers import HandlerFactory, StreamHandler
from dumpdb.listening.watches import State, States, Watches, reply_with


class Stream:
    """One call of SendEvents, which as a rule carries one Session.run."""

    def __init__(
        self,
        host: str,
        writer: DumpWriter,
        watches: Watches,
        handler_factory: HandlerFactory | None,
        is_connected: Callable[[], bool],
    ) -> None:
        self.repeats_a_run = False  # Whether its client has run the same graphs before.
        self._host = host
        self._writer = writer
        self._watches = watches
        self._handler = StreamHandler(handler_factory, watches) if handler_factory else None
        self._is_connected = is_connected
        self._chunks = ChunkJoiner(writer.storage)
        self._run: Run | None = None
        self._has_begun = False  # Whether a run has begun on this stream, even one that is not stored.
        self._new_graphs: list[Graph] = []  # Those that wait for their run.
        self._early_problems: dict[str, str] = {}  # The kind and the detail of those that wait for a run.
        self._unsent_states: dict[DebugWatch, State] = {}
        self._breakpoints: set[DebugWatch] = set()  # The watches at which the client has been told to wait.

    @property
    def answers_tensors(self) -> bool:
        """Whether a tensor may need more than storing: a reply at a breakpoint, or a call of the handler."""
        return bool(self._breakpoints or self._handler)

    def receive(self, serialized: bytes) -> bytes | None:
        """Handles an event, and returns the reply if the client waits for one. At a breakpoint, this blocks."""
        try:
            event = parse_event(serialized)
        except Malformed as error:
            self._note(error)
            return b"" if error.awaits_reply else None
        if isinstance(event, TensorChunk):
            return self._on_tensor_chunk(event)
        if isinstance(event, GraphChunk):
            return self._on_graph_chunk(event)
        return self._on_core_metadata(event)

    def last_reply(self) -> bytes | None:
        """Returns a reply that takes the client's breakpoints away, so that none can outlive the listener."""
        return reply_with(dict.fromkeys(self._breakpoints, State.ON)) if self._breakpoints else None

    def end(self, is_whole: bool) -> None:
        """Ends the stream's run. `is_whole` tells whether the client has closed the stream in good order."""
        for name in self._chunks.discard():
            self._note_problem("missing_chunks", name)
        if self._run and self._new_graphs:
            self._writer.add_graphs(self._run, self._take_new_graphs())
        elif not self._has_begun and (self._new_graphs or self._early_problems):
            self._begin_run(CoreMetadata(b"", time.time_ns() // 1000))
        if self._run:
            if not is_whole:
                self._note_problem("broken_stream", "")
            self._writer.end_run(self._run)

    def _on_core_metadata(self, core: CoreMetadata) -> bytes:
        if self._handler:
            self._handler.on_core_metadata(core.serialized)
        self.repeats_a_run = core.executor_step_index > 0
        states = self._begin_run(core)
        self._breakpoints |= states.breakpoints
        return self._take_unsent_states() + states.reply

    def _on_graph_chunk(self, chunk: GraphChunk) -> bytes | None:
        try:
            if self._is_wanted() and (path := self._chunks.add_graph(chunk)):
                self._on_graph(path, chunk)
        except (Damaged, OSError) as error:
            self._note(error)
        return self._take_unsent_states() if chunk.number == chunk.chunk_count - 1 else None

    def _on_graph(self, path: Path, chunk: GraphChunk) -> None:
        graph = read_graph(path, chunk)
        self._new_graphs.append(graph)
        self._watches.add_gated(graph.gated_watches)
        if self._handler:
            self._handler.on_graph(path.read_bytes(), chunk.device, chunk.time)
        states = self._watches.states()
        # Breakpoints are set at the start of a run, since they end with it.
        new = (watch for watch in graph.gated_watches if watch not in self._breakpoints)
        self._unsent_states |= {watch: min(states.of(watch), State.ON) for watch in new}

    def _on_tensor_chunk(self, chunk: TensorChunk) -> bytes | None:
        whole = None
        try:
            if self._is_wanted():
                whole = self._store_tensor(chunk)
        except (Damaged, OSError) as error:
            self._note(error)
        # A handler cannot reply to a tensor that it is not shown, so no client waits for that.
        has_replied = self._handler is not None and (whole is None or self._handler.on_tensor(whole))
        if chunk.watch not in self._breakpoints or chunk.number < chunk.chunk_count - 1:
            return None
        if not has_replied:
            if self._run:
                self._writer.decide_client(self._run)  # So that the run can be indexed while it waits.
            self._watches.pause(chunk.watch, self._is_connected)
        return self._reply_at_breakpoint()

    def _store_tensor(self, chunk: TensorChunk) -> bytes | None:
        """Stores a chunk. If there is a handler and the tensor is now whole, it returns the tensor's event."""
        joined = None
        if chunk.chunk_count > 1 and not (joined := self._chunks.add_tensor(chunk)):
            return None
        run = whole = None
        try:
            whole = (joined.read_bytes() if joined else chunk.serialized) if self._handler else None
            if run := self._run_of(chunk):
                run.add_tensor(chunk, joined)
        except OSError as error:
            self._writer.note_failure(run, error)
        finally:
            if joined:
                self._writer.storage.delete(joined)
        return whole

    def _run_of(self, chunk: TensorChunk) -> Run | None:
        """Returns the run that a tensor belongs to, or None if that is not stored."""
        if not self._has_begun:
            if run := self._writer.run_at(chunk.time, self._new_graphs):
                self._new_graphs = []
                return run
            self._begin_run(CoreMetadata(b"", chunk.time))
        elif self._run and self._new_graphs and self._run.core.executor_step_index == 0 and not self._run.signature:
            self._writer.add_graphs(self._run, self._take_new_graphs())  # A cluster in one process sends them late.
        return self._run

    def _reply_at_breakpoint(self) -> bytes:
        """Returns the reply that lets the client go on, with the watches and breakpoints that were added meanwhile.

        None is taken away during a run, because another of the client's threads may be waiting at it.
        """
        states = self._watches.states()
        added = {
            watch: state
            for watch, state in states.requested.items()
            if state != State.OFF and watch not in self._breakpoints
        }
        self._breakpoints |= states.breakpoints
        return reply_with(added)

    def _begin_run(self, core: CoreMetadata) -> States:
        """Begins a run, and returns the states of its watches. It ends any earlier run of the stream."""
        if self._run:
            self._writer.end_run(self._run)
        states = self._watches.states()
        self._run = self._writer.begin_run(self._host, core, self._take_new_graphs(), states)
        self._has_begun = True
        problems, self._early_problems = self._early_problems, {}
        for kind, detail in problems.items():
            self._note_problem(kind, detail)
        return states

    def _is_wanted(self) -> bool:
        """Returns whether graphs and tensors are still of use, to the dump or to the handler."""
        return bool(self._run or not self._has_begun or (self._handler and not self._watches.is_closed))

    def _take_new_graphs(self) -> list[Graph]:
        graphs, self._new_graphs = self._new_graphs, []
        return graphs

    def _take_unsent_states(self) -> bytes:
        states, self._unsent_states = self._unsent_states, {}
        return reply_with(states)

    def _note(self, error: Damaged | OSError) -> None:
        if isinstance(error, OSError):
            self._note_problem("not_stored", self._writer.note_failure(self._run, error))
        else:
            self._note_problem(error.kind, str(error))

    def _note_problem(self, kind: str, detail: str) -> None:
        if self._run:
            self._run.directory.note_problem(kind, detail)
        else:
            self._early_problems.setdefault(kind, detail)
