"""Measures what the recorder costs a healthy job: the time of a recorded step over that of a plain one.

The jobs are alive together and take turns in short bursts, so that a machine whose speed drifts slows all alike.
"""

import statistics
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import dumpdb
from benchmarks.processes import PROJECT, require

KERAS_PROGRAM = PROJECT / "benchmarks" / "train_in_bursts.py"
# The steps of a burst.
KERAS_BURSTS = {"transformer": 8, "mobilenet": 4, "tiny": 250, "tiny, 25 steps per execution": 1000}
KERAS_WATCHERS = {"check_numerics": "`enable_check_numerics`", "debugger_v2": "Debugger V2"}
TORCH_PROGRAM = PROJECT / "benchmarks" / "train_torch_in_bursts.py"
TORCH_BURSTS = {
    "transformer": 3,
    "distilgpt2": 1,
    "tiny transformer": 100,
    "dense": 400,
    "sparse embedding": 50,
    "policy gradient": 50,
}
TORCH_WATCHERS = {"detect_anomaly": "`detect_anomaly`"}
TURNS_PER_REPEAT = 10
Row = dict[str, str]


class Job:
    """A training process that takes a burst of steps whenever it is told to."""

    def __init__(self, *command: object) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(list(map(str, command)), cwd=PROJECT, text=True, bufsize=1, **pipes)
        self.begin_burst()  # It traces and compiles, and does not count.

    def begin_burst(self) -> None:
        with suppress(BrokenPipeError):
            self._process.stdin.write("\n")

    def end_burst(self) -> float:
        """Waits for the burst, and returns the mean seconds of a step, or 0 if the job has failed."""
        return float(self._process.stdout.readline() or 0)

    def burst(self) -> float:
        self.begin_burst()
        return self.end_burst()

    def end(self) -> None:
        self._process.communicate()


def keras_costs(python: str, repeats: int) -> list[Row]:
    return [
        {"model": model, "XLA": has_xla} | _cost(python, [KERAS_PROGRAM, model, steps, mode], KERAS_WATCHERS, repeats)
        for model, steps in KERAS_BURSTS.items()
        for mode, has_xla in {"graph": "no", "xla": "yes"}.items()
    ]


def torch_costs(python: str, repeats: int) -> list[Row]:
    return [
        {"model": model} | _cost(python, [TORCH_PROGRAM, model, steps], TORCH_WATCHERS, repeats)
        for model, steps in TORCH_BURSTS.items()
    ]


def _cost(python: str, program: list, watchers: dict[str, str], repeats: int) -> Row:
    (_, model, steps, *_), turns = program, repeats * TURNS_PER_REPEAT
    with tempfile.TemporaryDirectory(prefix="dumpdb-bench-") as scratch:
        place, database = Path(scratch, "recording"), Path(scratch, "dump.duckdb")
        plain = Job(python, *program, "plain")
        recorded = Job(python, "-m", "dumpdb", "run", "--db", database, "--out", place, *program, "plain")
        require(plain.end_burst() and recorded.end_burst(), f"{model} did not train.")
        step, cost = _take_turns(plain, recorded, turns)
        recorded.end()
        with dumpdb.open(database) as db:
            require(db.why().passes_check, f"{model} was harmed, or not watched to its end.")
        size = sum(file.stat().st_size for file in place.glob("*.vitals.*")) / ((turns + 1) * steps)
        row = {"plain step": f"{step * 1e3:,.1f} ms", "`dumpdb run`": f"{cost:.2f}"}
        for watcher, label in watchers.items():
            job = Job(python, *program, watcher, place / watcher)
            row[label] = f"{_take_turns(plain, job, repeats)[1]:.1f}" if job.end_burst() else "fails"
            job.end()
        plain.end()
    return row | {"disk for 10,000 steps": f"{size * 10_000 / 1e6:.1f} MB"}


def _take_turns(plain: Job, watched: Job, turns: int) -> tuple[float, float]:
    """Returns the seconds of a plain step, and how many times as long a watched step takes."""
    alone, slowed = zip(*((plain.burst(), watched.burst()) for _ in range(turns)), strict=True)
    return statistics.mean(alone), sum(slowed) / sum(alone)
