"""`quoral serve` ends like any Python program."""

import signal
import subprocess
import sys
from pathlib import Path

FLOW = """
from quoral import Workflow, action, start

log = open("log.txt", "w")
log.write("kept")


@action
def same(text: str) -> str:
    return text


echo = Workflow("echo", start(str).to(same).finish(str))
"""


def test_a_file_that_the_users_module_keeps_open_is_flushed(tmp_path):
    (tmp_path / "flow.py").write_text(FLOW)
    command = [Path(sys.executable).with_name("quoral"), "serve", "flow.py", "--port", "0", "--store", "memory"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        server.send_signal(signal.SIGTERM)
    assert (server.returncode, (tmp_path / "log.txt").read_text()) == (0, "kept")
