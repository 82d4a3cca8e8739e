"""Each rule against a naive model that recomputes everything from all the events so far."""

import math
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quoral.core.joins import GroupRule, JoinAll, JoinGroups, JoinQuorum, JoinVote
from quoral.rules.make import make_rule
from quoral.rules.shortfall import explain_shortfall
from quoral.rules.thresholds import is_confident, is_reachable

seeded = settings(max_examples=400, deadline=None, derandomize=True)
DROP = "drop"
NAMES = st.lists(st.sampled_from("abc"), max_size=9)
MODES = st.sampled_from(["all", "as_needed"])
GROUPS = st.lists(
    st.builds(
        GroupRule, st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map(tuple), st.none() | st.integers(1, 3)
    ),
    min_size=1,
    max_size=4,
).map(tuple)
WEIGHTS = st.dictionaries(st.sampled_from("abc"), st.sampled_from([0.1, 0.2, 0.5, 2, 3])).map(
    lambda d: tuple(d.items())
)


@st.composite
def votes(draw, launch=MODES):
    option, values = draw(
        st.sampled_from(
            [("agree", [None]), ("agree", [0.3, 1, 2, 3]), ("lead", [0.3, 1, 2, 3]), ("confidence", [0.7, 0.875, 0.95])]
        )
    )
    weights = draw(WEIGHTS)
    if option == "confidence":
        weights = tuple((name, math.ceil(weight)) for name, weight in weights)
    threshold = {option: draw(st.sampled_from(values))}
    return JoinVote(launch=draw(launch), weights=weights, or_plurality=draw(st.booleans()), **threshold)


def outcomes_for(names):
    return st.lists(
        st.sampled_from(["x", "x", "x", "y", "y", "z", None, DROP]), min_size=len(names), max_size=len(names)
    )


class Play:
    """Feeds a rule as the driver does."""

    def __init__(self, join, names, slots=math.inf):
        self.rule, self.slots = make_rule(join, names), slots
        self.started, self.running, self.hedges, self.ended = [], [], [], {}
        self.fill()

    def fill(self):
        while len(self.running) < self.slots and (index := self.rule.wanted()) is not None:
            assert index not in self.started
            self.hedges += [index] * self.rule.started(index)
            self.started.append(index)
            self.running.append(index)

    def end(self, index, outcome="x"):
        self.running.remove(index)
        self.ended[index] = outcome
        self.rule.dropped(index) if outcome == DROP else self.rule.accepted(index, outcome)
        self.fill()

    def overdue(self, index):
        self.rule.overdue(index)
        self.fill()

    @property
    def counted(self):
        return [index for index, outcome in self.ended.items() if outcome != DROP]

    def run(self, data, outcomes, *, check=lambda is_expired: None, may_hedge=False, may_expire=False):
        check(False)
        while self.rule.decision is None:
            assert self.running, "an undecided launch has nothing in flight"
            if may_expire and data.draw(st.integers(0, 11)) == 7:
                self.rule.expired()
                check(True)
                break
            index = data.draw(st.sampled_from(self.running))
            self.overdue(index) if may_hedge and data.draw(st.booleans()) else self.end(index, outcomes[index])
            check(False)
        assert self.rule.wanted() is None
        assert self.rule.counted == len(self.counted)
        return self.rule.decision


@seeded
@given(NAMES, st.integers(1, 3), st.data())
def test_a_plain_join_lists_its_answers_in_listed_order(names, slots, data):
    play = Play(JoinAll(skips_failures=True), names, slots)
    decision = play.run(data, data.draw(outcomes_for(names)))
    assert play.started == list(range(len(names)))
    assert (decision.is_reached, decision.answers) == (True, tuple(sorted(play.counted)))


@seeded
@given(NAMES, st.integers(1, 4), st.integers(0, 3), MODES, st.booleans(), st.data())
def test_a_quorum_is_decided_as_soon_as_its_outcome_is_fixed(names, least, more, launch, may_hedge, data):
    most = least + more
    play = Play(JoinQuorum(min=least, max=most, launch=launch), names)

    def check(is_expired):
        counted, left = len(play.counted), len(names) - len(play.ended)
        if not (counted == most or counted + left < least or not left or is_expired):
            assert play.rule.decision is None
            if launch == "as_needed" and not may_hedge:
                assert len(play.running) == min(most - counted, left)
            return
        assert (play.rule.decision.is_reached, play.rule.decision.answers) == (counted >= least, tuple(play.counted))

    play.run(data, data.draw(outcomes_for(names)), check=check, may_hedge=may_hedge, may_expire=True)
    assert play.started == sorted(play.started)


def rank(group):
    return group.priority or math.inf


def fills(group, names, indexes):
    return Counter(group.members) <= Counter(names[index] for index in indexes)


