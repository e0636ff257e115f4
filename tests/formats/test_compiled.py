"""Compares each C module with the Python code that stands in for it."""

import os

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpdb.formats import moments
from dumpdb.formats.debugger_v2.decode import records
from dumpdb.formats.dtypes import DType
from dumpdb.formats.tfdbg import outlines, tensors
from dumpdb.sources import compiled_local
from dumpdb.sources.base import Source
from dumpdb.sources.local import LocalSource
from tests.support import PROJECT, PUBLIC_TABLES, contents, ingest, unpacked

KERNELS = [(moments, "kernel"), (outlines, "kernel"), (records, "kernel"), (compiled_local, "files")]
built = all(getattr(*kernel) for kernel in KERNELS)
pytestmark = pytest.mark.skipif(not built and not os.environ.get("CI"), reason="the C modules are not built")
quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def test_the_modules_are_built():
    assert built
    in_c = {".".join(path.relative_to(PROJECT).with_suffix("").parts) for path in (PROJECT / "dumpdb").rglob("*.c")}
    assert {getattr(*kernel).__name__ for kernel in KERNELS} == in_c


def compare(content, name, size, start=0):
    length = (len(content) - start) // size * size
    arguments = (content, [start], [length], DType(name, size))
    (fast,), (slow,) = moments.of_spans(*arguments), moments._of_spans_in_numpy(*arguments)
    np.testing.assert_array_equal(fast[: moments.MEAN], slow[: moments.MEAN])
    scale = np.nan_to_num(np.abs(slow[[moments.MIN, moments.MAX]]).max())
    np.testing.assert_allclose(fast[moments.MEAN :], slow[moments.MEAN :], rtol=1e-9, atol=1e-12 * scale)


@quick
@given(
    st.binary(min_size=8, max_size=300),
    st.sampled_from([("float32", 4), ("bfloat16", 2), ("float16", 2)]),
    st.integers(0, 3),
)
def test_moments_of_any_bits_at_any_alignment(content, dtype, start):
    compare(content, *dtype, start)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value(dtype):
    content = np.arange(1 << 16, dtype=np.uint16).tobytes()
    spans = (content, range(0, len(content), 2), [2] * (1 << 16), DType(np.dtype(dtype).name, 2))
    np.testing.assert_array_equal(moments.of_spans(*spans), moments._of_spans_in_numpy(*spans))


@pytest.mark.parametrize("count", [2047, 2048, 2049, 100_003])
def test_moments_across_chunks(count):
    values = np.random.default_rng(count).normal(1000, 0.01, count).astype(np.float32)
    compare(values.tobytes(), "float32", 4)
    values[:2048], values[-1] = np.nan, -np.inf
    compare(values.tobytes(), "float32", 4)


@pytest.mark.parametrize(("start", "length"), [(-4, 4), (0, 12), (8, 4), (0, -4), (2**62, 2**62)])
def test_spans_outside_the_buffer_are_refused(start, length):
    with pytest.raises(ValueError, match="do not fit"):
        moments.of_spans(bytes(8), [start], [length], DType("float32", 4))


def test_walking_and_reading(copy_of, monkeypatch):
    root = copy_of("odd_names")
    (root / "loop").symlink_to(root)
    (root / "broken").symlink_to(root / "nowhere")
    (root / "large").write_bytes(bytes(5000))
    os.mkfifo(root / "pipe")
    source = LocalSource(str(root))
    with monkeypatch.context() as patch:
        patch.setattr(compiled_local, "files", None)
        slow = source.walk(["", "missing"], 10**6)
        scans = {path: source.scan(path) for path in ["", "missing", *source.scan("").directories]}
    assert {path: source.scan(path) for path in scans} == scans
    fast = source.walk(["", "missing"], 10**6)
    fast.extend(source.walk(fast.directories, 10**6))
    assert (sorted(fast.files), fast.links, fast.failures) == (sorted(slow.files), slow.links, slow.failures)
    assert source.stamps(fast.files) == Source.stamps(source, fast.files)
    (block,), (twin,) = source.read_small(fast.files, 4999), Source.read_small(source, fast.files, 4999)
    assert list(map(list, (block.starts, block.sizes, block.modified_ns))) == [
        twin.starts,
        twin.sizes,
        twin.modified_ns,
    ]
    assert block.buffer.startswith(twin.buffer)


@pytest.mark.parametrize(
    "scenario", ["wrapper_train", "dtypes_nonfinite", "two_devices", "train_full_health", "train_full_tensor"]
)
@pytest.mark.sampled
def test_the_same_tables_without_the_modules(dumps, monkeypatch, scenario):
    root = (unpacked("debugger_v2") / "dumps" if scenario.startswith("train_") else dumps) / scenario
    rounded = ("dump", "mean", "std", "l2_norm")  # The order of summation differs.
    expected = contents(ingest(root), PUBLIC_TABLES, rounded)
    for module, name in KERNELS:
        monkeypatch.setattr(module, name, None)
    assert contents(ingest(root), PUBLIC_TABLES, rounded) == expected


def test_large_files_are_shared_among_tasks(dumps, monkeypatch):
    expected = contents(ingest(dumps / "dtypes"))
    monkeypatch.setattr(tensors, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(tensors, "_TASK_BYTES", 500)
    progress = []
    assert contents(ingest(dumps / "dtypes", on_progress=lambda *counts: progress.append(counts))) == expected
    assert len(progress) > 5
    assert progress[-1][0] == progress[-1][1]
