"""Records a script with `dumpdb run`, edits it, and replays its failing step, as a user would."""

import os
import subprocess
import sys
import textwrap


class Project:
    """A directory with one training script."""

    def __init__(self, directory, source):
        self.directory = directory
        self.script = directory / "train.py"
        self.script.write_text(textwrap.dedent(source))

    def dumpdb(self, *arguments):
        """Runs a command, and returns its status and all that it printed."""
        environment = os.environ | {"DUMPDB_TRACEBACK": "1", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "dumpdb", *arguments],
            cwd=self.directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert "dumpdb: Warning: recording into" not in done.stdout, done.stdout
        return done.returncode, done.stdout

    def record(self, *arguments):
        return self.dumpdb("run", *(arguments or ["train.py"]))[1]

    def edit(self, old, new):
        text = self.script.read_text()
        assert text.count(old) == 1
        self.script.write_text(text.replace(old, new))

    def replay(self, expected_status, *arguments):
        status, said = self.dumpdb("replay", *arguments)
        assert status == expected_status, said
        return said

    def check_fix(self, old, new, *run_arguments):
        """Checks that the replay fails as the script is, and is clean after an edit. Returns what each printed."""
        self.record(*run_arguments)
        before = self.replay(1)
        self.edit(old, new)
        return before, self.replay(0)
