import asyncio
import json
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import PATIENCE, wait_until
from tests.cli.commands import quoral as quoral
from tests.cli.sample_flows import HOSTILE
from tests.support.model_server import ModelServer, Say

TICKET = '{"text": "héllo"}'
NEEDS_MODEL = """
from quoral import Agent, ProviderLimits, Workflow, start
ask = Workflow("ask", start(str).to(Agent("a", input=str, output=str, instructions="Answer.")).finish(str))
"""


def offered_command(text):
    return shlex.split(text[text.rindex("quoral run") :].splitlines()[0])[1:]


def test_only_the_output_goes_to_stdout_and_the_decision_time_and_cost_to_stderr(quoral):
    ran = quoral("run", "flows.py:panel", "--input", TICKET, "--id", "p")

    assert (ran.code, [score["score"] for score in ran.json]) == (0, [7, 8])
    assert "parallel: reached; 2 counted, 1 rejected, 1 cancelled" in ran.err
    assert "panel p: finished in" in ran.err and "~$" in ran.err and "4 calls" in ran.err


def test_model_text_cannot_drive_the_terminal_and_still_reads_back_whole(quoral):
    ran = quoral("run", "flows.py:panel", "--input", TICKET, "--id", "p")
    shown = quoral("runs", "show", "p")

    assert ran.json[0]["note"] == HOSTILE
    assert not {"\x1b", "\x9b", "\x07"} & set(ran.out + ran.err + shown.out)
    assert "[bold red]x[/]" in shown.out


@pytest.mark.parametrize("way", ["option", "file", "stdin", "dash"])
def test_the_input_comes_from_an_option_a_file_or_stdin(quoral, way):
    saved = b"\xef\xbb\xbf" + TICKET.encode() + b"\r\n"
    Path("in.json").write_bytes(saved)
    options = {"option": ["-i", TICKET], "file": ["-f", "in.json"], "stdin": [], "dash": ["-f", "-"]}[way]

    ran = quoral("run", "flows.py:echo", *options, stdin=saved)

    assert (ran.code, ran.out) == (0, '"HÉLLO"\n')
    assert "noise on standard output" in ran.err


def test_the_file_supplies_deps_and_is_told_when_the_run_is_over(quoral, monkeypatch):
    monkeypatch.setenv("SUFFIX", "!")

    assert quoral("run", "flows.py:echo", "-i", TICKET).json == "HÉLLO!"
    assert Path("closed").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope.py", "-i", "1"], "there is no file nope.py"),
        ([".", "-i", "1"], "is a folder"),
        (["flows.py", "-i", TICKET], "several workflows (echo, panel, approval)"),
        (["flows.py:ecko", "-i", TICKET], "no workflow 'ecko'; it has echo, panel, approval"),
        (["flows.py:echo", "-f", "nope.json"], "cannot read nope.json: No such file"),
        (["flows.py:echo", "-i", '{"text": 3}'], "text: Input should be a valid string"),
        (["flows.py:echo", "-i", "{text}"], "Invalid JSON"),
        (["flows.py:echo", "-i", TICKET, "--max-usd", "lots"], "--max-usd takes an amount"),
        (["flows.py:echo", "-i", TICKET, "--store", "mysql://x"], "store address must be"),
        (["flows.py:echo", "--retry"], "--retry needs the --id"),
        (["flows.py:echo", "--retry", "--id", "typo"], "no execution has the id 'typo'"),
        (["flows.py:echo"], 'needs an input (Ticket as {"text": …})'),
        (["asks.py", "-i", '"hi"', "--model", "openai:gpt-4o-mini"], "OPENAI_API_KEY"),
        (["asks.py", "-i", '"hi"', "--model", "nosuch:model"], "nosuch"),
        (["asks.py", "-i", '"hi"'], "--model"),
    ],
)
def test_a_mistake_gives_one_line_and_exit_code_2(quoral, arguments, message):
    Path("asks.py").write_text(NEEDS_MODEL)

    ran = quoral("run", *arguments)

    assert (ran.code, ran.out) == (2, "")
    assert ran.err.startswith("error: ") and ran.err.count("\n") == 1 and message in ran.err


async def test_the_model_option_replaces_the_files_script_with_a_real_server(quoral):
    quoral("init")
    async with ModelServer([Say('{"urgency": 1, "reason": "real"}')] * 2 + [Say(hangs=True)]) as server:
        process = quoral.spawn("run", "triage.py", "-i", TICKET, "--model", f"any@{server.url}")
        out, err = await asyncio.to_thread(process.communicate, timeout=PATIENCE)

    assert json.loads(out) == {"queue": "today", "reasons": ["real", "real"]}
    assert "scripted" not in err and "cost unknown" in err


def test_an_unreachable_server_gives_one_message_and_exit_code_1(quoral):
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{bound_but_deaf.getsockname()[1]}"
        Path("asks.py").write_text(f"{NEEDS_MODEL}app_options = {{'limits': {{{host!r}: ProviderLimits(attempts=1)}}}}")

        ran = quoral("run", "asks.py", "-i", '"hi"', "--model", f"m@http://{host}/v1")

    (message,) = [line for line in ran.err.splitlines() if line.startswith("error: ")]
    assert ran.code == 1 and host in message and "Traceback" not in ran.err


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1\ny = x / 0\n", "ZeroDivisionError"), ("x = 1\ndef f(:\n", "SyntaxError"), ("\nimport nosuch\n", "nosuch")],
)
def test_a_file_that_fails_to_import_shows_the_users_own_line(quoral, source, message):
    Path("broken.py").write_text(source)

    ran = quoral("run", "broken.py")

    assert ran.code == 2 and message in ran.err and "broken.py:2: " in ran.err
    assert ran.err.count("\n") == 2


