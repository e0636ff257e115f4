"""Deduces what the records of a Debugger V2 dump do not state: steps, names, edges, layers and missing data.

Terms:

- A *function* is an outermost graph with all the graphs built inside it. It is known by that graph's id.
- A *taped call* is a call of a tf.function under an eager GradientTape.
- A function is *secondary* in a step if it runs there without being the step's own call: a function of a dataset, a
  function that the step's call calls, or a taped call after the first. Its nodes have its label as a prefix.
- A *bad* tensor holds a NaN or an infinity.
- An edge is *inferred* (`edges.is_inferred`) only if it is a guess. One that follows with certainty is not.

The passes, in order. `program.py` runs the first group, and incremental/ the others.

1. From the graphs and the executions:
    function_graphs.py      Nests graphs into functions, and names their nodes.
    stack_roles.py          Reads from a stack whether a layer, a tape, an optimizer or a dataset made the op.
    executions.py           Makes an object of each execution.
    taped_calls.py          Finds the graph of each taped call, and the calls that share a step.
    dataset_functions.py    Labels the functions of datasets, and matches them with their ops.
    eager_steps.py          Splits the executions into steps, with training_loops.py.
    eager_names.py          Names eager ops, alike in every step.
    tensor_facts.py         Looks up the dtype, size and badness of tensors, as evidence for edges.
    optimizer_edges.py      Joins gradients to an eager optimizer, with variable_gradients.py and forward_ops.py.
2. From the traces:
    trace_counts.py         Counts the traces of each tensor.
    call_timeline.py        Assigns traces to calls and steps.
3. The graph of each step:
    function_edges.py       Collects the edges inside a function, from control_flow_edges.py, nested_call_edges.py
                            and collective_edges.py.
    argument_edges.py       Matches a call's inputs with its function's Placeholders.
    dataset_edges.py        Follows values through tf.data.
    step_ops.py             Describes each step's eager ops, so that equal steps can share a graph.
    node_contexts.py        Finds each node's layer, phase and forward op, with layer_names.py and forward_ops.py.
    step_graphs.py          Gives each step its graph, which graph_builder.py builds.
    row_encoding.py         Turns a graph's rows into its id and its Arrow tables.
4. Problems:
    missing_data.py         Finds records that never reached the disk.
    coverage.py             Finds what an undamaged dump did not record, with unrecorded_floats.py.

`data_edges.py` and `op_types.py` hold what several passes share.
"""
