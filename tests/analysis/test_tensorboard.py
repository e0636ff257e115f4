"""`export --tensorboard`, read back by TensorBoard's own reader."""

import tarfile

import pytest

from tests import support

accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


@pytest.fixture
def recording(cli, tmp_path):
    with tarfile.open(support.PROJECT / "examples" / "wrong_unit.tar.gz") as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path / "wrong_unit"


def read(directory):
    return accumulator.EventAccumulator(str(directory), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def test_vitals_are_scalars_and_findings_are_text(recording, cli, tmp_path):
    assert cli("ingest", "wrong_unit").exit_code == 0
    for _ in range(2):  # The second export replaces the first.
        assert cli("export", "--tensorboard", "logs").exit_code == 0
    events = read(tmp_path / "logs" / "wrong_unit")
    query = "SELECT measure || '/' || subject AS tag, step, value, timestamp FROM vitals ORDER BY tag, step"
    vitals = support.json_rows(cli("sql", query, "--format", "json"))
    tags = sorted({row["tag"] for row in vitals})
    assert [
        (tag, event.step, event.value, round(event.wall_time * 1e6)) for tag in tags for event in events.Scalars(tag)
    ] == [tuple(row.values()) for row in vitals]
    assert max(events.Scalars("gradient_norm/all"), key=lambda event: event.value).step == 150
    assert set(events.PluginTagToContent("text")) == {"incidents/0", "warnings/loss_spike"}
    (incident,) = events.Tensors("incidents/0")
    assert incident.step == 150 and b"rows 4807, 4820" in incident.tensor_proto.string_val[0]


def test_a_name_stays_inside_the_directory(recording, cli, tmp_path):
    assert cli("ingest", "wrong_unit", "--name", "../up").exit_code == 0
    assert cli("export", "--tensorboard", "logs").exit_code == 0
    (run,) = (tmp_path / "logs").iterdir()
    assert run.name == "%2E.%2Fup" and len(read(run).Scalars("loss/loss")) == 200


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Give either DIR, or --tensorboard DIR"),
        (["--tensorboard", "logs", "--run", "0"], "Only --dump narrows"),
        (["--tensorboard", "dump.duckdb"], "cannot be made a directory"),
    ],
)
def test_mistakes(arguments, said, recording, cli):
    cli("ingest", "wrong_unit")
    result = cli("export", *arguments)
    assert result.exit_code == 2 and said in result.stderr
