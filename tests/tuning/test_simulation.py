import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quoral.tuning.answers import RecordedQuestion, Sample
from quoral.tuning.replay import Replayer
from quoral.tuning.simulation import HALVES, KINDS, Lineup, Simulator
from quoral.tuning.transitions import Transitions

CREDITS = {"a": 1.0, "b": 0.5, "c": 0.25, "d": 0.125}
BRANCH = st.tuples(
    st.sampled_from([None, *CREDITS]), st.integers(1, 50), st.integers(1, 9), st.sampled_from([1, 1, 1.5, 2])
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(BRANCH, min_size=1, max_size=9))
def test_the_simulation_agrees_with_the_vote_rule_on_every_prefix_and_threshold(branches):
    samples = tuple(
        Sample(key, tokens=tokens, seconds=seconds, step=str(at))
        for at, (key, tokens, seconds, _) in enumerate(branches)
    )
    question = RecordedQuestion(samples)
    names = tuple(sample.step for sample in samples)
    lineup = Lineup(names, tuple((name, branch[3]) for name, branch in zip(names, branches, strict=True)))
    simulator = Simulator([question], [CREDITS], dict.fromkeys(names, 1), "tokens", seed=0)
    sweep, replayer = simulator.sweep(lineup, 4), Replayer("tokens", "seconds", 1, 0)

    for at in zip(*sweep.is_reachable.nonzero(), strict=True):
        kind, last, level = map(int, at)
        lenient, strict = (lineup.panel(kind, last + 1, level, or_plurality=falls_back) for falls_back in (True, False))
        ended, met = (
            replayer.launch(Transitions(panel.join, panel.branches), question.by_step()) for panel in (lenient, strict)
        )
        assert (sweep.cost[at], sweep.accuracy[at]) == (ended.cost, CREDITS.get(ended.winner, 0))
        assert (sweep.decided[at], sweep.decided_right[at]) == (met.winner is not None, CREDITS.get(met.winner, 0))
        assert met.cost == ended.cost if met.winner else met.cost <= ended.cost
        if last + 1 == len(names):
            assert simulator.credit_by_question(lenient) == [sweep.accuracy[at]]


def test_a_launch_uses_each_recorded_answer_once_however_wide_it_is():
    samples = tuple(Sample("ab"[at < 149], tokens=at, step="x") for at in range(300))
    simulator = Simulator([RecordedQuestion(samples)], [{"a": 1}], {"x": 300}, "tokens", seed=0, launches=20)
    sweep, full = simulator.sweep(Lineup(("x",) * 300), 300), (KINDS.index("agree"), 299, 300 * HALVES - 1)
    assert (sweep.cost[full], sweep.accuracy[full]) == pytest.approx((sum(range(300)), 1))
