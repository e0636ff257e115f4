"""Measures `dumpdb replay` of a failure at step 5,000, beside the program's start-up and its whole run.

python -m benchmarks.replay_time {torch,tensorflow}

The start-up is the program under plain Python, ended after its first step. Times are medians of three, in turns.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
# A small Transformer, whose batch 5,000 holds a row of zeros. The argument is the number of steps.
PROGRAMS = {
    "torch": """
import sys, torch
from torch import nn
x = torch.rand(40_080, 16, 32) + 1
x[40_003] = 0
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 8)
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
optimizer = torch.optim.AdamW(model.parameters())
for _, (batch,) in zip(range(int(sys.argv[1])), loader):
    batch = batch / batch.norm(dim=-1, keepdim=True)
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
""",
    "tensorflow": """
import sys, keras, numpy as np
from keras import layers, ops
x = np.random.rand(40_080, 16, 32).astype("float32") + 1
x[40_003] = 0
hidden = inputs = keras.Input((16, 32))
hidden = hidden / ops.sqrt(ops.sum(hidden**2, -1, keepdims=True))
for _ in range(2):
    hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(4, 8)(hidden, hidden))
    hidden = layers.LayerNormalization()(hidden + layers.Dense(32)(layers.Dense(64, "relu")(hidden)))
model = keras.Model(inputs, hidden)
model.compile("adamw", "mse")
model.fit(x, x, 8, steps_per_epoch=int(sys.argv[1]), shuffle=False, verbose=0)
""",
}


def seconds_of(arguments: list[str], directory: str, status: int) -> float:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=PROGRAMS)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "train.py").write_text(PROGRAMS[parser.parse_args().framework])
        job = seconds_of(["-m", "dumpdb", "run", "train.py", "5010"], directory, 1)
        pairs = [
            (seconds_of(["train.py", "1"], directory, 0), seconds_of(["-m", "dumpdb", "replay"], directory, 1))
            for _ in range(REPEATS)
        ]
    start_up, replay = map(statistics.median, zip(*pairs, strict=True))
    print(f"Recorded job {job:.1f} s, start-up {start_up:.1f} s, replay {replay:.1f} s: {replay - start_up:+.1f} s.")


if __name__ == "__main__":
    main()
