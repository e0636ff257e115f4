"""Records each blind program whose fault is an op or an input, and replays its step as it is and once it is fixed.

python -m benchmarks.blind.score_replays {tensorflow,torch,libraries} [--keep DIRECTORY] [NAME...]

The first argument says which programs this environment can run. Each folder's fixes.json has the edits that mend its
programs (model-written, without sight of dumpdb's code). The first replay should give status 1, and the second 0.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
FOLDERS = {"tensorflow": ("programs", "fix_programs"), "torch": ("torch_programs",), "libraries": ("fix_programs",)}
# The programs on which a replay cannot tell, with its two statuses. They count as misses, and do not fail the script.
KNOWN_MISSES = {
    "assay_results_from_csv": (1, 2),  # The bad value is in NumPy slices, which have no indices.
    "monocular_depth": (1, 2),  # It is in batches that a generator makes with NumPy.
    "reinforce_corridor": (1, 2),  # It is in the advantages, which NumPy computes.
    "speech_enhancer": (1, 2),  # The fix gives every index other audio.
    "validation_r2_metric": (2, 2),  # The incident is in a validation.
}


class Case(NamedTuple):
    """A program, and the pairs of old and new text that fix it."""

    path: Path
    edits: list[list[str]]


def cases_for(environment: str) -> list[Case]:
    cases = []
    for folder in map(HERE.joinpath, FOLDERS[environment]):
        truths = json.loads((folder / "truth.json").read_text())
        for name, edits in json.loads((folder / "fixes.json").read_text()).items():
            if truths[name].get("python", environment) == environment:
                cases.append(Case(folder / f"{name}.py", edits))
    return cases


def statuses_of(case: Case, scratch: Path) -> tuple[int, int]:
    """Returns the status of the replay before the fix, and after it. What they print is in replays.txt."""
    directory = scratch / case.path.stem
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    script = Path(shutil.copy(case.path, directory))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "DUMPDB_TRACEBACK": "1"}
    with (directory / "replays.txt").open("w") as log:
        run = partial(subprocess.run, cwd=directory, env=environment, stdout=log, stderr=log)
        dumpdb = [sys.executable, "-m", "dumpdb"]
        run([*dumpdb, "run", script.name])
        before = run([*dumpdb, "replay"]).returncode
        text = script.read_text()
        for old, new in case.edits:
            text = text.replace(old, new)
        script.write_text(text)
        return before, run([*dumpdb, "replay"]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", choices=FOLDERS)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=Path, help="Run in this directory, and keep the recordings.")
    options = parser.parse_intermixed_args()
    cases = [case for case in cases_for(options.environment) if case.path.stem in (options.names or [case.path.stem])]
    counts: Counter[bool] = Counter()
    is_as_expected = True
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        results = pool.map(partial(statuses_of, scratch=options.keep or Path(scratch)), cases)
        for case, statuses in zip(cases, results, strict=True):
            counts[statuses == (1, 0)] += 1
            is_as_expected &= statuses in ((1, 0), KNOWN_MISSES.get(case.path.stem))
            if statuses != (1, 0):
                print(f"{case.path.stem}: {statuses[0]} as it is, {statuses[1]} once fixed", flush=True)
    print(f"Right on {counts[True]} of {len(cases)}.")
    sys.exit(not is_as_expected)


if __name__ == "__main__":
    main()
