import asyncio
import json
import random
from xml.etree import ElementTree

import pytest

from quoral import Agent, App, Workflow, seconds, start
from quoral.cli.main import main
from quoral.core.joins import JoinVote
from quoral.rules.keys import vote_key
from quoral.testing import Reply, ScriptedModel, VirtualClock
from quoral.tuning.answer_files import key_of
from quoral.tuning.answers import Sample
from quoral.tuning.gold import GoldFile
from quoral.tuning.panels import Panel
from quoral.tuning.replay import Replayed, Replayer
from quoral.tuning.transitions import Transitions


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUORAL_STORE", raising=False)

    def run(*arguments, text=None):
        if text is not None:
            (tmp_path / "answers.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
            arguments = ("answers.jsonl", *arguments)
        code = 0
        try:
            main(["tune", "--draws", "5", *arguments])
        except SystemExit as stop:
            code = stop.code or 0
        return code, *capsys.readouterr()

    return run


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def noisy(questions=40, **extra):
    chance = random.Random(0)
    return [{"answers": chance.choices("aaabc", k=21), **extra} for _ in range(questions)]


def scores(output):
    return {score["rule"]: score for score in json.loads(output)["scores"]}


def test_the_replay_charges_the_calls_that_start_and_times_them_in_parallel():
    listed = [("x", 1), ("y", 5), ("x", 2), ("x", 1), ("x", 9)]
    draw = {"a": [Sample(key, usd=0.5, seconds=time) for key, time in listed]}

    def replay(*threshold):
        return Replayer("usd", "seconds", 1, 0).launch(Transitions(Panel(("a",) * 5, threshold).join, "aaaaa"), draw)

    assert replay("agree", 5) == Replayed("x", 5, 2.5, 9)
    assert replay("agree", 2) == Replayed("x", 3, 1.5, 7)
    assert replay("lead", 2) == Replayed("x", 4, 2, 7)


def test_it_recommends_the_cheapest_rule_within_the_loss(tune):
    recommended = []
    for loss in (0, 5, 100):
        _, output, _ = tune("--json", "--loss", str(loss), text=lines(noisy(gold="a")))
        best = min((score for score in scores(output).values() if score["loss"] <= loss), key=lambda s: s["cost"])
        recommended.append(best)
        assert json.loads(output)["recommended"] == f".join_vote({best['rule']}, or_plurality=True)"
    assert recommended[0]["calls"] > recommended[1]["calls"] > recommended[2]["calls"] == 1


def test_it_prints_a_table_and_a_line_to_paste_and_plots_every_rule(tune, tmp_path):
    code, output, notes = tune(text=lines(noisy(gold="a")))
    assert code == 0
    assert "no other weights, deadline or max_concurrency" in notes
    assert all(word in output for word in ("calls", "cost", "latency", "accuracy", "full vote of 21", "lead=3"))
    assert output.splitlines()[-1].strip().startswith(".join_vote(")
    image = ElementTree.parse(tmp_path / "quoral-tune.svg").getroot()
    assert (
        len(image.findall("{*}circle"))
        == len([line for line in output.splitlines() if "+/-" in line and "loss of" not in line]) + 1
    )  # The legend has one.


def test_without_gold_it_measures_agreement_with_the_full_vote(tune):
    _, output, _ = tune("--json", text=lines(noisy()))
    assert not json.loads(output)["has_gold"]
    assert scores(output)["agree=1"]["accuracy"] < scores(output)["agree=21"]["accuracy"] == 100


@pytest.mark.parametrize(
    ("answer", "units"),
    [
        (7, ["calls", None]),
        (["7", 120], ["tokens", "tokens"]),
        ({"answer": 7.0, "usd": 0.01, "tokens": 120, "seconds": 2}, ["usd", "seconds"]),
    ],
)
def test_cost_and_latency_use_the_best_unit_recorded(tune, answer, units):
    report = json.loads(tune("--json", text=lines([{"answers": [answer] * 3, "gold": "7"}]))[1])
    assert [report["cost_unit"], report["latency_unit"]] == units
    assert {score["accuracy"] for score in report["scores"]} == {100}


def test_null_and_blank_answers_abstain(tune):
    _, output, _ = tune("--json", text=lines([{"all_answers": [None, None, "", " ", "a"], "gold_answer": "a"}]))
    assert {score["accuracy"] for score in scores(output).values()} == {100}


def test_a_byte_order_mark_and_blank_windows_lines_change_nothing(tune):
    text = lines(noisy(3))
    assert tune(text="\ufeff" + text.replace("\n", "\r\n\r\n")) == tune(text=text)


def test_questions_with_too_few_answers_are_left_out_and_counted(tune):
    _, output, notes = tune(text=lines([*noisy(2), {"answers": ["a"]}]))
    assert output.startswith("2 questions")
    assert "Left out 1 of 3" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"answers": ["a"]}\n{"answers": ', "line 2: each line must hold one JSON object"),
        ('["a"]', "line 1: each line must hold one JSON object"),
        ('{"votes": ["a"]}', 'needs a list of "answers"'),
        ('{"answers": [["a", "b"]]}', "tokens must be a number"),
        ('{"answers": [{"label": "a"}]}', 'needs "answer"'),
        ('{"answers": [null]}', "every recorded answer abstains"),
        ('{"answers": ["a"], "gold": "a"}\n\n{"answers": ["a"]}', "line 3: it has no gold answer"),
        ('{"answers": ["a"]}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tune, text, message):
    code, output, error = tune(text=text)
    assert (code, output) == (2, "")
    assert message in error


def test_the_plot_never_replaces_a_file_of_another_kind(tune, tmp_path):
    text = lines(noisy(1))
    assert tune("--svg", "answers.jsonl", text=text)[0] == 2
    assert (tmp_path / "answers.jsonl").read_text() == text


def record(name, **options):
    solver = Agent("solver", input=int, output=str, instructions="Answer.")
    workflow = Workflow(name, start(int).parallel(solver.times(5)).join_vote(**options).finish(str))

    def reply(request):
        copy = request.step.copy_number
        return Reply("no" if copy == 5 else "yes", delay=seconds(copy), input_tokens=1000, output_tokens=0)

    async def run():
        async with App(model=ScriptedModel({solver: reply}), clock=VirtualClock(autojump=True)) as app:
            for number in range(3):
                await app.execute(workflow, number, id=f"{name}:{number}")

    asyncio.run(run())


def test_it_replays_the_stored_votes_that_ran_every_branch(tune, tmp_path):
    record("early")
    assert "quoral record" in tune()[2]
    record("full", launch="all", losers="finish")
    full = scores(tune("--json")[1])["agree=5"]
    assert (full["calls"], full["cost"], full["latency"]) == (5, pytest.approx(0.005), pytest.approx(5))

    (tmp_path / "gold.jsonl").write_text(lines([{"id": "full:0", "gold": "yes"}, {"id": "full:1", "gold": "no"}]))
    assert scores(tune("--json", "--gold", "gold.jsonl")[1])["agree=5"]["accuracy"] == 50


def test_it_asks_which_of_several_stored_votes_is_meant(tune):
    for name in ("one", "two"):
        record(name, agree=5, or_plurality=True)
    assert "--workflow 'two'" in tune()[2]
    assert json.loads(tune("--json", "--workflow", "two")[1])["questions"] == 3


@pytest.mark.parametrize(
    ("answer", "gold"), [("\n\nA", "A"), ("billing", "Billing"), (2.5, "2,5"), (True, "TRUE"), (["a", 1], '["a",1.0]')]
)
def test_a_label_matches_the_answer_that_it_spells(tune, answer, gold):
    _, output, _ = tune("--json", text=lines([{"answers": [{"answer": answer}] * 3, "gold": gold}]))
    assert {score["accuracy"] for score in scores(output).values()} == {100}


def test_a_label_keeps_its_case_where_the_answers_tell_cases_apart(tune):
    rows = [{"answers": ["CO"], "gold": "Co"}, {"answers": ["Co"], "gold": "Co"}]
    assert scores(tune("--json", text=lines(rows))[1])["agree=1"]["accuracy"] == 50


@pytest.mark.parametrize(
    ("answers", "cause"),
    [("aab", "the full vote is right on no question"), ("aaa", 'never match the recorded ones: the gold has "b"')],
)
def test_no_rule_is_recommended_from_no_accuracy(tune, tmp_path, answers, cause):
    code, output, error = tune(text=lines([{"answers": list(answers), "gold": "b"}]))
    assert (code, output) == (2, "") and cause in error and not (tmp_path / "quoral-tune.svg").exists()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Round one\n\nQuestion;Answer 1;Answer 2;Answer 3;Gold\nq;a;b;a;a\nr;b;;b;a\n"),
        ("a.tsv", 'answers\tgold\n["a","b","a"]\ta\n["b",null,"b"]\ta\n'),
        ("a.json", '[{"answers": ["a","b","a"], "gold": "a"},\n{"answers": ["b",null,"b"], "gold": "a"}]'),
    ],
)
def test_every_kind_of_table_gives_the_same_figures(tune, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    rows = [{"answers": ["a", "b", "a"], "gold": "a"}, {"answers": ["b", None, "b"], "gold": "a"}]
    assert scores(tune(name, "--json")[1]) == scores(tune("--json", text=lines(rows))[1])


def test_gold_in_a_sheet_names_an_execution_or_its_key_and_may_be_incomplete(tune, tmp_path):
    record("full", launch="all", losers="finish")
    (tmp_path / "gold.csv").write_text("\ufeffID;Gold\nfull:0;Yes \n1;no\n2;\n", encoding="utf-8")
    output = tune("--json", "--gold", "gold.csv")[1]
    assert (json.loads(output)["questions"], scores(output)["agree=5"]["accuracy"]) == (2, 50)


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_answer_abstains_live_and_in_a_file_unless_a_key_function_gave_it(blank):
    assert vote_key(JoinVote(), blank)[1] is None and key_of(blank) is None
    assert vote_key(JoinVote(key=str), blank)[1] == '""'


def test_no_rule_is_recommended_when_most_labels_match_nothing(tune):
    rows = [{"answers": ["positive"] * 3, "gold": gold} for gold in ["pos"] * 9 + ["positive"]]
    code, out, err = tune(text=lines(rows))
    assert (code, out) == (2, "") and "9 of 10 gold answers never match" in err


def test_a_label_matches_a_number_with_other_trailing_zeros(tune, tmp_path):
    (tmp_path / "a.csv").write_text("answer_1;answer_2;gold\n1,5;1,5;1,50\n7;7;7,0\n")
    assert json.loads(tune("a.csv", "--json")[1])["scores"][0]["accuracy"] == 100


def test_a_label_on_an_invalid_row_is_left_out_with_a_note(tmp_path):
    (tmp_path / "out.csv").write_text("status,execution_id,Gold\nfinished,b:1,yes\ninvalid,,no\n")
    notes = []
    assert (
        GoldFile(tmp_path / "out.csv", notes.append).labels({"b:1": 1}) == {"b:1": '"yes"'}
        and "row 3 is left out" in notes[0]
    )
