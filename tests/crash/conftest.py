import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

from tests.crash import victim

ROOT = Path(__file__).parents[2]
Run = namedtuple("Run", "pid execution_id path key value")


class Yard:
    """A folder with a store, and the processes that were started on it."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def spawn(self, workflow, *ids, lease=30, program=victim):
        """Start a process, and wait until its app is open."""
        command = [sys.executable, "-m", program.__name__, self.folder, workflow.name, lease, *ids]
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, cwd=ROOT)
        self.processes.append(process)
        assert process.stdout.readline() == "ready\n"
        return process

    def runs(self):
        log = self.folder / "runs.log"
        lines = log.read_text().splitlines(keepends=True) if log.exists() else []
        return [Run(*line[:-1].split(" ", 4)) for line in lines if line.endswith("\n")]

    def release(self):
        (self.folder / "go").touch()


@pytest.fixture
def yard(tmp_path):
    yard = Yard(tmp_path)
    yield yard
    for process in yard.processes:
        process.kill()
        process.wait()
        process.stdout.close()
