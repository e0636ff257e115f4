"""The C modules are optional: each has a twin in Python, for machines with no compiler."""

import os
from importlib import import_module
from typing import Any


def compiled(name: str) -> Any:
    """The module, or None if it was not built or DUMPDB_PURE_PYTHON is set."""
    if os.environ.get("DUMPDB_PURE_PYTHON"):
        return None
    try:
        return import_module(f"dumpdb.{name}")
    except ImportError:
        return None
