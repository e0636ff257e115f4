"""Python imports this at its start under `dumpdb run`. It leaves no trace in the environment or in sys.path.

The program may start any other Python, so this file keeps to syntax that old versions know.
"""

import importlib
import json
import os
import sys

_OLDEST_PYTHON = (3, 10)


def _start() -> None:
    orders = json.loads(os.environ.pop("DUMPDB_RUN", "null"))
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    search_path = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != here]
    if search_path or (orders and orders["search_path"] is not None):
        os.environ["PYTHONPATH"] = os.pathsep.join(search_path)
    else:
        del os.environ["PYTHONPATH"]
    if orders and sys.version_info >= _OLDEST_PYTHON:
        sys.path.insert(0, orders["home"])
        importlib.import_module("dumpdb")
        del sys.path[0]
        module, function = orders["function"].split(":")
        getattr(importlib.import_module(module), function)(**orders["arguments"])
    own = sys.modules.pop(__name__)
    if importlib.import_module("importlib.util").find_spec(__name__):  # The one that this has hidden.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)


_start()
