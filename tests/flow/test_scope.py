from functools import partial
from typing import Annotated, List, NewType, Optional  # noqa: UP035

import pytest
from pydantic import Field
from typing_extensions import TypeAliasType

from quoral import (
    START,
    Agent,
    Answer,
    Context,
    Failure,
    From,
    ModelArbiter,
    Vote,
    action,
    arbiter,
    for_each,
    group,
    parallel,
    start,
    to,
)
from quoral.testing import ScriptedModel
from tests.support.flows import Doc, Note, Probe, Risk, Score, bound, execute, fails, gives, step

begin = start(Doc)
slow, quick = gives("slow", Score(score=1), 3), gives("quick", Score(score=2), 1)
risk, old_risk = gives("risk", Risk(level=7), 2), gives("old_risk", Risk(level=0))
numbers = gives("numbers", [1, 2], declared=list[int])
copy = step("copy", Context, gives=Score, does=lambda context: Score(score=context.step.copy_number))
S1, S2, R7 = Score(score=1), Score(score=2), Risk(level=7)
Title, Body = NewType("Title", str), NewType("Body", str)


async def test_a_parameter_gets_the_latest_value_of_its_type_unless_from_says_which():
    path = begin.to(slow).to(quick).to(gives("rewrite", Doc(text="new")))
    values = await bound(path, Score, Annotated[Score, From(slow)], Doc, Annotated[Doc, From(START)], Risk | None)
    assert values == (S2, S1, Doc(text="new"), Doc(), None)


async def test_new_types_and_lists_have_slots_of_their_own():
    path = start(str).to(gives("title", "T", declared=Title)).to(gives("body", "B", declared=Body))
    path = path.to(gives("words", ["w"], declared=list[str]))
    assert await bound(path, Title, Body, str, list[str], input="in") == ("T", "B", "in", ["w"])


@pytest.mark.parametrize(
    "spelling",
    [List[int], Optional[list[int]], list[Annotated[int, Field(gt=0)]], TypeAliasType("Ints", list[int])],  # noqa: UP006, UP045
)
async def test_every_spelling_of_a_type_binds_alike(spelling):
    assert await bound(begin.to(numbers), spelling) == ([1, 2],)


async def test_a_default_is_kept_only_if_nothing_produces_its_type():
    @action
    def scaled(
        doc: Doc, factor: float = 0.5, score: Score = S2, /, note=1, *, risk: Risk, extra: int = 10
    ) -> list[float]:
        return [factor, score.score, note, risk.level, extra]

    @action
    def keyed(doc: Doc, factor: float = 0.5, score: Score = S2) -> list[float]:
        return [factor, score.score]

    assert (await execute(begin.to(risk).to(scaled).finish(list[float]))).output == [0.5, 2, 1, 7, 10]
    assert (await execute(begin.to(slow).to(keyed).finish(list[float]))).output == [0.5, 1]


async def test_an_older_value_never_shows_through_a_union_output():
    path = begin.to(slow).to(old_risk).to(gives("either", R7, declared=Score | Risk))
    assert await bound(path, Score | None, Risk | None, Score | Risk) == (None, R7, R7)
    assert await bound(begin.to(slow).to(gives("nothing", None, declared=Score | None)), Score | None) == (None,)


async def test_a_join_gives_single_values_and_lists_in_listed_order():
    values = await bound(
        begin.parallel(slow, risk, quick).join(), Risk, list[Score], Annotated[Score, From(quick)], list[Score | Risk]
    )
    assert values == (R7, [S1, S2], S2, [S1, R7, S2])


async def test_a_quorum_lists_answers_in_counting_order():
    assert await bound(begin.parallel(slow, risk, quick).join_quorum(min=3), Risk, list[Score]) == (R7, [S2, S1])


