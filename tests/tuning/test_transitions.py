import random

import pytest

from quoral.rules.make import make_rule
from quoral.tuning import transitions
from quoral.tuning.panels import Panel
from quoral.tuning.transitions import Transitions

BRANCHES = ("small", "small", "large", "small", "large")


@pytest.mark.parametrize("room", [0, 7, 5000])
@pytest.mark.parametrize("threshold", [("lead", 2), ("agree", 3)])
@pytest.mark.parametrize("or_plurality", [False, True])
def test_a_remembered_vote_does_what_a_new_rule_does(monkeypatch, room, threshold, or_plurality):
    monkeypatch.setattr(transitions, "MOST_REMEMBERED", room)
    join, chance = Panel(BRANCHES, threshold, (("large", 1.5),), or_plurality).join, random.Random(0)
    vote = Transitions(join, BRANCHES)
    for _ in range(200):
        rule, state, running = make_rule(join, BRANCHES), vote.begin(), []
        while rule.decision is None:
            assert not state.is_decided
            for index in state.starts:
                assert rule.wanted() == index
                rule.started(index)
            assert rule.wanted() is None
            running += state.starts
            index, key = running.pop(chance.randrange(len(running))), chance.choice([0, 0, 1, 2, None])
            rule.accepted(index, None if key is None else str(key))
            state = vote.after((index, key))
        assert state.is_decided
        assert state.winner == (int(rule.decision.tally[0][0]) if rule.decision.is_reached else None)


def test_answers_that_came_before_need_no_new_rule(monkeypatch):
    made = []
    monkeypatch.setattr(transitions, "make_rule", lambda *given: made.append(given) or make_rule(*given))
    vote = Transitions(Panel(BRANCHES, ("agree", 2)).join, BRANCHES)
    for _ in range(100):
        states = [vote.after((index, 0)) for index in vote.begin().starts]
        assert states[-1].winner == 0
    assert len(made) == 1
