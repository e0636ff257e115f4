"""Helpers that several test modules share."""

import atexit
import itertools
import json
import os
import shutil
import tarfile
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock

import dumpdb
from dumpdb.cli import cli

PROJECT = Path(__file__).resolve().parent.parent
NEWEST = "2.22.0"
PUBLIC_TABLES = ("dumps", "runs", "data", "nodes", "edges", "watches", "problems")

# The first process makes this directory and removes it. The workers of xdist inherit its name.
if "DUMPDB_TEST_SCRATCH" not in os.environ:
    os.environ["DUMPDB_TEST_SCRATCH"] = tempfile.mkdtemp(prefix="dumpdb-corpus-")
    atexit.register(shutil.rmtree, os.environ["DUMPDB_TEST_SCRATCH"], ignore_errors=True)
SCRATCH = Path(os.environ["DUMPDB_TEST_SCRATCH"]).resolve()


def made_once(name, make):
    """A path in SCRATCH, which `make` fills in whichever worker asks first."""
    path, done = SCRATCH / name, SCRATCH / f"{name}.done"
    with FileLock(SCRATCH / f"{name}.lock"):
        if not done.exists():
            make(path)
            done.touch()
    return path


@cache
def unpacked(archive):
    def unpack(directory):
        with tarfile.open(PROJECT / "tests" / "corpus" / f"{archive}.tar.xz") as packed:
            packed.extractall(directory, filter="data")

    return made_once(archive, unpack)


def ingest(*roots, **options):
    """dumpdb.ingest, for tests that look at the table of problems and not at the warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dumpdb.DumpdbWarning)
        return dumpdb.ingest(*roots, **options)


@cache
def ingested(root):
    """A database in memory of one dump of the corpus, which tests share. Neither change it nor close it."""
    return ingest(root)


@cache
def causes_database():
    """The path of a database that holds every dump of causes.tar.xz. Copy it before changing it."""
    causes = unpacked("causes")
    roots = [causes / name for name in json.loads((causes / "manifest.json").read_text())]
    return made_once("causes.duckdb", lambda path: ingest(roots, database=path).close())


def sweep(cases, always):
    """Parameters for a test. The cases that `always` accepts, or lists, are the sample; the others are marked slow.

    A case is one value or a tuple of values.
    """
    cases = list(cases)
    assert callable(always) or all(case in cases for case in always), "The sample names a case that is not there."
    params = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        is_in_sample = always(*values) if callable(always) else case in always
        params.append(pytest.param(*values, marks=() if is_in_sample else pytest.mark.slow))
    return params


def each_loop(loops, sample):
    """Runs a test on each kind of training loop. Those outside the slice `sample` are marked slow."""
    return pytest.mark.parametrize("loop", sweep(loops, loops[sample]), ids=lambda loop: loop.__name__)


def crossed(first, second):
    """Parameters for every pair of two values. The sample is the fewest pairs in which each value occurs."""
    first, second = list(first), list(second)
    sample = [(first[at % len(first)], second[at % len(second)]) for at in range(max(len(first), len(second)))]
    return sweep(itertools.product(first, second), sample)


def rows(db, query, *params):
    return db.sql(query, params or None).fetchall()


def contents(db, tables=("runs", "data", "nodes", "edges", "watches"), without=("dump",)):
    """Whole tables in a fixed order, for comparing two databases."""
    columns = f"COLUMNS(lambda name: name NOT IN ({', '.join(map(repr, ('', *without)))}))"
    return {table: sorted(map(repr, rows(db, f"SELECT {columns} FROM {table}"))) for table in tables}


def run_cli(*arguments, stdin=None):
    return CliRunner().invoke(cli, [str(argument) for argument in arguments], input=stdin, catch_exceptions=False)


def json_rows(result):
    """The rows of a command run with --format json. Python's own extensions to JSON fail."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(result.stdout, parse_constant=refuse)