def test_a_file_in_a_package_may_use_relative_imports(quoral):
    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("flows.py").rename("shop/steps.py")
    Path("shop/main.py").write_text("from .steps import app_options, echo")

    assert quoral("run", "shop/main.py", "-i", TICKET).json == "HÉLLO"


def test_a_failure_exits_1_and_offers_a_retry_that_works(quoral):
    failed = quoral("run", "flows.py:echo", "-i", '{"text": "bad"}', "--store", "sqlite:///my runs.db")
    Path("fixed").touch()

    assert (failed.code, failed.out) == (1, "") and "error: shout failed: ValueError: cannot shout" in failed.err
    assert quoral(*offered_command(failed.err)).json == "BAD"


def test_an_id_returns_its_result_again_and_refuses_another_input(quoral):
    quoral("run", "flows.py:echo", "-i", TICKET, "--id", "once")

    assert quoral("run", "flows.py:echo", "--id", "once").json == "HÉLLO"
    assert "another input" in quoral("run", "flows.py:echo", "--id", "once", stdin=b'{"text": "x"}').err
    assert quoral.calls() == ["héllo"]


def test_a_budget_stops_the_run_and_a_larger_one_continues_it(quoral):
    stopped = quoral("run", "flows.py:panel", "-i", TICKET, "--max-calls", "1", "--json")

    assert (stopped.code, stopped.json["error"]["type"]) == (1, "BudgetExceededError")
    assert stopped.json["spend"]["calls"] == 1
    assert quoral(*offered_command(stopped.err), "--max-calls", "9").code == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_work_and_prints_the_command_that_continues(quoral, number):
    process = quoral.spawn("run", "flows.py:echo", "-i", '{"text": "hang"}')
    wait_until(Path("hanging").exists)
    process.send_signal(number)
    err = process.communicate(timeout=PATIENCE)[1]
    Path("fixed").touch()

    assert process.returncode == 128 + number and "Traceback" not in err
    assert [run["status"] for run in quoral("runs", "list", "--json").json] == ["interrupted"]
    assert quoral(*offered_command(err)).json == "HANG"


def test_a_terminal_shows_the_branches_while_they_run(quoral):
    Path("flows.py").write_text(Path("flows.py").read_text().replace("min=2", "min=3"))
    terminal = quoral.on_terminal("run", "flows.py:panel", "-i", TICKET)

    terminal.expect("2 counted, 1 rejected, 1 running")
    terminal.process.send_signal(signal.SIGINT)

    assert terminal.finish().code == 130
    assert b"\x1b]0;owned" not in terminal.raw


def test_a_terminal_asks_a_question_field_by_field_and_again_after_a_slip(quoral):
    terminal = quoral.on_terminal("run", "flows.py:approval", "-i", TICKET, "--store", "memory")
    terminal.expect('"score": 5')
    for prompt, keys in [("approved (y/n)", "maybe"), ("approved", "y"), ("queue (now/later", ""), ("note", "42")]:
        terminal.expect(prompt)
        terminal.type(f"{keys}\n")

    assert terminal.finish().json == {"approved": True, "queue": "later", "note": "42"}


def test_a_question_may_be_left_for_later(quoral):
    terminal = quoral.on_terminal("run", "flows.py:approval", "-i", TICKET)
    terminal.expect("approved (y/n)")
    terminal.type("\x04")

    assert terminal.finish().code == 3
    assert [pause["name"] for pause in quoral("pauses", "--json").json] == ["sign_off"]


def test_init_writes_a_workflow_that_runs_and_a_test_that_passes(quoral):
    assert quoral("init", "new").code == 0
    ran = quoral("run", "new/triage.py", "-i", TICKET)
    tested = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd="new", capture_output=True, text=True)

    assert ran.json["queue"] == "now" and "scripted" in ran.err
    assert "2 passed" in tested.stdout


def test_init_never_overwrites(quoral):
    Path("test_triage.py").write_text("mine")

    assert quoral("init").code == 2
    assert Path("test_triage.py").read_text() == "mine" and not Path("triage.py").exists()


def test_help_lists_every_command(quoral):
    listed = quoral("--help").out.partition("Commands:")[2].splitlines()
    names = {line.split()[0] for line in listed if line.strip()}

    assert names == {
        "init",
        "run",
        "worker",
        "serve",
        "pauses",
        "answer",
        "spend",
        "check",
        "describe",
        "record",
        "tune",
        "compare",
        "studio",
        "runs",
        "generate",
    }
    assert quoral("--version").out.startswith("quoral 0.")


def test_a_light_command_loads_no_heavy_library(quoral):
    code = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
    code += "from quoral.cli.main import main; main(['runs', 'list'])"
    loaded = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    assert not {"pydantic_ai", "openai", "rich", "opentelemetry", "jsonschema", "starlette"} & set(loaded)
