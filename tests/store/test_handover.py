"""`find --from` asks its question on the ingest's connection, and leaves the file as any ingest would."""

import os
from contextlib import closing

import duckdb
import pytest

import dumpdb
from dumpdb.api import ingest_into
from dumpdb.errors import StoreError
from dumpdb.indexing.options import Options
from dumpdb.query import matches
from dumpdb.query.find import Selection
from dumpdb.query.session import Scope
from dumpdb.store.file import FileStore
from dumpdb.store.handover import HandoverStore
from tests.support import contents, ingest


def test_answers_and_tables_are_those_of_a_plain_ingest(dumps, tmp_path):
    expected = ingest(dumps / "wrapper_train")
    with closing(HandoverStore(tmp_path / "db")) as store:
        db = ingest_into(store, [str(dumps / "wrapper_train")], Options())
        for _ in range(2):
            assert [row.path for row in db.find()] == [row.path for row in expected.find()] != []
    assert os.listdir(tmp_path) == ["db"]
    duckdb.connect(tmp_path / "db", read_only=True).close()  # It would refuse if the file were still open for writing.
    assert contents(dumpdb.open(tmp_path / "db")) == contents(expected)


def test_others_can_read_while_a_long_answer_is_printed(dumps, tmp_path, monkeypatch):
    monkeypatch.setattr(matches, "FEW_ROWS", 0)
    monkeypatch.setattr(matches, "PAGE_ROWS", 5)
    with closing(HandoverStore(tmp_path / "db")) as store:
        db = ingest_into(store, [str(dumps / "wrapper_train")], Options())
        with db.streaming(Selection(Scope(), "true")) as found:
            batches = found.batches(["path"])
            count = len(next(batches))
            duckdb.connect(tmp_path / "db", read_only=True).close()
            assert count + sum(map(len, batches)) == len(found) > 5


def test_the_question_has_a_readers_rights_and_memory(tmp_path):
    setting = "SELECT current_setting('memory_limit')"
    with closing(HandoverStore(tmp_path / "db")) as store:
        with store.writing() as connection:
            connection.execute("CREATE TABLE mine AS SELECT 1")
        with store.reading() as connection:
            limit = connection.execute(setting).fetchall()
            assert connection.execute("FROM mine").fetchall() == [(1,)]
            with pytest.raises(duckdb.Error, match="read-only"):
                connection.execute("DELETE FROM mine")
    with FileStore(tmp_path / "db").reading() as connection:
        assert connection.execute(setting).fetchall() == limit


def test_a_checkpoint_that_fails_is_reported(tmp_path):
    store = HandoverStore(tmp_path / "db")
    with store.writing() as connection:
        connection.execute("CREATE TABLE mine AS SELECT 1; SET debug_checkpoint_abort = 'before_header'")
    with pytest.raises(StoreError, match="cannot be written"):
        store.close()
    assert dumpdb.open(tmp_path / "db").sql("FROM mine").fetchall() == [(1,)]
