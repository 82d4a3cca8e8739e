import shlex
import signal
from pathlib import Path

import pytest

from tests.cli.commands import PATIENCE, wait_until
from tests.cli.commands import quoral as quoral
from tests.support.servers import Postgres, shared

pytestmark = pytest.mark.fleet


@pytest.fixture
def server():
    return shared(Postgres)


def test_the_commands_work_on_postgres_and_never_show_the_password(quoral, server):
    address = server.fresh_address()

    def run(*arguments, code=0):
        ran = quoral(*arguments, "--store", address)
        assert ran.code == code, ran.err
        assert server.password not in ran.out + ran.err
        return ran

    for id in ("kept", "dropped"):
        run("run", "flows.py:approval", "--id", id, "-i", '{"text": "a"}', code=3)
    run("answer", run("pauses", "kept", "--json").json[0]["id"], '{"approved": true}')
    assert run("run", "flows.py:approval", "--id", "kept").json["approved"]
    assert run("runs", "export", "kept").json["status"] == "finished"
    run("runs", "cancel", "dropped")
    assert "cancelled" in run("runs", "show", "dropped").out
    run("runs", "retry", "dropped")
    run("runs", "prune", "--older-than", "0s")
    assert [row["id"] for row in run("runs", "list", "--json").json] == ["dropped"]


def test_the_command_that_continues_leaves_the_password_to_the_environment(quoral, server, monkeypatch):
    address = f"{server.fresh_address()}&sslmode=disable"
    process = quoral.spawn("run", "flows.py:echo", "-i", '{"text": "hang"}', "--store", address)
    wait_until(Path("hanging").exists)
    process.send_signal(signal.SIGINT)
    printed = process.communicate(timeout=PATIENCE)[1]
    Path("fixed").touch()
    monkeypatch.setenv("PGPASSWORD", server.password)

    assert server.password not in printed and "sslmode=disable" in printed
    assert quoral(*shlex.split(printed.partition("continue with: quoral ")[2])).json == "HANG"


@pytest.mark.parametrize("command", ["runs list", "runs cancel x", "pauses", "answer x y", "tune"])
def test_a_mistyped_schema_is_refused_and_not_created(quoral, server, command):
    address = server.fresh_address()

    for _ in range(2):
        ran = quoral(*command.split(), "--store", address)
        assert ran.code == 2 and "there is no store at" in ran.err
