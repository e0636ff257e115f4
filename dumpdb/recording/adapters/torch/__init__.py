"""The recorder's adapter for PyTorch.

A PyTorch loop has no step function that could be called again. So the adapter writes down what the program does, in a
*segment* for each step. Each outermost call of a module, an optimizer or a compiled function is one *entry*, and so is
each of the few ops between those. A *variable* is a tensor that outlasts a step, and a *bad* value is a NaN or an
infinity.

The life of one step:

1. `capture.torch_hooks` sees each call and op, and reports it to `capture.calls`.
2. `capture.entry_recorder` adds an entry for it, with copies of its input data and the state of its modules.
3. `metrics` measures the loss and the gradients after the backward pass, and the weights around the update.
4. `capture.steps` notices that work on the next batch begins, and hands the segment and its metrics to the core.
5. Every so often the core asks `state` to check the variables and to take a snapshot.
6. If a value has turned bad, `replay` swaps a snapshot into the program's variables and runs the segments since then
   again. `tracing` records every op of the bad one.

The packages, of which each imports only those below it:

    saved_step saves a step for `dumpdb replay` and `dumpdb.restore`, and puts it back
    replay     runs segments again, and undoes their effects
    capture    the hooks, and the decisions on what to record and where a step ends
    metrics    the numbers of a step
    state      checks, snapshots and saved weights
    tracing    the op-by-op record of a replay
    segments   the entries, where their data comes from, and what they save of the program's Python state
    model      variables, their names and their shards
    tensors    checking, copying and converting single tensors

The core loads `adapter`, `keras_hooks`, `injector`, `process_group`, `detection` and `before_training` by name.
`private_api`, `op_context` and `weak_id_dict` are helpers that the packages share.
"""
