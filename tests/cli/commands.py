"""Runs the `quoral` command in a folder that holds `flows.py`: in this process, in another, or on a terminal."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from io import BytesIO, TextIOWrapper
from pathlib import Path

import pytest

from quoral.cli.main import main

COMMAND = [sys.executable, "-c", "from quoral.cli.main import main; main()"]
PATIENCE = 60


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Shell:
    def __init__(self, capsys, monkeypatch):
        self._capsys = capsys
        self._monkeypatch = monkeypatch
        self.processes = []

    def __call__(self, *arguments, stdin=b""):
        self._monkeypatch.setattr(sys, "stdin", TextIOWrapper(BytesIO(stdin)))
        with pytest.raises(SystemExit) as exited:
            main(list(arguments))
        return Ran(exited.value.code, *self._capsys.readouterr())

    def spawn(self, *arguments, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        self.processes.append(subprocess.Popen([*COMMAND, *arguments], text=True, **streams))
        return self.processes[-1]

    def on_terminal(self, *arguments):
        ours, theirs = pty.openpty()
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
        process = self.spawn(*arguments, stdin=theirs, stderr=theirs, env=environment)
        os.close(theirs)
        return Terminal(process, ours)

    def calls(self):
        """What the sample actions have run for, in order."""
        return Path("calls.txt").read_text(encoding="utf-8").splitlines() if Path("calls.txt").exists() else []


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self.raw = b""
        self._descriptor = descriptor
        self._seen = 0

    def expect(self, text):
        while (found := self.screen.find(text, self._seen)) < 0:
            assert self._read(), f"{text!r} never came:\n{self.screen}"
        self._seen = found + len(text)

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def finish(self):
        while self._read():
            pass
        os.close(self._descriptor)
        out = self.process.communicate(timeout=PATIENCE)[0]
        return Ran(self.process.returncode, out, self.screen)

    @property
    def screen(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.raw.decode(errors="ignore"))

    def _read(self):
        assert select.select([self._descriptor], [], [], PATIENCE)[0], f"the command hangs:\n{self.screen}"
        try:
            data = os.read(self._descriptor, 65536)
        except OSError:
            return False
        self.raw += data
        return bool(data)


def wait_until(condition):
    """For what another process does, which no signal announces."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@pytest.fixture
def quoral(tmp_path, capsys, monkeypatch):
    shutil.copy(Path(__file__).with_name("sample_flows.py"), tmp_path / "flows.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("QUORAL_MODEL", "")  # So that what --model sets is undone.
    shell = Shell(capsys, monkeypatch)
    yield shell
    for process in shell.processes:
        process.kill()
        process.communicate()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