@seeded
@given(NAMES, GROUPS, MODES, st.booleans(), st.data())
def test_a_complete_group_wins_once_no_higher_one_can_complete(names, groups, launch, may_hedge, data):
    play = Play(JoinGroups(groups=groups, launch=launch), names)

    def check(is_expired):
        counted, left = play.counted, [index for index in range(len(names)) if index not in play.ended]
        complete = [
            (rank(group), size, at)
            for at, group in enumerate(groups)
            for size in range(len(counted) + 1)
            if fills(group, names, counted[:size])
        ]
        alive = [group for group in groups if not is_expired and fills(group, names, counted + left)]
        decision = play.rule.decision
        if complete and not any(rank(group) < min(complete)[0] for group in alive):
            winner = min(complete)[2]
            assert (decision.is_reached, decision.group) == (True, winner)
            assert list(decision.answers) == [index for index in counted if names[index] in groups[winner].members]
        elif alive:
            assert decision is None
            if launch == "as_needed" and not may_hedge:
                highest = min(map(rank, alive))
                assert all(fills(group, names, counted + play.running) for group in alive if rank(group) == highest)
                wanted = {name for group in groups if rank(group) <= highest for name in group.members}
                assert {names[index] for index in play.started} <= wanted
        else:
            assert (decision.is_reached, list(decision.answers)) == (False, counted)

    play.run(data, data.draw(outcomes_for(names)), check=check, may_hedge=may_hedge, may_expire=True)


def binomial_confidence(top, second):
    return Fraction(sum(math.comb(top + second + 1, k) for k in range(top + 1)), 2 ** (top + second + 1))


def tally_of(join, names, ballots):
    tally = Counter()
    for index, key in sorted(ballots.items()):
        if key not in (None, DROP):
            tally[key] += Fraction(str(dict(join.weights).get(names[index], 1)))
    return tally


def winner_of(join, names, ballots):
    (leader, top), (_, second), *_ = [*tally_of(join, names, ballots).most_common(), (None, 0), (None, 0)]
    if join.confidence:
        is_met = binomial_confidence(int(top), int(second)) >= Fraction(str(join.confidence))
    elif join.lead or join.agree:
        is_met = top - (second if join.lead else 0) >= Fraction(str(join.lead or join.agree))
    else:
        is_met = 2 * top > tally_of(join, names, dict.fromkeys(range(len(names)), "x")).total()
    return leader if is_met else None


def plurality_of(join, names, ballots):
    tally = tally_of(join, names, ballots)
    return max(tally, key=tally.get) if join.or_plurality and tally else None


@seeded
@given(NAMES, votes(st.just("all")), st.data())
def test_a_vote_is_decided_as_soon_as_it_is_won_or_lost(names, join, data):
    play = Play(join, names)

    def check(is_expired):
        left = [] if is_expired else [index for index in range(len(names)) if index not in play.ended]
        met = winner_of(join, names, play.ended)
        can_be_won = any(winner_of(join, names, play.ended | dict.fromkeys(left, key)) for key in "xyz")
        decision = play.rule.decision
        if not met and left and (can_be_won or join.or_plurality):
            assert decision is None
            return
        winner = met or plurality_of(join, names, play.ended)
        assert (decision.is_reached, decision.is_plurality) == (bool(winner), bool(winner and not met))
        assert dict(decision.tally) == {key: float(weight) for key, weight in tally_of(join, names, play.ended).items()}
        assert decision.abstained == list(play.ended.values()).count(None)
        if winner:
            assert decision.tally[0][0] == winner
            assert decision.answers == (min(index for index, key in play.ended.items() if key == winner),)

    play.run(data, data.draw(outcomes_for(names)), check=check, may_expire=True)


@settings(seeded, max_examples=1000)
@given(NAMES, votes(st.just("as_needed")), st.sampled_from([1, 2, math.inf]), st.data())
def test_an_as_needed_vote_has_the_sequential_loops_winner_and_no_more_calls(names, join, slots, data):
    outcomes = data.draw(outcomes_for(names))
    ballots = {}
    while len(ballots) < len(names) and not winner_of(join, names, ballots):
        ballots[len(ballots)] = outcomes[len(ballots)]
    winner = winner_of(join, names, ballots) or plurality_of(join, names, ballots)

    play = Play(join, names, slots)
    decision = play.run(data, outcomes)
    assert (decision.tally[0][0] if decision.is_reached else None) == winner
    assert len(play.started) <= len(ballots)


def test_a_heavy_early_answer_waits_for_the_lighter_ones_listed_before_it():
    play = Play(JoinVote(lead=3, weights=(("c", 3),), launch="as_needed"), "abcaaaaa")
    play.end(2, "x")
    while play.running:
        play.end(play.running[0], "y")
    assert play.rule.decision.tally == (("y", 6), ("x", 3))


