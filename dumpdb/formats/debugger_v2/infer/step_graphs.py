"""Gives each step its graph, and builds each distinct graph only once, even across ingests."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dumpdb.formats.arrow_tables import graph_identity, graph_tables
from dumpdb.formats.debugger_v2.infer.call_timeline import FunctionRun
from dumpdb.formats.debugger_v2.infer.graph_builder import OpPlacement, ProgramLinks, StepGraphBuilder, node_prefix
from dumpdb.formats.debugger_v2.infer.node_contexts import NodeContexts
from dumpdb.formats.debugger_v2.infer.program import Program
from dumpdb.formats.debugger_v2.infer.step_ops import StepOp, StepOps
from dumpdb.formats.debugger_v2.infer.trace_counts import TraceCounts


class BuiltGraph(NamedTuple):
    """A graph that an ingest has built, as the cursor remembers it."""

    graph_id: int
    # Steps that differ only in their stacks have the same graph id. The first of them supplies the stacks.
    supplied_stacks: bool


BuiltGraphs = dict[str, BuiltGraph]  # By a hash of all that the graph was made from.


def step_graphs(
    program: Program,
    placement: OpPlacement,
    counts: TraceCounts,
    steps: NDArray[np.intp],
    function_runs: Sequence[tuple[FunctionRun, ...]],
    stored: Mapping[str, BuiltGraph],
    built: BuiltGraphs,
) -> Iterator[tuple[int, dict[str, pa.Table]]]:
    """Yields for each step its graph id, and the graph's tables if this is the first step with that id.

    `steps` has the step of each execution, and `function_runs` the functions of each step. Every graph is added to
    `built`. Those in `stored`, which is `built` of the last ingest, are not built again.
    """
    links = ProgramLinks(program, placement)
    contexts = NodeContexts(program)
    step_ops = StepOps(links.datasets, links.producers, links.eager_device, steps, len(function_runs))
    graphs = program.functions.graphs
    labels = [graph.unique_label for graph in graphs.values()]
    queue_inputs = {function: inputs for function, inputs in links.datasets.into_functions.items() if inputs}
    program_hash = graph_identity([counts.hash_without_counts(), labels, queue_inputs, links.variable_names])
    yielded_ids: set[int] = set()

    def graph_of(step: int, ops: tuple[StepOp, ...]) -> tuple[int, dict[str, pa.Table]]:
        indices = step_ops.indices(step)
        runs = function_runs[step]
        matches = [links.arguments[op.graph_id] for op in ops if op.is_call and op.graph_id in graphs]
        key = str(graph_identity([program_hash, indices, ops, runs, matches]))
        known = stored.get(key)
        if known and (known.supplied_stacks or known.graph_id in yielded_ids):
            graph_id = known.graph_id
            tables = graph_tables(graph_id, "tensorflow", stacks=[(None, None)])  # This row keeps the stored stacks.
        else:
            step_contexts = contexts.of_step(indices, ((run.function, node_prefix(program, run)) for run in runs))
            graph_id, tables = StepGraphBuilder(program, links, step_contexts).build(ops, runs)
        is_first = graph_id not in yielded_ids
        built[key] = BuiltGraph(graph_id, is_first)
        yielded_ids.add(graph_id)
        return graph_id, (tables if is_first else {})

    # Two caches of graph ids. A signature is cheaper than a description, but equal steps can have different ones.
    by_signature: dict[Hashable, int] = {}
    by_description: dict[Hashable, int] = {}
    for step, signature in enumerate(zip(step_ops.signatures(), function_runs, strict=True)):
        tables: dict[str, pa.Table] = {}
        if signature not in by_signature:
            ops = step_ops.describe(step)
            description = ops, function_runs[step]
            if description not in by_description:
                by_description[description], tables = graph_of(step, ops)
            by_signature[signature] = by_description[description]
        yield by_signature[signature], tables
