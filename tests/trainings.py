"""Runs a training function in a process of its own, with or without the recorder."""

import contextlib
import inspect
import io
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import dumpdb

_jobs = []


def in_child(job, *arguments):
    """Devices, seeds and precision are global. The child is forked, so the framework is imported once."""
    _jobs[:] = [partial(job, *arguments)]  # Inherited, since a local function cannot be pickled.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_do_job).result()


def _do_job():
    return _jobs[0]()


@dataclass
class Outcome:
    result: object
    said: str
    error: str | None
    directory: Path | None = None
    is_harmed: bool = False

    @cached_property
    def database(self):
        """The recording is ingested once, and in a child: DuckDB's threads must not exist in a process that forks."""
        path = self.directory.with_name(f"{self.directory.name}.duckdb")
        in_child(lambda: dumpdb.ingest(self.directory, database=path).close())
        return path

    def rows(self, sql):
        return in_child(lambda path: dumpdb.open(path).sql(sql).fetchall(), self.database)

    @cached_property
    def verdict(self):
        return self.why()

    def why(self, **options):
        return in_child(_verdict, self.database, options)

    @property
    def incidents(self):
        return self.rows("SELECT step, trigger, outcome FROM incidents ORDER BY incident")


def _verdict(database, options):
    found = dumpdb.open(database).why(**options)
    first = {name: getattr(found[0], name) for name in found.columns} if found else {}
    return {"kind": None, **first, "story": found.story, "passes": found.passes_check}


def _train(seed, program, directory, options):
    seed(0)
    result = error = None
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            with dumpdb.record(directory, **options) if directory else contextlib.nullcontext() as recording:
                result = program()
        except Exception:
            error = traceback.format_exc()
    if not directory:
        return Outcome(result, said.getvalue(), error)
    return Outcome(result, said.getvalue(), error, recording.directory, recording.is_harmed)


def plain(seed, program):
    return in_child(_train, seed, program, None, {})


def recorded(seed, program, directory, **options):
    return in_child(_train, seed, program, directory, options)


def fault_line(function):
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + at for at, text in enumerate(lines) if "# FAULT" in text]
    return line
