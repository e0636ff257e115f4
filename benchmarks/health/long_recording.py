"""Writes the vitals of a long training that ends by diverging. Usage: long_recording.py DIRECTORY"""

import sys
from pathlib import Path

STEPS, VARIABLES = 10_000, 200


def write(directory: Path) -> None:
    import numpy as np

    from dumpdb.recording.metrics.activation_stats import next_survey
    from dumpdb.recording.metrics.vitals import NORMS, Probe, Vitals
    from dumpdb.recording.trace.writer import Files

    directory.mkdir()
    files, random, due = Files(directory, None), np.random.default_rng(0), 0
    vitals, layers = Vitals(files), [f"block{at // 8}/dense{at % 8}" for at in range(VARIABLES // 2)]
    norms = [Probe(f"{layer}/{name}", norm, layer) for layer in layers for name in ("kernel", "bias") for norm in NORMS]
    plain = (Probe("loss", "loss"), Probe("adam", "learning_rate"), *norms)
    looks = {"output_max": 5, "headroom": 125, "dead_share": 0.125, "dead_units": 8}
    surveyed = (*plain, *(Probe(layer, measure, layer) for layer in layers for measure in looks))
    for step in range(STEPS):
        growth = 1.2 ** max(0, step - STEPS + 80)
        sizes = np.tile([10, 0.1 * growth, 0.01 * growth], VARIABLES) * random.lognormal(
            0, [0.001, 0.3, 0.2] * VARIABLES
        )
        numbers = [(0.5 + 100 / (50 + step)) * growth * random.lognormal(0, 0.1), 1e-3, *sizes**2 / 2]
        if step == due:
            vitals.take(surveyed, np.array([*numbers, *[*looks.values()] * len(layers)]), True, *divmod(step, 500))
            due = next_survey(due)
        else:
            vitals.take(plain, np.array(numbers), True, *divmod(step, 500))
    files.end(STEPS)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
