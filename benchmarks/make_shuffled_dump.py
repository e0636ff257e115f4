"""The dump of make_training_dump.py, whose options it takes, with the nodes of each step's graph in another order.

On some machines TensorFlow writes them so by itself. Needs TensorFlow 2.
"""

import random
import sys
from pathlib import Path

import make_training_dump
from tensorflow.compat.v1 import Event, GraphDef


def shuffle_graphs(root):
    for seed, path in enumerate(sorted(Path(root).glob("*/*/_tfdbg_graph_*"))):
        event = Event.FromString(path.read_bytes())
        graph = GraphDef.FromString(event.graph_def)
        nodes = list(graph.node)
        random.Random(seed).shuffle(nodes)
        event.graph_def = GraphDef(node=nodes, library=graph.library, versions=graph.versions).SerializeToString()
        path.write_bytes(event.SerializeToString())


if __name__ == "__main__":
    make_training_dump.main()
    shuffle_graphs(sys.argv[1])
