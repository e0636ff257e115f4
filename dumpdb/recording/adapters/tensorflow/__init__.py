"""The recorder's adapter for TensorFlow, and for Keras on TensorFlow.

It sees eager ops, and ops that are added to a graph, through TensorFlow's op callbacks. No public hook reports
gradients or the call of a tf.function, so it patches those. Tensors and variables are identified by the ids of eager
tensors; a variable's is that of its resource handle.

    adapter.py          TensorFlowAdapter: installs the hooks, and implements the core's `Adapter` protocol
    keras_hooks.py      epochs, batches, learning rates, loss scales and input names, if the program uses Keras
    injector.py         under `dumpdb replay`, puts a saved step into the program
    detection.py        notices training without recording it, as does before_training.py in a child process
    op_context.py       reads an op's layer, phase and source line off Python's stack
    private_api.py      TensorFlow's non-public modules
    capture/            writes ops and calls into segments, and decides where a step ends
    segments/           the entries of a segment
    functions/          analyses a tf.function, makes its instrumented copy, and runs that in a loop
    graph/              questions about graphs and op types
    metrics/            losses, norms and activation statistics
    state/              variables, snapshots, and the last good weights
    replay/             runs segments again
    saved_step/         saves a step for `dumpdb replay` and `dumpdb.restore`, and puts it back
    tracing/            records the ops of a replay

The life of one step that is a tf.function:

1. While the function is traced, the hooks note each op's layer and phase, and which tensors are losses and gradients
   (graph/graph_annotations.py).
2. At its first call it is analysed, and copied with extra outputs: the step's metrics, and what its random ops and
   iterators give (functions/).
3. Each call runs that copy in place of the original (capture/calls.py). Before it runs, the latest snapshot is told
   which variables it will write (state/snapshots.py).
4. The call becomes an entry of the open segment. The segment and the metrics go to the core (capture/steps.py).
5. If the core finds a NaN, it asks for a replay from a snapshot, on copies of the variables. Earlier steps are repeated
   by the compiled function where that is possible, and the failing step op by op (replay/).

An eager step differs in that each op is an entry, and its metrics are computed by eager ops.
"""
