"""Runs jobs with a loss spike, with a silent fault or with neither, and compares `health` and `spikes` with the labels.

python -m benchmarks.blind.score_spikes (torch | tensorflow) [NAME...] [--keep DIR]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import dumpdb

PROGRAMS = Path(__file__).with_name("spike_programs")
# The rules that may report each kind of silent fault.
RULES = {
    "gradients_not_zeroed": {"uncleared_gradient"},
    "optimizer_never_steps": {"idle_optimizer", "unchanged_variable"},
    "optimizer_wrong_parameters": {"wrong_parameters", "unchanged_variable"},
    "replica_drift": {"replica_drift"},
    "identical_batches": {"identical_batches"},
    "state_underflow": {"state_underflow"},
    "gradient_near_epsilon": {"gradient_near_epsilon"},
    "attention_logits": {"attention_logits"},
}
KNOWN_MISSES = {
    "address_tagger",  # Its spike is six times the largest change of a noisy loss, and ten are needed.
    "cold_room_forecast",  # tf.data gives no index, so the right samples are named by their positions.
}


def spike_mistakes(db: dumpdb.Database, truth: dict[str, Any]) -> list[str]:
    """A spike is found if one is reported at a labelled step, blames the right side, and names no innocent row."""
    query = "SELECT step, at_fault, [culprit.dataset_index FOR culprit IN culprits], incident FROM spikes()"
    spikes = db.sql(query).fetchall()
    labelled = [spike for spike in spikes if any(abs(spike[0] - step) <= 3 for step in truth["steps"])]
    if not labelled:
        return [f"no spike at steps {truth['steps'][:6]}, but at {[spike[0] for spike in spikes]}"]
    if labelled[0][1] != truth["kind"].removeprefix("spike_"):
        return [f"blames the {labelled[0][1]}"]
    if not truth.get("rows"):
        return []
    named = set()
    for _, _, culprits, incident in labelled:
        whole_batch = db.sql("SELECT list(dataset_index) FROM samples WHERE incident = ?", [incident]).fetchall()[0][0]
        named.update(culprits or whole_batch or [None])
    innocent = named - set(truth["rows"])
    return [f"names the rows {sorted(innocent, key=str)[:10]}, which are not corrupt"] if innocent else []


def mistakes_on(program: Path, truth: dict[str, Any], directory: Path) -> list[str]:
    directory.mkdir(parents=True)
    command = [sys.executable, "-m", "dumpdb", "run", program]
    job = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    (directory / "stderr.txt").write_text(job.stderr)
    if job.returncode:
        return [f"status {job.returncode}", job.stderr[-2000:]]
    with warnings.catch_warnings(), dumpdb.open(directory / "dump.duckdb") as db:
        warnings.simplefilter("ignore", dumpdb.DumpdbWarning)
        found = db.health()
        warned = {row.rule for row in found.warnings}
        if truth["kind"] == "healthy":
            while_running = [line for line in job.stderr.splitlines() if line.startswith("dumpdb: Warning")]
            spikes = [message for (message,) in db.sql("SELECT message FROM spikes()").fetchall()]
            return [*(row.message for row in found.warnings), *found.gaps, *while_running, *spikes]
        if truth["kind"] in RULES:
            return [] if warned & RULES[truth["kind"]] else [f"warns of {sorted(warned) or 'nothing'}"]
        return spike_mistakes(db, truth) + ["health passes"] * found.passes_check


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "tensorflow"])
    parser.add_argument("names", nargs="*", help="Programs, or the folders tuning and blind.")
    parser.add_argument("--keep", type=Path, help="A new directory for the recordings.")
    options = parser.parse_args()
    wrong = set()
    with tempfile.TemporaryDirectory() as scratch:
        for folder in sorted(PROGRAMS.iterdir()):
            for name, truth in json.loads((folder / "truth.json").read_text()).items():
                if truth["framework"] == options.framework and {name, folder.name} & {*(options.names or [name])}:
                    directory = (options.keep or Path(scratch)) / folder.name / name
                    mistakes = mistakes_on(folder / f"{name}.py", truth, directory)
                    print(f"{folder.name}/{name} ({truth['kind']}):", *(mistakes or ["right"]), flush=True)
                    wrong.update([name] * bool(mistakes))
    sys.exit(bool(wrong - KNOWN_MISSES))


if __name__ == "__main__":
    main()
