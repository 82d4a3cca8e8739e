import math
from itertools import product

import pytest

from quoral.cli.tune_report import print_report
from quoral.tuning import plot, tune
from quoral.tuning.answers import Sample
from quoral.tuning.replay import Replayer
from quoral.tuning.statistics import binomial_tail, paired_interval
from quoral.tuning.transitions import Transitions
from tests.tuning.synthetic import rows


def true_error(panel, steps, hard):
    """Exactly, over every combination of right and wrong answers."""
    decided = wrong = hard
    for keys in product("ab", repeat=len(steps)):
        said = dict(zip(steps, keys, strict=True))
        chance = (1 - hard) * math.prod(steps[s][0] if key == "a" else 1 - steps[s][0] for s, key in said.items())
        draw = {step: [Sample(key)] for step, key in said.items()}
        winner = Replayer("calls", None, 1, 0).launch(Transitions(panel.join, panel.branches), draw).winner
        decided, wrong = decided + chance * (winner is not None), wrong + chance * (winner == "b")
    return wrong / decided


@pytest.mark.parametrize(("accuracy", "hard"), [(0.99, 0.151), (0.8, 0.06)], ids=["all just too bad", "some good"])
def test_the_guarantee_fails_no_more_often_than_stated(accuracy, hard):
    steps, trials = {f"judge{number}": (accuracy, 1) for number in range(4)}, 100
    found = [tune(rows(120, steps, seed=seed, wrong="b", hard=hard), max_error=0.15).panel for seed in range(trials)]
    errors = [true_error(panel, steps, hard) for panel in found if panel]
    assert errors
    assert sum(error > 0.15 for error in errors) <= 0.1 * trials


def test_a_jury_decides_most_questions_at_an_error_that_no_judge_meets_alone():
    steps = {f"judge{number}": (0.85, 1) for number in range(5)}
    found = tune(rows(600, steps, wrong="b"), max_error=0.08)
    assert "or_plurality" not in found.panel.join_vote
    assert found.held_out.decided > 80 and true_error(found.panel, steps, 0) < 0.08


def test_the_labels_that_it_asks_for_are_enough():
    steps = {"x": (0.97, 1), "y": (0.97, 1)}
    few = tune(rows(25, steps), max_error=0.05)
    assert few.panel is None and few.to_json()["panel"] is None and 20 < few.more_labels < 300
    assert tune(rows(25 + few.more_labels, steps), max_error=0.05).panel is not None


def test_no_labels_are_asked_for_where_none_would_help():
    found = tune(rows(200, {"x": (1, 1), "y": (1, 1)}, hard=0.4), max_error=0.05)
    assert (found.panel, found.more_labels) == (None, None)


def test_questions_that_a_step_did_not_answer_still_test_the_other_steps():
    hard, easy = {"small": ["b"], "large": []}, {"small": ["a"], "large": ["a"]}
    data, notes = [{"gold": "a", "answers": hard if at % 20 < 7 else easy} for at in range(400)], []
    found = tune(data, max_error=0.05, warn=notes.append)
    assert (found.questions, found.panel) == (400, None) and "Left out 'large'" in notes[0]
    accuracy = {score.name: score.accuracy for score in tune(data, warn=notes.append).scores}
    assert accuracy["one call of small"] == accuracy["one call of large"] == pytest.approx(65)


def test_the_figures_of_a_jury_are_those_of_its_own_row():
    found = tune(rows(300, {f"judge{number}": (0.85, 1) for number in range(5)}, wrong="b"), max_error=0.08)
    [own] = (score for score in found.scores if score.panel == found.panel)
    assert (own.decided, own.accuracy, own.cost) == (
        found.held_out.decided,
        found.held_out.accuracy,
        found.held_out.cost,
    )
    assert "decides" in plot(found)


def test_labels_that_match_nothing_are_named_and_no_stronger_model_is_advised(capsys):
    labels, notes = ["n/a", "Office Supplies", "office-supplies", "office_supplies"] * 25, []
    data = [{"gold": gold, "answers": {"x": ["office_supplies"]}} for gold in labels]
    print_report(tune(data, max_error=0.1, warn=notes.append))
    out = capsys.readouterr().out
    assert "Check the labels first: 25 (25.0%)" in out and "stronger" not in out and "row 1; row 5" in notes[0]


@pytest.mark.parametrize("count", range(1, 41))
def test_equal_batches_get_a_verdict_one_time_in_twenty_at_most(count):
    intervals = [paired_interval([1] * up + [-1] * (count - up)) for up in range(count + 1)]
    assert sum(math.comb(count, up) for up, (low, high) in enumerate(intervals) if low > 0 or high < 0) <= 2**count / 20
    assert (intervals[0][1] < 0) == (count >= 6)


def test_the_binomial_tail_is_exact_and_survives_large_counts():
    assert binomial_tail(1, 4, 0.5) == pytest.approx(5 / 16)
    assert binomial_tail(0, 0, 0.1) == 1
    assert binomial_tail(10_000, 100_000, 0.1) == pytest.approx(0.5, abs=0.01)
