"""`dumpdb replay` on whole PyTorch programs."""

import re
import shutil

import pytest

from tests.replays import Project

slow = pytest.mark.slow
HEAD = """
import atexit, os, sys
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0)
X = torch.rand(96, 6) + 1
X[77] = 0
Y = torch.randn(96, 1)
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
def unit(x):
    return x / x.norm(dim=1, keepdim=True)
"""
FIX = "x.norm(dim=1, keepdim=True)", "x.norm(dim=1, keepdim=True).clamp_min(1e-6)"
STEP = """
    loss = (model(unit(x)) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
LOADER = HEAD + "for x, y in DataLoader(TensorDataset(X, Y), 8):" + STEP
WITH_FILES = """
atexit.register(lambda: print("exit handler"))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
log = open("log.txt", "a+", buffering=1)
losses = np.memmap("losses", "float32", "r+" if os.path.exists("losses") else "w+", shape=1)
try:
    for x, y in DataLoader(TensorDataset(X, Y), 8):
        loss = (model(unit(x)) - y).square().mean()
        print(loss.item(), file=log)
        losses[0] = loss.item()
        torch.save(model.state_dict(), "checkpoint.pt")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        assert loss.isfinite(), "NaN loss"
finally:
    print("finally block")
"""
LOOPS = {
    "slices": "for i in range(0, 96, 8):\n    x, y = X[i : i + 8], Y[i : i + 8]" + STEP,
    "numpy": "for i in range(0, 96, 8):\n    x, y = (torch.tensor(t.numpy()[i : i + 8]) for t in (X, Y))" + STEP,
    "workers": "for x, y in DataLoader(TensorDataset(X, Y), 8, shuffle=True, num_workers=1):" + STEP,
    "set-up op": "Z = unit(X)\nfor rows in torch.arange(96).split(8):\n    x, y = Z[rows], Y[rows]"
    + STEP.replace("unit(x)", "x"),
    "peek": """
loader = DataLoader(TensorDataset(X, Y), 8)
model(next(iter(loader))[0])
for x, y in loader:"""
    + STEP,
    "accumulation": """
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
for i, (x, y) in enumerate(DataLoader(TensorDataset(X, Y), 4)):
    scaler.scale((model(unit(x)) - y).square().mean() / 4).backward()
    if i % 4 == 3:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
""",
    "gan": """
critic = nn.Linear(1, 1)
critic_optimizer = torch.optim.Adam(critic.parameters())
for x, y in DataLoader(TensorDataset(X, Y), 8):
    fake = model(torch.randn(8, 6))
    critic_optimizer.zero_grad()
    (critic(fake.detach()) - critic(y)).mean().backward()
    critic_optimizer.step()
    optimizer.zero_grad()
    (critic(fake) * unit(x)).mean().backward()
    optimizer.step()
""",
    "no modules": """
w = torch.zeros(6, 1, requires_grad=True)
for x, y in zip(X.split(8), Y.split(8)):
    (unit(x) @ w - y).square().mean().backward()
    with torch.no_grad():
        w -= 0.1 * w.grad
        w.grad = None
""",
    "compiled": "model = torch.compile(model, backend='eager')\nfor x, y in DataLoader(TensorDataset(X, Y), 8):" + STEP,
    "lightning": """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch):
        return (self.net(unit(batch[0])) - batch[1]).square().mean()
    def validation_step(self, batch):
        self.log("val_loss", self.net(batch[0]).mean())
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loaders = DataLoader(TensorDataset(X, Y), 4), DataLoader(TensorDataset(X[:16], Y[:16]), 8)
lightning.Trainer(max_epochs=1, accumulate_grad_batches=3, enable_progress_bar=False).fit(Module(), *loaders)
""",
    "trainer": """
import transformers
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model
    def forward(self, x, labels):
        return {"loss": (self.net(unit(x)) - labels).square().mean()}
options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=1, report_to=[])
rows = [{"x": x, "labels": y} for x, y in zip(X, Y)]
transformers.Trainer(Net(), transformers.TrainingArguments("out", save_steps=1, **options), train_dataset=rows).train()
""",
    "keras": """
