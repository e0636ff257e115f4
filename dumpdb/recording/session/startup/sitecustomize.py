"""Python imports this at its start under `dumpdb run`. It leaves no trace in the environment or in sys.path."""

import importlib.util
import json
import os
import sys


def _start() -> None:
    told = json.loads(os.environ.pop("DUMPDB_RUN"))
    if told["search_path"] is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = told["search_path"]
    sys.path.remove(os.path.dirname(__file__))
    sys.path.insert(0, told["home"])
    importlib.import_module("dumpdb")
    del sys.path[0]
    importlib.import_module("dumpdb.recording.session.launch").begin(**told["orders"])
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # The one that this has hidden.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)


_start()
