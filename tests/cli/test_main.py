import subprocess
import sys

import pytest

INTERRUPT_AT_IMPORT = """
import signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda name, args: name == "import" and args[0] == sys.argv[1] and signal.raise_signal(signal.SIGINT))
from quoral.cli.main import main

main(["runs", "list"])
"""


@pytest.mark.parametrize("module", ["typer", "msgspec", "quoral.cli.stores"])
def test_ctrl_c_during_the_first_imports_ends_quietly(module, tmp_path):
    command = [sys.executable, "-c", INTERRUPT_AT_IMPORT, module]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (130, "")
