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


COLLECTOR_AFTER = """
import atexit, gc

before = gc.get_threshold()
atexit.register(lambda: print(gc.isenabled(), gc.get_threshold() > before))
from quoral.cli.main import main

"""


@pytest.mark.parametrize(("call", "is_rarer"), [("main()", True), ("main(['runs', '--help'])", False)])
def test_the_command_collects_garbage_less_often_only_in_its_own_process(call, is_rarer):
    command = [sys.executable, "-c", COLLECTOR_AFTER + call, "runs", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ended.stdout.splitlines()[-1] == f"True {is_rarer}"
