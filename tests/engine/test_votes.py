import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quoral import FlowError, QuorumNotReachedError, StepFailedError, Vote, Workflow, action, seconds, start
from tests.support.race import Race, Said, records, runner, word_of


@action
async def read_vote(said: Said, vote: Vote[Said]) -> dict:
    assert vote.answer == said
    tally = [list(pair) for pair in vote.tally.items()]
    return {
        "index": said.index,
        "key": vote.key,
        "tally": tally,
        "abstained": vote.abstained,
        "is_plurality": vote.is_plurality,
    }


def copies(words, *durations):
    words = words.split()
    return Race([("a", duration, word) for word, duration in zip(words, durations or [1] * len(words), strict=True)])


def voting(race, **options):
    return Workflow("vote", race.launch().join_vote(**{"key": word_of, **options}).to(read_vote).finish(dict))


async def test_a_majority_gives_the_winning_keys_first_listed_answer_and_the_tally():
    race = copies("y x x x x", 3, 2, 1, 1, 1)
    result = await race.run(voting(race))
    assert result.output == {
        "index": 1,
        "key": "x",
        "tally": [["x", 3], ["y", 1]],
        "abstained": 0,
        "is_plurality": False,
    }
    assert race.started == {0: 0, 1: 0, 2: 0, 3: 3}
    assert records(result) == [("finished", "counted")] * 4 + [("cancelled", None)]
    assert result.launches[0].branches[4].started_at is None


@pytest.mark.parametrize(("threshold", "calls"), [({"agree": 2}, 3), ({"lead": 3}, 5), ({"confidence": 0.95}, 7)])
async def test_each_threshold_stops_at_the_first_answer_that_meets_it(threshold, calls):
    race = copies("x y" + " x" * 20)
    assert (await race.run(voting(race, **threshold))).output["key"] == "x"
    assert len(race.started) == calls


async def test_abstaining_rejected_and_failed_branches_are_replaced():
    race = copies("abstain reject fail x x y")
    result = await race.run(voting(race, agree=2))
    assert (result.output["tally"], result.output["abstained"]) == ([["x", 2]], 1)
    assert records(result)[:3] == [("finished", "counted"), ("finished", "rejected"), ("skipped", None)]
    assert len(race.started) == 5


async def test_weights_can_outvote_a_majority_of_branches():
    race = Race([("a", 1, "x"), ("a", 1, "x"), ("b", 1, "y")])
    assert (await race.run(voting(race, weights={runner("b"): 2.5}))).output["tally"] == [["y", 2.5], ["x", 2]]


async def test_a_vote_fails_as_soon_as_no_key_can_win():
    race = copies("w x y z x")
    result = await race.run(voting(race, agree=4))
    assert type(result.error) is QuorumNotReachedError
    assert "4 to agree" in str(result.error)
    assert 4 not in race.started


async def test_a_tied_plurality_goes_to_the_key_listed_first():
    race = copies("y x x y", 4, 1, 2, 3)
    output = (await race.run(voting(race, or_plurality=True))).output
    assert (output["key"], output["index"], output["is_plurality"]) == ("y", 0, True)


@pytest.mark.parametrize("or_plurality", [False, True])
async def test_at_the_deadline_only_earlier_answers_count(or_plurality):
    race = copies("x y y", 1, 10, 10)
    result = await race.run(voting(race, launch="all", deadline=seconds(10), or_plurality=or_plurality))
    assert race.elapsed == 10
    assert result.output["tally"] == [["x", 1]] if or_plurality else "the deadline passed" in str(result.error)


async def test_a_plurality_of_abstentions_is_no_answer():
    race = copies("abstain abstain")
    assert type((await race.run(voting(race, or_plurality=True))).error) is QuorumNotReachedError


async def test_a_vote_that_launches_all_cancels_the_rest():
    race = copies("y x x", 9, 1, 2)
    result = await race.run(voting(race, launch="all"))
    assert (result.output["key"], race.elapsed, records(result)[0]) == ("x", 2, ("cancelled", None))


async def test_the_tally_has_the_keys_as_the_key_function_gave_them():
    @action
    async def check(vote: Vote[Said]) -> bool:
        return vote.key == ("x", 1) and vote.tally == {("x", 1): 2, ("yy", 2): 1}

    race = copies("x yy x")
    joined = race.launch().join_vote(key=lambda said: (said.word, len(said.word)))
    assert (await race.run(Workflow("vote", joined.to(check).finish(bool)))).output


async def test_answers_that_cannot_be_hashed_vote_as_themselves():
    @action
    async def echo(item: int) -> Said:
        return Said(word="x", index=item)

    @action
    async def items(question: str) -> list[int]:
        return [1, 2, 2]

    @action
    async def winner(vote: Vote[Said]) -> list[float]:
        return [vote.answer.index, *vote.tally.values()]

    workflow = Workflow("vote", start(str).to(items).for_each(echo).join_vote().to(winner).finish(list[float]))
    assert (await Race([]).run(workflow)).output == [2, 2, 1]


async def test_a_key_function_that_raises_is_reported():
    race = copies("x x x")
    error = (await race.run(voting(race, key=lambda said: said.missing))).error
    assert isinstance(error, StepFailedError)
    assert "missing" in str(error)


@pytest.mark.parametrize("threshold", [{"agree": 4}, {"lead": 4}, {"confidence": 0.95}])
def test_a_threshold_out_of_reach_is_refused_before_the_run(threshold):
    voting(copies("x x x x"), **threshold)
    with pytest.raises(FlowError, match=r"vote\.unreachable"):
        voting(copies("x x x"), **threshold)


async def test_an_interrupted_vote_goes_on_from_its_recorded_answers(tmp_path):
    store = f"sqlite:///{tmp_path}/quoral.db"
    race = copies("x y x x x", 1, 2, 9, 1, 1)
    workflow = voting(race, lead=2)
    async with race.app(store) as app:
        await app.start(workflow, "question", id="vote")
        await race.clock.sleep(seconds(5))
    race.started.clear()
    result = await race.run(workflow, store, id="vote")
    assert result.output["tally"] == [["x", 3], ["y", 1]]
    assert list(race.started) == [2]


BRANCHES = st.tuples(
    st.just("a"), st.integers(0, 6), st.sampled_from(["x", "x", "x", "y", "y", "z", "abstain", "reject", "fail"])
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(BRANCHES, min_size=3, max_size=12), st.sampled_from(["agree", "lead"]), st.integers(1, 3))
def test_an_as_needed_vote_has_the_sequential_loops_winner_under_any_latencies(branches, option, needed):
    tally, winner, calls = Counter(), None, 0
    for _, _, word in branches:
        calls += 1
        tally[word] += word in "xyz"
        (leader, top), (_, second) = [*tally.most_common(), (None, 0)][:2]
        if top - (second if option == "lead" else 0) >= needed:
            winner = leader
            break

    race = Race(branches)
    result = asyncio.run(race.run(voting(race, **{option: needed})))
    assert (None if result.error else result.output["key"]) == winner
    assert len(race.started) <= calls
