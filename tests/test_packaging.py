"""Installs dumpdb as a user would, and runs the main job outside the checkout.

These tests download packages, so only `make test-packaging` runs them. PACKAGING_PYTHONS lists the interpreters to
try, separated as in PATH; the default is the one that runs pytest.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.support import PROJECT

pytestmark = pytest.mark.packaging
PYTHONS = (os.environ.get("PACKAGING_PYTHONS") or sys.executable).split(os.pathsep)

PYTHON_JOB = """
import json, dumpdb
db = dumpdb.open()
first = db.find("has_nan", first_n=1)[0]
inputs = [node.node_name for node in db.transitive_inputs(first.node_name)]
print(json.dumps({"home": dumpdb.__file__, "inputs": inputs, "first_value": str(first.get_tensor()[0])}))
"""


def run(*command, cwd):
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("DUMPDB_", "GIT_", "PYTHON"))
    }
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment_with(requirement, python, directory):
    run(python, "-m", "venv", "venv", cwd=directory)
    programs = directory / "venv" / "bin"
    run(programs / "pip", "install", "--no-compile", requirement, cwd=directory)
    return programs


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that uncommitted changes are tested and leftovers of builds are not."""
    copy = tmp_path_factory.mktemp("source") / "dumpdb"
    shutil.copytree(PROJECT, copy, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "build", "*.egg-info"))
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Working tree", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """`build` makes the sdist first, and the wheel from that."""
    directory = tmp_path_factory.mktemp("wheel")
    programs = environment_with("build", sys.executable, directory)
    run(programs / "python", "-m", "build", "--outdir", "dist", repository, cwd=directory)
    [built] = (directory / "dist").glob("*.whl")
    return built


@pytest.mark.parametrize("source", ["wheel", "git_url"])
@pytest.mark.parametrize("python", PYTHONS)
def test_an_install_runs_the_main_job(python, source, request, tmp_path):
    programs = environment_with(request.getfixturevalue(source), python, tmp_path)
    with tarfile.open(PROJECT / "examples" / "train.tar.gz") as packed:
        packed.extractall(tmp_path, filter="data")

    run(programs / "dumpdb", "ingest", "train", "--strict", cwd=tmp_path)
    [first] = json.loads(run(programs / "dumpdb", "find", "--first", "1", "--format", "json", cwd=tmp_path))
    assert (first["run"], first["tensor_name"], first["rel_timestamp"]) == (3, "model/log:0", 447)

    run(programs / "dumpdb", "export", "tables", cwd=tmp_path)
    assert (tmp_path / "tables" / "data.parquet").is_file()

    answer = json.loads(run(programs / "python", "-c", PYTHON_JOB, cwd=tmp_path))
    assert answer["home"].startswith(str(programs.parent))
    assert sorted(answer["inputs"]) == ["_arg_x_0_0", "model/scaled", "model/w", "model/w/read"]
    assert answer["first_value"] == "nan"
    shutil.rmtree(programs.parent)  # pytest keeps tmp_path, and an environment is large.