async def test_an_answer_that_was_not_counted_is_none():
    path = begin.to(old_risk).to(slow).parallel(slow, risk, quick).join_quorum(min=1, max=1)
    assert await bound(path, Risk | None, Annotated[Score | None, From(slow)], list[Score]) == (None, None, [S2])


async def test_a_quorum_of_one_over_one_type_also_gives_the_answer_itself():
    assert await bound(begin.parallel(slow, quick).join_quorum(min=1), Score, list[Score]) == (S2, [S2])


async def test_a_group_receives_only_its_own_steps_in_the_shape_of_the_launch():
    probe = Probe(list[Score], Score, Risk | None)
    launch = begin.to(old_risk).parallel(slow, risk, quick)
    await execute(launch.join_quorum_groups(group(slow).to(probe.step).finish(None)))
    assert probe.runs == [([S1], S1, None)]


async def test_groups_that_do_not_finish_go_on_with_what_follows():
    broken = fails("broken", ValueError())
    choose = parallel(broken, risk).join_quorum_groups(
        group(broken).priority(1).to(gives("first", Note(note="score"))),
        group(risk).to(gives("second", Note(note="risk"))),
    )
    assert await bound(begin.to(choose), Note, Risk | None) == (Note(note="risk"), R7)


async def test_answers_name_their_producer_copy_and_item():
    (answers,) = await bound(begin.parallel(copy, quick, copy.times(2)).join(), list[Answer[Score]])
    assert [(one.producer, one.copy_number, one.value.score) for one in answers] == [
        ("copy", 1, 1),
        ("quick", 1, 2),
        ("copy", 2, 2),
        ("copy", 3, 3),
    ]
    items, first = await bound(begin.to(numbers).for_each(quick).join(), list[Answer[Score]], Answer[Doc])
    assert ([one.item_index for one in items], first) == ([0, 1], Answer(Doc(), "start"))


async def test_a_branch_sees_the_scope_as_it_was_at_the_launch():
    probe = Probe(Score)
    await execute(begin.to(slow).parallel(quick, to(risk).to(probe.step)).join().finish(None))
    assert probe.runs == [(S1,)]


async def test_branches_of_two_and_three_steps_meet_once_with_both_answers():
    path = begin.parallel(to(quick).to(risk), to(old_risk).to(slow).to(gives("note", Note()))).join()
    assert await bound(path, Risk, Note, Score | None) == (R7, Note(), None)


async def test_branches_advance_without_waiting_for_each_other():
    path = begin.parallel(to(slow).to(quick), to(quick).to(slow)).join()
    assert (await execute(path.finish(None))).duration.total_seconds() == 4


async def test_the_values_of_a_nested_join_pass_out():
    assert await bound(begin.parallel(parallel(slow, risk).join(), numbers).join(), Score, Risk) == (S1, R7)
    scores, of_slow = await bound(
        begin.parallel(parallel(slow, quick).join(), copy).join(), list[Score], Annotated[list[Score], From(slow)]
    )
    assert (scores, of_slow) == ([S1, S2, S1], [S1])


async def test_a_list_of_a_union_misses_nothing_that_a_nested_join_gave():
    path = begin.parallel(parallel(slow, risk).join(), parallel(copy.times(2), risk).join(), quick, old_risk).join()
    assert await bound(path, list[Score | Risk]) == ([S1, R7, S1, S2, R7, S2, Risk(level=0)],)


async def test_a_list_that_keeps_none_has_only_those_of_its_own_branches():
    no_score, no_risk = gives("no_score", None, declared=Score | None), gives("no_risk", None, declared=Risk | None)
    path = begin.parallel(no_risk, no_score, quick).join()
    assert await bound(path, list[Score | None], list[Score]) == ([None, S2], [S2])


async def test_lists_of_nested_joins_come_both_apart_and_together():
    path = begin.to(numbers).for_each(parallel(slow, quick, copy).join_quorum(min=2)).join()
    assert await bound(path, list[list[Score]], list[Score]) == ([[S1, S2], [S1, S2]], [S1, S2, S1, S2])


