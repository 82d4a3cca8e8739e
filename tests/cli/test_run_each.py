import json
import signal
from pathlib import Path

import pytest

from tests.cli.commands import PATIENCE, wait_until
from tests.cli.commands import quoral as quoral

EACH = ("run", "flows.py:echo", "--each", "in.jsonl")
TO_FILE = (*EACH, "--output", "out.jsonl")


def write(*texts):
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def written():
    rows = map(json.loads, Path("out.jsonl").read_text(encoding="utf-8").splitlines())
    return sorted((row["line"], row["output"]) for row in rows)


def test_each_line_gets_one_row_and_equal_lines_get_their_own(quoral):
    write("a", "b", "a")

    ran = quoral(*EACH)

    assert ran.code == 0 and "3 finished" in ran.err
    assert sorted((row["line"], row["input"]["text"], row["output"]) for row in ran.rows) == [
        (1, "a", "A"),
        (2, "b", "B"),
        (3, "a", "A"),
    ]
    assert len(quoral(*EACH).rows) == 3 and len(quoral.calls()) == 3


def test_a_bad_line_is_reported_with_its_number_and_the_rest_run(quoral):
    Path("in.jsonl").write_bytes(
        b'{"text": "a"}\n{oops\n\n{"text": 4}\n{"text": "\xe9"}\n'
        + b"[" * 99_999
        + b'\n{"text": "b"}\n{"text": "c", "x": NaN}'
    )

    ran = quoral(*TO_FILE)

    assert (ran.code, written()) == (1, [(1, "A"), (7, "B")])
    for report in (
        "line 2: not JSON",
        "line 4: the input does not fit",
        "line 5: not UTF-8",
        "line 6: ",
        "line 8: a number",
        "5 invalid",
    ):
        assert report in ran.err


def test_a_file_saved_another_way_gives_the_same_results_and_runs_nothing_twice(quoral):
    write("é", "line\u2028break")
    quoral(*TO_FILE)
    Path("in.jsonl").write_bytes('\ufeff\r\n{ "text":"é" }\r\n  \r\n{"text": "line\u2028break"}'.encode())

    ran = quoral(*TO_FILE)

    assert (ran.code, Path("out.jsonl").read_bytes().count(b"\n")) == (0, 2)
    assert {(row["line"], row["output"]) for row in map(json.loads, Path("out.jsonl").read_bytes().splitlines())} == {
        (2, "É"),
        (4, "LINE\u2028BREAK"),
    }
    assert Path("calls.txt").read_bytes().count(b"\n") == 2 and "2 rows came from an earlier run" in ran.err


def test_after_an_edit_only_new_lines_run_and_every_row_matches_its_line(quoral):
    write("a", "b", "c")
    quoral(*TO_FILE)
    write("new", "c", "a", "b2")

    ran = quoral(*TO_FILE)

    assert written() == [(1, "NEW"), (2, "C"), (3, "A"), (4, "B2")]
    assert sorted(quoral.calls()) == ["a", "b", "b2", "c", "new"] and "1 row left out.jsonl" in ran.err


def test_after_kill_9_and_a_torn_row_a_rerun_completes_the_file_without_duplicates(quoral):
    write("a", "hang", "b", "c")
    process = quoral.spawn(*TO_FILE)
    wait_until(lambda: Path("hanging").exists() and Path("out.jsonl").read_bytes().count(b"\n") == 3)
    process.kill()
    process.wait()
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-30])
    Path("fixed").touch()

    assert quoral(*TO_FILE).code == 0
    assert written() == [(1, "A"), (2, "HANG"), (3, "B"), (4, "C")]
    assert sorted(quoral.calls()) == ["a", "b", "c", "hang", "hang"]


@pytest.mark.parametrize("is_rerun", [False, True])
def test_a_second_run_cannot_write_the_same_output_file(quoral, is_rerun):
    write("a")
    if is_rerun:
        quoral(*TO_FILE)
    write("a", "hang")
    quoral.spawn(*TO_FILE)
    wait_until(lambda: Path("hanging").exists() and Path("out.jsonl").read_bytes().count(b"\n") == 1)

    second = quoral.spawn(*TO_FILE)

    assert "another run is writing out.jsonl" in second.communicate(timeout=PATIENCE)[1]
    assert (second.returncode, written()) == (2, [(1, "A")])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "command", [EACH, (*EACH, "--output", "/dev/full"), ("run", "flows.py:echo", "--input", '{"text": "a"}')]
)
def test_a_result_that_meets_a_full_disk_names_the_command_that_continues(quoral, command):
    write("a")
    with Path("/dev/full").open("w") as full:
        process = quoral.spawn(*command, stdout=full)

    said = process.communicate(timeout=PATIENCE)[1]

    assert "No space left on device; nothing is lost, continue with: quoral run" in said
    assert process.returncode != 0 and "Traceback" not in said


def test_a_failed_row_stays_single_until_a_retry_replaces_it(quoral):
    write("a", "bad")
    first, second = quoral(*TO_FILE), quoral(*TO_FILE)
    assert (first.code, second.code, written()) == (1, 1, [(1, "A"), (2, None)])
    assert "line 2: shout failed" in first.err and "--retry" in first.err
    Path("fixed").touch()

    assert quoral(*TO_FILE, "--retry").code == 0
    assert written() == [(1, "A"), (2, "BAD")] and sorted(quoral.calls()) == ["a", "bad", "bad"]


@pytest.mark.parametrize("content", ["my notes", '{"text": "a"}\n', '{"line": 1, "id": "x:1", "status": "finished"}\n'])
def test_an_output_file_that_holds_anything_else_is_left_alone(quoral, content):
    write("a")
    Path("out.jsonl").write_text(content)

    assert quoral(*TO_FILE).code == 2
    assert Path("out.jsonl").read_text() == content and not quoral.calls()


def test_a_utf16_file_is_refused_with_the_cause(quoral):
    Path("in.jsonl").write_text('{"text": "a"}\n', encoding="utf-16")

    ran = quoral(*EACH)

    assert ran.code == 2 and "save it as UTF-8" in ran.err


def test_a_json_array_has_the_same_rows_as_its_lines(quoral):
    write("a", "b")
    quoral(*TO_FILE)
    Path("in.jsonl").write_text('[\n  {"text": "b"},\n  {"text": "a"}\n]')

    assert quoral(*TO_FILE).code == 0
    assert written() == [(1, "B"), (2, "A")] and len(quoral.calls()) == 2


def test_one_budget_covers_the_whole_file(quoral):
    write("a", "b", "c")

    ran = quoral("run", "flows.py:panel", "--each", "in.jsonl", "--max-calls", "4", "--max-concurrency", "1")

    assert [row["status"] for row in ran.rows] == ["finished", "failed", "failed"]
    assert "with a larger budget" in ran.err


def test_the_command_that_continues_keeps_the_budget_the_pace_and_the_retry(quoral):
    write("hang")
    limits = "--max-concurrency 1 --max-usd 0.25 --max-tokens 900 --max-calls 0 --retry"
    process = quoral.spawn(*TO_FILE, *limits.split())
    wait_until(Path("hanging").exists)
    process.send_signal(signal.SIGINT)

    assert f"continue with: quoral {' '.join(TO_FILE)} {limits}\n" in process.communicate(timeout=PATIENCE)[1]


def test_a_terminal_shows_progress(quoral):
    write("a", "hang")
    terminal = quoral.on_terminal(*TO_FILE)

    terminal.expect("1/2")
    terminal.process.terminate()

    assert "continue with: quoral run flows.py:echo --each in.jsonl --output out.jsonl" in terminal.finish().err
