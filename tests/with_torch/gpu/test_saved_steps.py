"""The saved step of a job on a device, whose own replay has to wait."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.replays import Project
from tests.with_torch.test_replay_command import FIX, LOADER


@pytest.mark.slow
def test_a_killed_job_on_a_device_gets_its_verdict_from_a_replay_on_the_cpu(tmp_path):
    on_device = LOADER.replace("model.parameters()", "model.to(DEVICE).parameters()")
    on_device = on_device.replace("    loss = ", "    x, y = x.to(DEVICE), y.to(DEVICE)\n    loss = ")
    project = Project(tmp_path, "DEVICE = 'cpu'" + on_device + "os.kill(os.getpid(), 9)\n")
    runner = (
        "import tests.with_torch.gpu.device, dumpdb\n"
        "dumpdb.record('job').__enter__()\n"
        "exec(compile(open('train.py').read().replace(\"'cpu'\", \"'cuda'\"), __file__, 'exec'))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    script = f"__file__ = {str(project.script)!r}\n{runner}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, timeout=300)

    said = project.replay(1, "--from", "job", "train.py")
    assert "div of 0 by 0" in said and "The job ran on cuda, and this replay on cpu" in said
    project.edit(*FIX)
    assert "Step 9 is clean." in project.replay(0, "--from", "job", "train.py")