async def test_a_nested_vote_passes_out_its_winner_and_tally():
    path = begin.to(numbers).for_each(parallel(quick.times(3)).join_vote(key=lambda one: one.score)).join()
    winners, votes = await bound(path, list[Score], list[Vote[Score]])
    assert (winners, [vote.tally for vote in votes]) == ([S2, S2], [{2: 2}, {2: 2}])


async def test_a_none_answer_abstains_from_a_vote():
    unsure = gives("unsure", None, declared=Score | None)
    path = begin.parallel(unsure, quick.times(2)).join_vote(key=lambda one: one.score)
    winner, vote = await bound(path, Score, Vote[Score])
    assert (winner, vote.abstained) == (S2, 1)


async def test_a_launch_at_the_head_of_a_branch_reads_the_list_before_the_outer_launch():
    text = step("text", int, gives=str, does=str)
    path = begin.to(numbers).parallel(for_each(text).join(), risk).join()
    assert await bound(path, list[str], Risk) == (["1", "2"], R7)


async def test_a_join_that_skips_failures_lists_them():
    path = begin.parallel(slow, fails("broken", KeyError("k")), quick).join(failures="skip")
    scores, (failure,) = await bound(path, list[Score], list[Failure])
    assert (scores, failure.step, failure.index, failure.error) == ([S1, S2], "broken", 1, "KeyError")


async def test_an_agent_reads_several_inputs():
    writer = Agent("writer", input=(Doc, list[Answer[Score]], Risk | None), output=Note)
    model = ScriptedModel({writer: Note()})
    await execute(begin.parallel(slow, quick).join().to(writer).finish(Note), model=model)
    assert list(model.requests[0].inputs) == [Doc(), [Answer(S1, "slow"), Answer(S2, "quick")], None]


async def test_arbiters_see_the_question_even_when_the_answer_is_of_its_type():
    seen = []

    @arbiter
    def differs(answer: Doc, question: Annotated[Doc, From(START)]) -> bool:
        seen.append((answer.text, question.text))
        return True

    rewrite = Agent("rewrite", input=Doc, output=Doc)
    judge = ModelArbiter("judge", prompt="Judge.", criteria={rewrite: "Is better"})
    model = ScriptedModel({rewrite: Doc(text="the answer"), judge: True})
    path = begin.parallel(rewrite).accepted_by(differs).accepted_by(judge).join_quorum(min=1)
    await execute(path.finish(Doc), input=Doc(text="the question"), model=model)
    assert seen == [("the answer", "the question")]
    assert all(text in model.requests_of(judge)[0].prompt for text in seen[0])


async def test_from_names_an_item_by_the_step_that_gave_its_list():
    @arbiter
    def is_larger(answer: int, item: Annotated[int, From(numbers)]) -> bool:
        return answer > item

    square = step("square", int, gives=int, does=lambda number: number * number)
    assert await bound(begin.to(numbers).for_each(square).accepted_by(is_larger).join_quorum(min=1), int) == (4,)


async def test_a_bare_pydantic_ai_agent_is_one_step_wherever_it_is_named():
    import pydantic_ai

    own = pydantic_ai.Agent(name="own", output_type=Score)
    probe = Probe(Annotated[list[Score], From(own)])
    launch = begin.parallel(own, own, quick).join_quorum_groups(group(own, own).to(probe.step).finish(None))
    await execute(launch, model=ScriptedModel({"own": S1}))
    assert probe.runs == [([S1, S1],)]


async def test_what_a_partial_has_filled_in_is_not_replaced_from_the_scope():
    def label(text: str, language: str, limit: int) -> Note:
        return Note(note=f"{text} {language} {limit}")

    path = start(str).to(gives("count", 99)).to(action(partial(label, language="fr", limit=3)))
    assert (await execute(path.finish(Note), input="text")).output == Note(note="text fr 3")
