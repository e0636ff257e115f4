"""Jobs of several processes: those that the program starts, and those that a launcher starts."""

import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import dumpdb
from tests.trainings import Outcome, fault_line, in_child
from tests.with_torch.programs import launched
from tests.with_torch.recorded import data, network, plain, recorded, train

PROGRAM = Path(launched.__file__)
LINE = fault_line(launched.Unit)
RUN = "-m", "dumpdb", "run"
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
FORK = multiprocessing.get_context("fork")
slow = partial(pytest.param, marks=pytest.mark.slow)


def start(directory, *arguments, **environment):
    directory.mkdir(exist_ok=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=directory, env=os.environ | environment, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, sorted(out.splitlines()), err)


def python(directory, *arguments):
    return finish(start(directory, *arguments))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def recording_in(directory):
    return Outcome(None, "", None, directory)


def only_recording(tmp_path):
    (directory,) = (tmp_path / "dumps").iterdir()
    return recording_in(directory)


def place_of(verdict):
    return verdict["worker"], verdict["step"], verdict["op_type"], verdict["source_line"]


def workers_of(outcome):
    return outcome.rows("SELECT worker, count(DISTINCT step) FROM vitals GROUP BY ALL ORDER BY ALL")


def forked_ranks(tmp_path, *arguments):
    return partial(launched.main, launched.parsed(["--start=fork", f"--store=file://{tmp_path}/store", *arguments]))


def test_healthy_forked_ranks_are_unchanged_and_their_launcher_is_no_gap(tmp_path, capfd):
    outcome = recorded(forked_ranks(tmp_path), tmp_path / "recording")
    watched = sorted(capfd.readouterr().out.splitlines())
    (tmp_path / "plain").mkdir()
    plain(forked_ranks(tmp_path / "plain"))
    assert watched == sorted(capfd.readouterr().out.splitlines()) and len(watched) == 2
    assert (outcome.error, outcome.said, outcome.verdict["passes"]) == (None, "", True)
    assert workers_of(outcome) == [(0, 10), (1, 10)]


def test_forked_ranks_stop_together_with_good_weights(tmp_path, capfd):
    outcome = recorded(forked_ranks(tmp_path, "--fault"), tmp_path / "recording", keep_going=False)
    assert outcome.is_harmed and place_of(outcome.verdict) == (1, 5, "div", LINE)
    assert capfd.readouterr().out.count("step 6 finite True") == 2
    assert outcome.rows("FROM gaps") == []


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
@pytest.mark.slow
def test_the_parent_of_spoiled_ranks_gives_the_verdict_and_the_status(method, tmp_path):
    done = python(tmp_path, *RUN, PROGRAM, f"--start={method}", f"--store=file://{tmp_path}/store", "--fault")
    assert (done.returncode, len(done.stdout)) == (1, 2) and "Traceback" not in done.stderr
    assert done.stderr.count("The recording is in") == 1 and "dumpdb: Worker 0" not in done.stderr
    assert "sample 3 of input `x` is all zeros" in done.stderr
    assert place_of(only_recording(tmp_path).verdict) == (1, 5, "div", LINE)


def fit(fault):
    x, y = data()
    x[43] *= not fault
    train(network(unit=launched.Unit()), x, y, epochs=1)


def in_pool(faults, **options):
    with FORK.Pool(2, **options) as pool:
        pool.map(fit, faults, 1)


def in_executor(faults):
    with ProcessPoolExecutor(2, FORK) as pool:
        list(pool.map(fit, faults))


@pytest.mark.parametrize("most_tasks", [None, 1])
def test_a_pool_that_is_terminated_after_its_work_is_healthy(most_tasks, tmp_path):
    outcome = recorded(partial(in_pool, [False] * 3, maxtasksperchild=most_tasks), tmp_path)
    assert (outcome.error, outcome.said, outcome.verdict["passes"]) == (None, "", True)
    assert sum(steps for _, steps in workers_of(outcome)) == 3 * 8


@pytest.mark.parametrize(
    ("pool", "keep_going"),
    [slow(in_pool, False), slow(in_executor, True), slow(in_pool, True), slow(in_executor, False)],
)
def test_a_fault_in_one_model_of_a_pool_is_found(pool, keep_going, tmp_path):
    outcome = recorded(partial(pool, [False, True]), tmp_path, keep_going=keep_going)
    assert outcome.error is None and outcome.is_harmed
    assert (outcome.verdict["outcome"], outcome.verdict["source_line"]) == ("spoiled", LINE)


def exit_code_of(target, context=FORK):
    child = context.Process(target=target)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.slow
def test_the_growth_of_one_model_is_not_blamed_for_the_fault_of_another(tmp_path):
    def grows():
        model = nn.Linear(6, 1)
        train(model, *data(), optimizer=torch.optim.SGD(model.parameters(), 2), epochs=1)

    outcome = recorded(lambda: [exit_code_of(grows), exit_code_of(partial(fit, True))], tmp_path)
    assert "diverged" not in outcome.verdict["story"] and outcome.verdict["source_line"] == LINE


