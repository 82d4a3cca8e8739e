"""Real `quoral worker` processes, for the fleet tests and the benchmark."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.writes import eventually


class Workers:
    """Use it in a `with`. Each worker's output goes to a file in `folder`."""

    def __init__(self, program, folder, *, store, temporal=None):
        self.command = [Path(sys.executable).with_name("quoral"), "worker", program, "--store", store]
        self.command += ["--temporal", temporal] if temporal else []
        self.folder = folder
        self.processes = {}
        self.logs = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in list(self.processes):
            self.kill(pid)

    async def add(self, count, *options, **environment):
        """Start `count` more workers, and wait until they serve."""
        await asyncio.gather(*(self._add(options, environment) for _ in range(count)))

    def kill(self, pid):
        process = self.processes.pop(pid)
        process.kill()
        process.wait()

    def freeze(self, pid):
        self.processes[pid].send_signal(signal.SIGSTOP)

    def thaw(self, pid):
        self.processes[pid].send_signal(signal.SIGCONT)

    def output(self):
        return "".join(log.read_text() for log in self.logs)

    async def _add(self, options, environment):
        self.logs.append(log := self.folder / f"worker-{len(self.logs)}.log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self.command, *options], stdout=output, stderr=output, env=os.environ | environment, cwd=self.folder
            )
        self.processes[process.pid] = process

        async def is_serving():
            if process.poll() is not None:
                raise RuntimeError(f"a worker did not start:\n{log.read_text()}")
            return "serving" in log.read_text()

        await eventually(is_serving, 90)
