"""The server of tfdbg's gRPC stream. It writes what arrives as an ordinary tfdbg dump, and knows no DuckDB.

A client opens one stream for each Session.run. On it come the graphs if they are new, then the core metadata, and then
the tensors. The client waits for one reply after each graph, after the core metadata, and after a tensor that has a
breakpoint. An error status would fail its Session.run, so whatever cannot be used is dropped and noted in the dump.

- server.py: the gRPC service, and how it ends. activity.py tells whether a job is still sending, and threads.py
  runs the calls.
- stream.py: handles the events of one stream, and replies. events.py parses one, and chunks.py joins its chunks.
  batching.py passes it small tensors in batches.
- watches.py: which gated watches are on, and the breakpoints. controls.py has the user's methods for them.
- handlers.py: calls a stream handler that was written for tfdbg's server.
- dump_writer.py: writes the dump. run_directory.py writes one run, and storage.py owns the directory and its limits.
- clients.py: finds the client and the graphs of a run, since a stream names neither.
- source_code.py: keeps the tracebacks and source files until a graph needs them.
- defaults.py: the default address, directory and size limit.
"""
