import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import pytest

from quoral import Agent, InputError, Workflow, start
from quoral.cli.tune_report import print_report
from quoral.core.errors import UsageError
from quoral.tuning import Panel, plot, tune
from quoral.tuning.answer_files import questions_of
from quoral.tuning.replay import Replayer
from tests.tuning.synthetic import rows

STEPS = {"small": (0.75, 10), "medium": (0.8, 30), "large": (0.85, 400)}


def on_new_questions(panel, new):
    questions = questions_of(new)
    [row] = Replayer("tokens", None, 1, 0).run(questions, [[panel] * len(questions)])
    return 100 * fmean(means.right for means in row), fmean(means.cost for means in row)


@pytest.fixture(scope="module")
def tuned():
    return tune(rows(300, STEPS, copies=5), draws=2)


def test_cheap_steps_replace_a_dear_one_without_losing_accuracy_on_new_questions(tuned):
    new = rows(3000, STEPS, copies=5, seed=1)
    accuracy, cost = on_new_questions(tuned.panel, new)
    best_accuracy, best_cost = on_new_questions(Panel(("large",) * 5, ("agree", 5)), new)
    assert accuracy >= best_accuracy - 0.5 and cost < best_cost / 10
    assert tuned.held_out.interval[0] <= accuracy <= tuned.held_out.accuracy + 3
    assert cost == pytest.approx(tuned.held_out.cost, rel=0.15)
    assert all(tuned.panel.branches.count(step) <= 5 for step in STEPS)


def test_the_plot_has_the_frontier_and_each_step(tuned):
    image = ElementTree.fromstring(plot(tuned))
    names = {text.text for text in image.findall("{*}text")}
    assert {*(f"one call of {step}" for step in STEPS), "vote of large x5", "recommended"} <= names
    assert len({score.panel for score in tuned.scores[1:]}) == len(tuned.scores) - 1
    assert len(image.findall("{*}circle[@r='6']")) == 2  # The legend has one.
    assert len(image.find("{*}polyline").get("points").split()) > 3


def test_the_figures_do_not_flatter_the_luckiest_of_many_coin_flips():
    coins = {f"coin{number}": (0.5, 1) for number in range(10)}
    found = [tune(rows(40, coins, seed=seed, wrong="b"), max_cost=3) for seed in range(6)]
    assert fmean(max(score.accuracy for score in one.scores if score.role == "single") for one in found) > 60
    assert fmean(one.held_out.accuracy for one in found) < 56


def test_a_larger_cost_buys_accuracy_and_is_kept_to():
    data = rows(150, STEPS, copies=3)
    low, high = (tune(data, max_cost=cost, draws=2) for cost in (12, 90))
    assert low.held_out.cost <= 12 < high.held_out.cost <= 90
    assert high.held_out.accuracy > low.held_out.accuracy + 10
    with pytest.raises(InputError, match="the cheapest is one call of small, at 10"):
        tune(data, max_cost=9, draws=1)


def test_dollars_decide_where_every_answer_has_them():
    answers = {
        "wordy": [{"answer": "a", "tokens": 900, "usd": 0.001}],
        "dear": [{"answer": "a", "tokens": 9, "usd": 1}],
    }
    found = tune([{"answers": answers, "gold": "a"}] * 20)
    assert (found.cost_unit, found.panel.branches) == ("usd", ("wordy",))


def test_one_missing_price_does_not_change_the_goal_to_tokens():
    def row(**price):
        wordy, dear = {"answer": "a", "tokens": 900, **price}, {"answer": "a", "tokens": 9, "usd": 1}
        return {"answers": {"wordy": [wordy], "dear": [dear]}, "gold": "a"}

    notes = []
    found = tune([row(), *[row(usd=0.001)] * 20], warn=notes.append)
    assert (found.cost_unit, found.panel.branches, found.held_out.cost) == ("usd", ("wordy",), pytest.approx(0.001))
    assert tune([row()] * 20, warn=notes.append).cost_unit == "tokens"
    assert "missing from 1 of" in notes[0] and "no answer of 'wordy'" in notes[1]


def test_the_report_gives_the_cost_of_the_printed_panel_and_names_the_reference(tuned, capsys):
    [own] = (score for score in tuned.scores if score.name == str(tuned.panel) and score.cost == tuned.held_out.cost)
    print_report(tuned)
    out = capsys.readouterr().out
    assert f"for {own.cost:,.0f} tokens, {tuned.scores[0].cost / own.cost:.1f}x less" in out
    assert f"is the row '{tuned.scores[0].panel}'" in out


def test_without_labels_it_aims_at_the_full_panel():
    steps = {"x": (0.7, 1), "y": (0.7, 2), "z": (0.7, 3)}
    found = tune([{"answers": row["answers"]} for row in rows(200, steps, wrong="b")])
    assert (found.measure, found.scores[0].name, found.held_out.accuracy) == ("agreement", "full panel", 100)
    assert found.held_out.calls < 3


def test_a_step_is_listed_no_more_often_than_it_answered_and_a_rare_one_not_at_all():
    data, notes = rows(60, STEPS, copies=3), []
    for number, row in enumerate(data):
        del row["answers"]["small"][1:]
        if number > 5:
            del row["answers"]["large"]
    found = tune(data, draws=1, width=3, warn=notes.append)
    assert found.panel.branches.count("small") <= 1 and "large" not in found.panel.branches
    assert len(found.panel.branches) <= 3
    assert notes == ["Left out 'large', which answered only 6 of 60 questions."]


def test_the_printed_flow_builds_whatever_the_steps_are_called():
    panel = Panel(("gpt-4.1", "gpt-4.1", "gpt 4.1", "class", "4o"), ("lead", 2.5), (("class", 1.5),))
    steps = {name: Agent(name, input=str) for name in ("gpt_4_1", "gpt_4_1_", "class_", "step_4o")}
    path = eval(f"start(str){panel.parallel_line}{panel.join_line}", {"start": start, **steps})
    [launch, _] = Workflow("pasted", path.finish(str)).plan.starts[0].nodes
    assert (len(launch.layout.kinds), launch.join.lead, launch.join.weights) == (5, 2.5, (("class_", 1.5),))


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ([{"answers": {"x": "a"}}], {}, "row 1: .* to a list"),
        ([{"answers": {"x": ["a"]}}, {"answers": ["a"]}], {}, "row 2: its answers are one list"),
        (rows(1, STEPS), {}, "at least 2 questions"),
        (rows(5, STEPS), {"loss": 1, "max_cost": 1}, "give one"),
        (rows(5, STEPS), {"max_error": 15}, "such as 0.05"),
        (rows(5, STEPS), {"max_cost": float("nan")}, "above 0"),
        ([{"answers": {"x": ["a"]}}] * 50, {"max_error": 0.1}, "needs labels"),
    ],
)
def test_what_cannot_be_tuned_is_refused_with_its_cause(data, options, cause):
    with pytest.raises(UsageError, match=cause):
        tune(data, **options)


@pytest.mark.parametrize("options", [[], ["--max-error", "0.2"]])
def test_the_engine_does_what_tune_replayed(tmp_path, options):
    file, script = tmp_path / "answers.jsonl", Path(__file__).parents[2] / "benchmarks" / "panels.py"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows(160, STEPS)))
    done = subprocess.run([sys.executable, script, file, "--splits", "2", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Panel, in the engine" in done.stdout