@pytest.mark.slow
def test_a_child_that_inherits_its_optimizer_is_recorded_from_its_first_step(tmp_path):
    def program():
        model = network(unit=launched.Unit())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x, y = data()
        train(model, x, y, optimizer=optimizer, epochs=1)
        return exit_code_of(partial(train, model, 0 * x, y, optimizer=optimizer, epochs=1))

    outcome = recorded(program, tmp_path)
    assert outcome.result == 0 and place_of(outcome.verdict)[1:] == (0, "div", LINE)
    assert outcome.verdict["worker"] is not None


COMPILED = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loss_of = torch.compile(lambda x: model(x / x.norm()).mean(), backend="eager")
def train(_):
    for x in torch.utils.data.DataLoader([torch.ones(4), torch.zeros(4)], num_workers=1):
        loss_of(x).backward()
        optimizer.step()
if __name__ == "__main__":
    torch.multiprocessing.spawn(train)
"""


@pytest.mark.slow
def test_what_a_child_makes_as_it_imports_the_main_module_is_recorded(tmp_path):
    (tmp_path / "train.py").write_text(COMPILED)
    assert python(tmp_path, *RUN, "train.py").returncode == 1
    outcome = only_recording(tmp_path)
    assert place_of(outcome.verdict) == (0, 1, "div", 5)
    assert len(list(outcome.directory.glob("*.journal.*"))) == 2


def test_a_child_that_is_killed_gives_no_all_clear(tmp_path):
    outcome = recorded(partial(exit_code_of, lambda: (fit(False), os.kill(os.getpid(), 9))), tmp_path)
    assert outcome.result == -9 and not outcome.verdict["passes"] and "has no end" in outcome.said


@pytest.mark.slow
def test_a_child_that_dies_keeps_its_status_and_its_traceback(tmp_path):
    def dies():
        sys.stderr = open(tmp_path / "stderr", "w")  # noqa: SIM115
        return fit(False), {}["key"]

    program = lambda: (exit_code_of(dies), (tmp_path / "stderr").read_text().partition("\n")[2])  # noqa: E731
    outcome = recorded(program, tmp_path / "recording")
    assert outcome.result == plain(program).result and outcome.result[0] == 1
    assert "died of KeyError" in outcome.said


class Projected(torch.utils.data.Dataset):
    """Reports whether a recorder is running in the process that loads the data."""

    def __init__(self):
        self.projection = nn.Linear(1, 1)

    def __len__(self):
        return 2

    def __getitem__(self, _):
        self.projection(torch.ones(1))
        return torch._C._len_torch_function_stack()


def predict(_):
    return network()(data()[0]).sum().item()


def test_children_that_do_not_train_leave_no_files(tmp_path):
    def program():
        fit(False)
        with FORK.Pool(1) as pool:
            pool.map(predict, range(2))
        exit_code_of(lambda: (torch.optim.SGD(network().parameters()), os.kill(os.getpid(), 9)))
        return list(torch.utils.data.DataLoader(Projected(), None, num_workers=1, multiprocessing_context=FORK))

    outcome = recorded(program, tmp_path)
    assert (outcome.result, outcome.said, outcome.verdict["passes"]) == ([0, 0], "", True)
    assert len(list(outcome.directory.glob("rec-*"))) == 2


@pytest.mark.slow
def test_a_fork_server_that_is_older_than_the_recording_hands_it_on(tmp_path):
    def program():
        server = multiprocessing.get_context("forkserver")
        exit_code_of(int, server)
        with dumpdb.record(tmp_path / "recording") as recording:
            exit_code_of(partial(fit, True), server)
        return recording.is_harmed

    assert in_child(program)


@pytest.mark.slow
def test_torchrun_started_through_dumpdb(tmp_path):
    done = python(tmp_path, *RUN, *TORCHRUN, PROGRAM, "--fault")
    assert (done.returncode, len(done.stdout)) == (1, 2) and "ChildFailedError" not in done.stderr
    assert place_of(recording_in(tmp_path / "dumps" / "launched").verdict) == (1, 5, "div", LINE)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [["accelerate", "launch"], ["-m", "accelerate.commands.launch"]])
def test_accelerate_started_through_dumpdb(launcher, tmp_path):
    several = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    done = python(tmp_path, *RUN, *launcher, *several, PROGRAM, "--fault")
    assert (done.returncode, len(done.stdout)) == (1, 2), done.stderr
    assert place_of(recording_in(tmp_path / "dumps" / "launched").verdict) == (1, 5, "div", LINE)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "options"), [("ddp", []), slow("ddp", ["--stop"]), slow("ddp_spawn", [])])
def test_lightning_names_the_rank_at_fault(strategy, options, tmp_path):
    program = PROGRAM.with_name("lightning_ddp.py")
    (line,) = [number for number, text in enumerate(program.read_text().splitlines(), 1) if "# FAULT" in text]
    done = python(tmp_path, *RUN, *options, program, strategy)
    outcome = only_recording(tmp_path)
    assert done.returncode == 1 and "sample 3 of input" in done.stderr
    assert place_of(outcome.verdict) == (1, 2, "div", line)
    assert workers_of(outcome) == [(0, 4), (1, 4)] and outcome.rows("FROM gaps") == []


@pytest.mark.slow
def test_a_restart_is_not_stopped_by_the_attempt_before(tmp_path):
    launcher = *TORCHRUN[:3], "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"
    for name, command in {"inside": (*launcher, *RUN, "--stop"), "outside": (*RUN, "--stop", *launcher)}.items():
        done = python(tmp_path / name, *command, PROGRAM, "--fault")
        assert done.returncode == 0, done.stderr
        assert [line.split()[3] for line in done.stdout] == ["6", "9", "6", "9"]
    assert recording_in(tmp_path / "inside" / "dumps" / "launched-2").verdict["passes"]
    assert only_recording(tmp_path / "outside").verdict["outcome"] == "recovered"


@pytest.mark.slow
@pytest.mark.parametrize("is_slurm", [False, True])
def test_ranks_without_the_variable_rank_share_a_recording_and_one_verdict(is_slurm, tmp_path):
    def rank(number):
        slurm = {"SLURM_PROCID": str(number), "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7"} if is_slurm else {}
        return start(
            tmp_path, *RUN, PROGRAM, f"--store=file://{tmp_path}/store", f"--rank={number}", "--fault", **slurm
        )

    ends = list(map(finish, [rank(0), rank(1)]))
    assert [done.returncode for done in ends] == [1, 1]
    assert sum(done.stderr.count("The recording is in") for done in ends) == 1
    assert place_of(only_recording(tmp_path).verdict) == (1, 5, "div", LINE)
    assert len(python(tmp_path, "-m", "dumpdb", "sql", "--format=jsonl", "FROM dumps WHERE NOT replaced").stdout) == 1


def record_each_rank(tmp_path, directories, fault):
    def record_rank(rank):
        with dumpdb.record(tmp_path / directories[rank]):
            launched.train(rank, launched.parsed([f"--store=file://{tmp_path}/store", *["--fault"] * fault]))

    in_child(lambda: torch.multiprocessing.start_processes(record_rank, (), 2, start_method="fork"))


@pytest.mark.slow
def test_ranks_that_only_the_process_group_knows_of_move_into_one_directory(tmp_path):
    record_each_rank(tmp_path, ["dumps/train"] * 2, fault=False)
    outcome = only_recording(tmp_path)
    assert workers_of(outcome) == [(0, 10), (1, 10)] and outcome.verdict["passes"]


@pytest.mark.parametrize("fault", [slow(True), False])
def test_the_recordings_of_hosts_without_a_shared_disk_are_ingested_together(fault, tmp_path):
    record_each_rank(tmp_path, ["host0/train", "host1/train"], fault)
    alone = recording_in(tmp_path / "host0" / "train")
    assert alone.rows("SELECT kind, count FROM gaps") == [("missing_workers", 1)]
    for host in ("host0", "host1"):
        shutil.copytree(tmp_path / host / "train", tmp_path / "all" / host)
    together = recording_in(tmp_path / "all")
    assert together.rows("FROM gaps") == together.rows("FROM problems") == []
    assert place_of(together.verdict) == (1, 5, "div", LINE) if fault else together.verdict["passes"]


def test_a_peer_that_outlives_rank_0_says_nothing_of_the_network(tmp_path, capfd):
    def program():
        options = launched.parsed([f"--store=tcp://127.0.0.1:{free_port()}", f"--outlives={tmp_path}/gone"])
        ranks = [FORK.Process(target=launched.train, args=(rank, options)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        ranks[0].join()
        (tmp_path / "gone").touch()
        ranks[1].join()
        return [rank.exitcode for rank in ranks]

    outcome = recorded(program, tmp_path / "recording", keep_going=False)
    assert outcome.result == [0, 0] and "TCPStore" not in capfd.readouterr().err
    assert outcome.verdict["passes"]


@pytest.mark.slow
def test_a_block_gets_its_verdict_without_the_names_that_windows_lacks(tmp_path):
    def program():
        sys.modules.update(fcntl=None, resource=None)
        del os.fork, os.register_at_fork, os.waitid, signal.pthread_sigmask
        with dumpdb.record(tmp_path) as recording:
            sys.platform = "win32"
            fit(True)
        return recording.is_harmed

    assert in_child(program) and recording_in(tmp_path).verdict["source_line"] == LINE
