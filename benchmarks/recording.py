"""What it costs to watch a healthy job: the time of a step over that of the plain job.

The jobs are alive together and take turns in short bursts, so that a machine whose speed drifts slows all alike.
"""

import shutil
import statistics
import subprocess
from contextlib import suppress
from pathlib import Path

from benchmarks.processes import PROJECT, require

PROGRAM = PROJECT / "benchmarks" / "train_in_bursts.py"
BURST_STEPS = {"transformer": 8, "mobilenet": 4, "tiny": 250}
TURNS_PER_REPEAT = 10
SLOW_WATCHERS = {"check_numerics": "`enable_check_numerics`", "debugger_v2": "Debugger V2"}


class Job:
    def __init__(self, *command: object) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(list(map(str, command)), cwd=PROJECT, text=True, bufsize=1, **pipes)
        self.begin_burst()  # It traces and compiles, and does not count.

    def begin_burst(self) -> None:
        with suppress(BrokenPipeError):
            self._process.stdin.write("\n")

    def end_burst(self) -> float:
        """The seconds of a step, or 0 if the job has failed."""
        return float(self._process.stdout.readline() or 0)

    def burst(self) -> float:
        self.begin_burst()
        return self.end_burst()

    def end(self) -> None:
        self._process.communicate()


def costs(python: str, scratch: Path, repeats: int) -> list[dict[str, str]]:
    return [_cost(python, scratch, repeats, model, compiler) for model in BURST_STEPS for compiler in ("graph", "xla")]


def _cost(python: str, scratch: Path, repeats: int, model: str, compiler: str) -> dict[str, str]:
    place, turns = scratch / "recording", repeats * TURNS_PER_REPEAT
    program = [PROGRAM, model, BURST_STEPS[model], compiler]
    plain = Job(python, *program, "plain")
    recorded = Job(
        python, "-m", "dumpdb", "run", "--db", scratch / f"{model}-{compiler}.duckdb", "--out", place, *program, "plain"
    )
    require(plain.end_burst() and recorded.end_burst(), f"{model} did not train.")
    alone, watched = zip(*((plain.burst(), recorded.burst()) for _ in range(turns)), strict=True)
    recorded.end()
    size = sum(each.stat().st_size for each in place.glob("*.vitals.*")) / ((turns + 1) * BURST_STEPS[model])
    row = {
        "model": model,
        "XLA": "yes" if compiler == "xla" else "no",
        "plain step": f"{statistics.mean(alone) * 1e3:.1f} ms",
    }
    row["`dumpdb run`"] = f"{sum(watched) / sum(alone):.2f}"
    others = {label: Job(python, *program, watcher, place / watcher) for watcher, label in SLOW_WATCHERS.items()}
    for label in [label for label, job in others.items() if job.end_burst()]:
        alone, watched = zip(*((plain.burst(), others[label].burst()) for _ in range(repeats)), strict=True)
        row[label] = f"{sum(watched) / sum(alone):.1f}"
    for job in (plain, *others.values()):
        job.end()
    shutil.rmtree(place)
    slow = {label: row.pop(label, "fails") for label in others}
    return row | slow | {"disk for 10,000 steps": f"{size * 10_000 / 1e6:.1f} MB"}
