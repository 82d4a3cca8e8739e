import math
from itertools import product

import pytest

from quoral.tuning import tune
from quoral.tuning.answers import Sample
from quoral.tuning.replay import Replayer
from quoral.tuning.statistics import binomial_tail
from tests.tuning.synthetic import rows


def true_error(panel, steps, hard):
    """Exactly, over every combination of right and wrong answers."""
    decided = wrong = hard
    for keys in product("ab", repeat=len(steps)):
        said = dict(zip(steps, keys, strict=True))
        chance = (1 - hard) * math.prod(steps[s][0] if key == "a" else 1 - steps[s][0] for s, key in said.items())
        draw = {step: [Sample(key)] for step, key in said.items()}
        winner = Replayer("calls", None, 1, 0).launch(panel.join, panel.branches, draw).winner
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


def test_the_binomial_tail_is_exact_and_survives_large_counts():
    assert binomial_tail(1, 4, 0.5) == pytest.approx(5 / 16)
    assert binomial_tail(0, 0, 0.1) == 1
    assert binomial_tail(10_000, 100_000, 0.1) == pytest.approx(0.5, abs=0.01)