os.environ["KERAS_BACKEND"] = "torch"
import keras
layers = [keras.layers.Lambda(unit, (6,)), keras.layers.Dense(4), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
net = keras.Sequential([keras.Input((6,)), *layers])
net.compile("adam", "mse")
net.fit(X.numpy(), Y.numpy(), 8, shuffle=False, verbose=0)
""",
}


def number_after(label, said):
    return float(re.search(rf"{label}: (\S+)", said)[1])


def test_a_fix_is_proved_and_the_programs_files_stay_as_they_are(tmp_path):
    project = Project(tmp_path, HEAD + WITH_FILES)
    assert "run: dumpdb replay --db" in project.record()
    files = [tmp_path / "log.txt", tmp_path / "checkpoint.pt", tmp_path / "losses"]
    contents = [file.read_bytes() for file in files]
    before = project.replay(1)
    assert "Running: python train.py" in before and "Step 9 still fails." in before and "Sample 5 is row 77" in before
    project.edit(*FIX)
    after = project.replay(0)
    assert "Step 9 is clean." in after and "(step 8, the last healthy one: " in after
    assert not re.search("finally block|exit handler", before + after)
    assert [file.read_bytes() for file in files] == contents

    status, compared = project.dumpdb(*re.search("run: dumpdb (diff .*)", after)[1].split())
    assert status == 0 and "origin" in compared


@slow
@pytest.mark.parametrize("loop", LOOPS)
def test_the_replay_fails_until_the_op_is_fixed(loop, tmp_path):
    before, after = Project(tmp_path, HEAD + LOOPS[loop]).check_fix(*FIX)
    assert "div of 0 by 0" in before and "train.py:13" in before
    assert "not loaded" not in after and "Not in the saved step" not in after


@slow
@pytest.mark.parametrize("options", [[], ["--memory-mb", "1"]])
def test_the_replayed_step_is_the_step_that_a_fixed_job_takes(options, tmp_path):
    source = LOADER.replace("8), nn.BatchNorm1d(8)", "9000), nn.Linear(9000, 8), nn.BatchNorm1d(8)")
    project = Project(tmp_path, source + "    print('step', loss.item())\n")
    _, after = project.check_fix(*FIX, *options, "train.py")
    losses = re.findall(r"(?m)^step (\S+)", project.record())
    assert number_after("Loss", after) == pytest.approx(float(losses[9]), rel=1e-3)
    assert "replay" not in project.dumpdb("why", "--check")[1]


@slow
@pytest.mark.parametrize(
    ("loop", "fix"),
    [
        ("workers", "X[77] = 1"),
        ("workers", "X = X[X.sum(1) > 0]"),
        ("slices", "X[77] = 1"),
        ("slices", "X = X[X.sum(1) > 0]"),
    ],
)
def test_a_fix_in_the_dataset_is_read_through_todays_dataset(loop, fix, tmp_path):
    project = Project(tmp_path, HEAD.replace("torch.randn(96, 1)", "X[:, :1] * 2") + LOOPS[loop])
    _, after = project.check_fix("X[77] = 0\n", f"X[77] = 0\n{fix}\n")
    assert "the rows of the dataset" in after


@slow
def test_a_filter_that_misses_the_bad_row_is_no_fix(tmp_path):
    project = Project(tmp_path, LOADER.replace("torch.randn(96, 1)", "X[:, :1] * 2"))
    project.record()
    project.edit("X[77] = 0\n", "X[77] = 0\nX = X[20:]\n")
    assert "Sample 5 is row 57" in project.replay(1)


@slow
def test_a_bad_row_is_read_again_although_workers_augment_it(tmp_path):
    dataset = """
class Noisy(Dataset):
    def __len__(self):
        return 96
    def __getitem__(self, i):
        return unit(X[i : i + 1])[0] + torch.randn(6), Y[i]
for x, y in DataLoader(Noisy(), 8, num_workers=1):"""
    Project(tmp_path, HEAD + dataset + STEP).check_fix(*FIX)


@slow
def test_saved_data_without_indices_cannot_show_a_fix_in_it(tmp_path):
    project = Project(tmp_path, HEAD.replace("X[77] = 0", "X[77] = torch.nan") + LOOPS["numpy"])
    project.record()
    project.edit("Y = ", "X = X.nan_to_num(1)\nY = ")
    assert "The saved batch cannot show a fix in the dataset." in project.replay(2)


@slow
def test_a_fix_may_add_and_rename_parameters_and_change_their_type(tmp_path):
    project = Project(tmp_path, LOADER)
    project.record()
    project.edit(*FIX)
    project.edit("nn.Linear(6, 8), ", "nn.PReLU(), nn.Linear(6, 8), ")
    project.edit("optimizer = ", "model, X, Y = model.double(), X.double(), Y.double()\noptimizer = ")
    said = project.replay(0)
    assert "`1.weight from model.0.weight`" in said and "as the program made them: `0.weight`." in said


@slow
def test_a_fix_may_be_a_hyperparameter(tmp_path):
    source = LOADER.replace("X[77] = 0", "").replace("lr=0.01", "lr=0.01, eps=1e-8")
    schedule = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.sqrt(1 - step / 6.5))\n"
    project = Project(tmp_path, source.replace("def unit", schedule + "def unit") + "    scheduler.step()\n")
    _, after = project.check_fix("6.5", "12")
    assert "`lr`" in after


@slow
def test_a_fix_may_be_in_a_config_file(tmp_path):
    (tmp_path / "epsilon.txt").write_text("0")
    project = Project(tmp_path, LOADER.replace(FIX[0], f"{FIX[0]}.clamp_min(float(open('epsilon.txt').read()))"))
    project.record()
    project.replay(1)
    (tmp_path / "epsilon.txt").write_text("1e-6")
    assert "a file that the program reads" in project.replay(0)


@slow
def test_a_fix_that_hides_the_nan_shows(tmp_path):
    project = Project(tmp_path, LOADER.replace("unit(x)) - y", "x) - unit(x)[:, :1]"))
    _, after = project.check_fix("unit(x)[:, :1]", "unit(x)[:, :1].nan_to_num(1e4)")
    assert "times the healthy one. Check the fix." in after


@slow
def test_a_step_that_does_not_fail_again_clears_no_later_edit(tmp_path):
    flaky = "count = 0\ndef unit(x):\n    global count\n    count += 1\n    return x / (count != 5)\n"
    project = Project(tmp_path, HEAD.replace("X[77] = 0", "") + flaky + LOOPS["slices"])
    project.record()
    said = project.replay(2)
    assert "the code is the same" in said and "A fault of the hardware is possible" in said
    project.edit("count = 0", "count = unused = 0")
    assert "clean on the unchanged code too" in project.replay(2)


@slow
def test_a_step_that_leaves_the_failing_weights_frozen_is_no_proof(tmp_path):
    loop = """
extra = nn.Parameter(torch.zeros(1), requires_grad=False)
model.register_parameter("extra", extra)
optimizer.add_param_group({"params": [extra]})
for i, (x, y) in enumerate(DataLoader(TensorDataset(X[:64], Y[:64]), 8)):
    extra.requires_grad_(i > 3)
    (model(x) + extra.sqrt()).mean().backward()
    optimizer.step()
"""
    project = Project(tmp_path, HEAD + loop)
    project.record()
    project.edit("lr=0.01", "lr=0.02")
    assert "does not train `extra`" in project.replay(2)


@slow
def test_a_later_model_is_replayed_and_the_checkpoint_of_an_earlier_one_stays(tmp_path):
    sweep = """
for rows in (64, 96):
    model = nn.Linear(6, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in DataLoader(TensorDataset(X[:rows], Y[:rows]), 8):
        (model(unit(x)) - y).square().mean().backward()
        optimizer.step()
        with open("checkpoint.pt", "wb") as file:
            torch.save(model.state_dict(), file)
"""
    project = Project(tmp_path, HEAD + sweep)
    project.record()
    checkpoint = (tmp_path / "checkpoint.pt").read_bytes()
    assert "Step 17 still fails" in project.replay(1) and (tmp_path / "checkpoint.pt").read_bytes() == checkpoint


@slow
def test_one_step_proves_nothing_about_a_divergence(tmp_path):
    head = HEAD.replace("X[77] = 0", "").replace("Adam(model.parameters(), lr=0.01)", "SGD(model.parameters(), lr=3.0)")
    project = Project(tmp_path, head + "for x, y in [(X, Y)] * 99:" + STEP)
    assert "resume from a checkpoint of step" in project.record()
    project.edit("(model(unit(x)) - y).square()", "(model(unit(x)) - y).tanh()")
    assert re.search("one step proves nothing(.|\n)*resume from a checkpoint of step [0-9]", project.replay(2))


@slow
def test_an_error_is_replayed(tmp_path):
    source = LOADER.replace("(model(unit(x)) - y).square().mean()", "nn.functional.nll_loss(model(x), y)")
    project = Project(tmp_path, source.replace("torch.randn(96, 1)", "(X.sum(1) == 0).long()"))
    before, _ = project.check_fix("model(x), y)", "model(x), y, ignore_index=1)")
    assert "IndexError" in before


@slow
def test_a_recording_from_elsewhere_needs_its_script_named(tmp_path):
    project = Project(tmp_path, LOADER)
    project.record()
    shutil.move(tmp_path / "dumps" / "train", tmp_path / "copied")
    said = project.replay(2, "--from", "copied")
    assert "made elsewhere, by `python train.py`" in said and "Running" not in said
    project.replay(1, "--from", "copied", "train.py")


@slow
@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_one_rank_is_replayed_alone(launcher, tmp_path):
    ranks = """
def main(rank):
    torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for x, y in DataLoader(TensorDataset(X[rank::2], Y[rank::2]), 8):
        optimizer.zero_grad()
        (wrapped(unit(x)) - y).square().mean().backward()
        optimizer.step()
    del wrapped
    torch.distributed.destroy_process_group()
if __name__ == "__main__":
    main(int(os.environ["RANK"])) if sys.argv[1:] else torch.multiprocessing.spawn(main, nprocs=2)
"""
    launch = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "train.py", "env"]
    before, after = Project(tmp_path, HEAD + ranks).check_fix(*FIX, *(launch if launcher == "torchrun" else []))
    assert "div of 0 by 0" in before and "Only rank 1 ran" in after
