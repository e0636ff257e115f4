"""Measures how long a client's runs take against `dumpdb listen`, and against TensorFlow's own gRPC server.

One client takes turns between the two, so that a machine whose speed drifts slows both alike. A turn against dumpdb
ends only when its indexing has ended, so that none of its work falls into the other's turn.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

import dumpdb
from benchmarks.processes import PROJECT, require

PROGRAM = PROJECT / "benchmarks" / "stream_with_tensorflow.py"
# The runs of one turn. A turn is long enough for dumpdb to index during it.
RUNS = {"small tensors": 50, "gated watches": 50, "few tensors": 400, "100 MB tensor": 3}
TURNS_PER_REPEAT = 2
Row = dict[str, str]


def stream_costs(python: str, repeats: int) -> list[Row]:
    return [{"workload": name} | _cost(python, name, repeats * TURNS_PER_REPEAT) for name in RUNS]


def _cost(python: str, workload: str, turns: int) -> Row:
    with tempfile.TemporaryDirectory(prefix="dumpdb-bench-") as scratch, ExitStack() as processes:

        def start(*command: object) -> subprocess.Popen:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(list(map(str, command)), cwd=PROJECT, text=True, bufsize=1, **pipes)
            processes.callback(process.kill)
            return process

        ports = {"ours": _free_port(), "theirs": _free_port()}
        database, root = Path(scratch, "dump.duckdb"), Path(scratch, "ours")
        servers = {
            "ours": start(
                sys.executable, "-m", "dumpdb", "listen", "--port", ports["ours"], "--out", root, "--db", database
            ),
            "theirs": start(python, PROGRAM, "serve", ports["theirs"], Path(scratch, "theirs")),
        }
        client = start(python, PROGRAM, "send", workload)

        def turn(side: str, runs: int) -> float:
            client.stdin.write(json.dumps([ports[side], runs]) + "\n")
            seconds = float(client.stdout.readline() or 0)
            require(seconds, f"The client of '{workload}' has failed.")
            _wait_until_idle(servers[side])
            return seconds

        for side in servers:
            turn(side, 2)  # The first run builds and sends the graph, and does not count.
        seconds = dict.fromkeys(servers, 0.0)
        peaks = []
        for number in range(turns):
            for side in sorted(servers, reverse=bool(number % 2)):
                seconds[side] += turn(side, RUNS[workload])
            peaks.append({side: _peak_megabytes(server) for side, server in servers.items()})
        servers["ours"].terminate()
        servers["ours"].wait()
        runs = turns * RUNS[workload]
        ((tensors,),) = dumpdb.open(database).sql("SELECT count(*) FROM data").fetchall()
        sent = sum(1 for _ in Path(scratch, "theirs").glob("tensor-*"))
        require(tensors == sent, f"{workload}: dumpdb has {tensors} tensors, and TensorFlow's server {sent}.")
    return {
        "tensors a run": f"{tensors // (runs + 2):,}",
        "TensorFlow's server": f"{seconds['theirs'] / runs * 1e3:,.1f} ms",
        "dumpdb ÷ that": f"{seconds['ours'] / seconds['theirs']:.2f}",
        "dumpdb's peak, first and last turn": f"{peaks[0]['ours']}, {peaks[-1]['ours']} MB",
        "TensorFlow's peak": f"{peaks[-1]['theirs']} MB",
    }


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _family(process: subprocess.Popen) -> list[psutil.Process]:
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def _wait_until_idle(server: subprocess.Popen) -> None:
    def cpu_seconds() -> float:
        return sum(sum(member.cpu_times()[:2]) for member in _family(server))

    before = -1.0
    while (now := cpu_seconds()) - before > 0.05:
        before = now
        time.sleep(1.3)


def _peak_megabytes(server: subprocess.Popen) -> int:
    """Returns the sum of the peak memory of a server's processes so far. It needs Linux."""
    statuses = (Path(f"/proc/{member.pid}/status").read_text() for member in _family(server))
    return round(sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) * 1024 / 1e6)
