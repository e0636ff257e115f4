"""Imports a large module on another core, while the calling thread waits for DuckDB."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module


@contextmanager
def importing(name: str) -> Iterator[None]:
    """Imports a module in a thread during the block. An `import` statement waits for that, and reports any error."""

    def load() -> None:
        with suppress(Exception):
            import_module(name)

    if name in sys.modules:
        yield
        return
    thread = threading.Thread(target=load, name="import")
    thread.start()
    try:
        yield
    finally:
        thread.join()
