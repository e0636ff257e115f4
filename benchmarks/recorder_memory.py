"""Measures what the recorder adds to the memory of large jobs, and to the host syncs and the memory of a device."""

import json
import math
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.processes import measure, require

JOBS = Path(__file__).with_name("size_jobs")
SIZES = [("trained", 15), ("trained", 150), ("frozen", 75), ("frozen", 750)]  # In millions of parameters.
SAMPLE_SECONDS = 0.02


def host_memory(torch_python: str, tensorflow_python: str) -> list[dict[str, str]]:
    jobs = [("PyTorch", torch_python, "torch_job.py", size) for size in SIZES]
    jobs += [("Keras", tensorflow_python, "keras_job.py", size) for size in SIZES]
    jobs += [("Keras with XLA", tensorflow_python, "keras_job.py", ("trained", 150, "--xla"))]
    return [{"framework": framework, **compare(python, JOBS / job, *size)} for framework, python, job, size in jobs]


def compare(python: str, job: Path, kind: str, millions: int, *options: str) -> dict[str, str]:
    """Runs a job plainly and under the recorder, which must name the line of its fault and a sample."""
    with tempfile.TemporaryDirectory(prefix="dumpdb-bench-") as directory:
        plain, _ = peak_of(directory, python, job, kind, millions, *options)
        watched, said = peak_of(directory, python, "-m", "dumpdb", "run", job, kind, millions, *options)
    require("# FAULT" in said and "sample " in said, f"{job.name} {kind} {millions} got no right verdict:\n{said}")
    return {
        "parameters": f"{millions} million, {kind}",
        "plain": f"{plain / 1e6:,.0f} MB",
        "`dumpdb run`": f"{watched / 1e6:,.0f} MB",
        "ratio": f"{watched / plain:.2f}",
    }


def peak_of(directory: str, *command: object) -> tuple[int, str]:
    """Returns a command's peak and its stderr. A page that a fork shares with its parent counts once."""
    with tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(list(map(str, command)), cwd=directory, stdout=subprocess.DEVNULL, stderr=errors)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                peak = max(peak, _memory_of(process))
                process.wait(SAMPLE_SECONDS)
        errors.seek(0)
        return peak, errors.read()


def _memory_of(process: psutil.Process) -> int:
    """Returns the memory of a process and its descendants, or 0 if one began or ended meanwhile.

    A sum during which a fork begins or ends would count the shared pages twice. So would one with a child of vfork,
    which reports its parent's memory as its own until it starts its program.
    """
    family = [process, *process.children(recursive=True)]
    sizes = [member.memory_full_info() for member in family]
    has_vfork = any(math.isclose(size.uss, sizes[0].uss, rel_tol=0.02) for size in sizes[1:])
    is_steady = family[1:] == process.children(recursive=True)
    return sum(size.pss for size in sizes) if is_steady and not has_vfork else 0


def device_costs(torch_python: str) -> list[dict[str, str]]:
    return json.loads(measure(torch_python, "-m", "benchmarks.size_jobs.device_job").output)