@pytest.mark.parametrize(
    ("threshold", "width"), [({}, 21), ({"agree": 5}, 5), ({"lead": 3}, 3), ({"confidence": 0.95}, 4)]
)
def test_an_as_needed_vote_starts_all_that_a_unanimous_one_takes(threshold, width):
    assert len(Play(JoinVote(launch="as_needed", **threshold), "a" * 40).started) == width
    if threshold:
        assert is_reachable(JoinVote(**threshold), "a" * width)
        assert not is_reachable(JoinVote(**threshold), "a" * (width - 1))


@seeded
@given(st.integers(0, 300), st.integers(0, 40), st.sampled_from([0.6, 0.75, 0.9375, 0.95, 0.99, 0.999999]))
def test_confidence_is_the_binomial_tail(second, lead, confidence):
    expected = binomial_confidence(second + lead, second) >= Fraction(str(confidence))
    assert is_confident(second + lead, second, confidence) == expected


def test_a_tied_vote_of_ten_thousand_ends_in_the_first_listed_key():
    play = Play(JoinVote(confidence=0.95, or_plurality=True, launch="as_needed"), "a" * 10_000)
    while play.running:
        index = play.running[-1]
        play.running.pop()
        play.rule.accepted(index, "xy"[index % 2])
        while (index := play.rule.wanted()) is not None:
            play.rule.started(index)
            play.running.insert(0, index)
    assert play.rule.decision.tally == (("x", 5000), ("y", 5000))


@pytest.mark.parametrize("join", [JoinQuorum(min=2, max=2, launch="as_needed"), JoinVote(agree=2, launch="as_needed")])
def test_an_overdue_branch_starts_one_more_once(join):
    play = Play(join, "a" * 6)
    play.overdue(0)
    play.overdue(0)
    assert (play.started, play.hedges) == ([0, 1, 2], [2])
    play.end(2, DROP)
    assert play.running == [0, 1, 3]
    play.end(0, DROP)
    assert play.running == [1, 3]


def test_a_hedge_that_waits_for_a_slot_lapses_when_the_slow_branch_answers():
    play = Play(JoinQuorum(min=2, max=2, launch="as_needed"), "aaaa", slots=2)
    play.overdue(0)
    play.end(0)
    assert play.started == [0, 1]


def cascade(*groups):
    return JoinGroups(groups=tuple(GroupRule(tuple(g), at + 1) for at, g in enumerate(groups)), launch="as_needed")


def test_a_hedged_cascade_still_prefers_the_higher_priority():
    play = Play(cascade("a", "b", "c"), "abc")
    play.overdue(0)
    play.end(1)
    assert (play.started, play.hedges, play.rule.decision) == ([0, 1], [1], None)
    play.end(0)
    assert play.rule.decision.group == 0


def test_one_hung_branch_cannot_sink_a_cascade():
    play = Play(cascade("a", "b", "cd"), "abcd")
    play.overdue(0)
    for index, outcome in ((1, DROP), (2, "x"), (3, "x")):
        assert play.running == [0, index]
        play.end(index, outcome)
    play.rule.expired()
    assert play.rule.decision.group == 2


def test_a_cascade_hedges_with_a_spare_copy_before_a_lower_priority():
    play = Play(cascade("ab", "c"), "caabb")
    play.overdue(3)
    play.end(4)
    assert play.started == [1, 3, 4]


@pytest.mark.parametrize("join", [JoinQuorum(min=3, max=3, launch="as_needed"), JoinVote(agree=3), cascade("aaa")])
def test_a_retry_starts_only_the_branches_that_were_not_kept(join):
    rule = make_rule(join, "aaa")
    for index in (2, 0):
        rule.started(index)
        rule.accepted(index, "x")
    assert rule.wanted() == 1
    assert not rule.started(1)
    assert rule.wanted() is None
    rule.accepted(1, "x")
    assert rule.decision.is_reached


@pytest.mark.parametrize(
    ("join", "sentence"),
    [
        (JoinQuorum(min=3, max=3), "the quorum needs 3 answers, but the deadline passed (2 of 5 counted)"),
        (cascade("aaa"), "no group is complete, and the deadline passed (2 of 5 counted)"),
        (
            JoinVote(lead=2),
            "the vote needs a lead of 2, but the deadline passed (2 of 5 counted, the leader has 1, 1 abstained)",
        ),
    ],
)
def test_a_shortfall_says_what_was_needed_and_what_was_found(join, sentence):
    play = Play(join, "aaaaa")
    play.end(1)
    play.end(0, None)
    play.rule.expired()
    assert explain_shortfall(join, play.rule.decision, 5) == sentence


@pytest.mark.parametrize("join", [JoinAll(), JoinQuorum(min=1, max=2), JoinVote(or_plurality=True), cascade("aa", "a")])
def test_a_fault_fails_a_join_that_had_enough(join):
    play = Play(join, "aaa")
    play.end(0)
    play.rule.faulted()
    assert (play.rule.decision.is_reached, play.rule.decision.reason, play.rule.decision.answers) == (
        False,
        "fault",
        (0,),
    )
