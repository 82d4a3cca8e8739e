import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from quoral.cli.main import main
from tests.studio.samples import confirm


@contextmanager
def started(address):
    command = [Path(sys.executable).with_name("quoral"), "studio", "--port", "0", "--store", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["studio", *arguments])
    assert stopped.value.code == 2
    return capsys.readouterr().err


async def test_it_prints_a_loopback_address_with_a_new_token_and_stops_quietly(address, run):
    await run(confirm, "Go?", id="stored-one")
    with started(address) as (process, home), started(address) as (_, other):
        token = home.split("/")[3]
        assert home.startswith("http://127.0.0.1:")
        assert len(token) >= 32
        assert token not in other
        assert "stored-one" in httpx2.get(home, trust_env=False, timeout=60).text
        process.send_signal(signal.SIGINT)
        log = process.communicate()[1]
    assert (process.returncode, log) == (0, f"serving {address} until Ctrl-C, at:\n")


def test_a_taken_port_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is taken" in refusal(capsys, "--port", str(port), "--store", "memory")


def test_a_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "the studio needs uvicorn: install Quoral with its extra 'studio'" in refusal(capsys)


def test_a_missing_store_is_not_created(capsys, address, tmp_path):
    assert "there is no store" in refusal(capsys, "--port", "0", "--store", address)
    assert list(tmp_path.iterdir()) == []
