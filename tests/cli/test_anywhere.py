import signal
import stat
import subprocess
import sys
from pathlib import Path

from tests.cli.commands import PATIENCE
from tests.cli.commands import quoral as quoral

FLOWS = """
from quoral import Workflow, action, start

def look_up(name):
    return {}[name]

@action
def find(name: str) -> str:
    return look_up(name)

@action
def guess(name: str) -> str:
    return name

strict = Workflow("strict", start(str).to(find).finish(str))
lenient = Workflow("lenient", start(str).parallel(find.times(2), guess).join(failures="skip").finish(list[str]))
"""
WITHOUT_POSIX = """
import asyncio, sys
def missing(*_):
    raise NotImplementedError
asyncio.SelectorEventLoop.add_signal_handler = missing
sys.modules["fcntl"] = None
from quoral.cli.main import main
main()
"""


def test_a_failure_shows_the_users_frames_in_run_and_show(quoral):
    Path("finding.py").write_text(FLOWS)
    ran = quoral("run", "finding.py:strict", "--input", '"x"', "--id", "strict")
    quoral("run", "finding.py:lenient", "--input", '"x"', "--id", "lenient")
    for text in (ran.err, quoral("runs", "show", "strict").out, quoral("runs", "show", "lenient").out):
        assert [line.rpartition(" ")[2] for line in text.splitlines() if "File " in line] == ["find", "look_up"]
        assert "return {}[name]\nKeyError: 'x'" in text


def test_an_export_is_for_its_owner_alone_also_where_it_replaces_a_file(quoral):
    Path("finding.py").write_text(FLOWS)
    quoral("run", "finding.py:lenient", "--input", '"x"', "--id", "one")
    Path("old.html").touch(0o644)
    for name in ("new.json", "old.html"):
        assert quoral("runs", "export", "one", "-o", name, "--force").code == 0
        assert stat.S_IMODE(Path(name).stat().st_mode) == 0o600


def test_run_and_worker_need_no_call_that_only_posix_has(quoral):
    Path("finding.py").write_text(FLOWS)
    command = [sys.executable, "-c", WITHOUT_POSIX]
    ran = subprocess.run([*command, "run", "finding.py:lenient", "--input", '"x"'], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, '["x"]\n'), ran.stderr
    Path("in.jsonl").write_text('"x"\n')
    each = subprocess.run(
        [*command, "run", "finding.py:lenient", "--each", "in.jsonl", "--output", "out.jsonl"], capture_output=True
    )
    assert each.returncode == 0, each.stderr
    quoral.processes.append(worker := subprocess.Popen([*command, "worker", "finding.py"], stderr=subprocess.PIPE))
    assert worker.stderr.readline().startswith(b"serving")
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(PATIENCE) == 0
