"""`.join_best` in a workflow."""

import math
from decimal import Decimal

import pydantic_ai
import pytest

from quoral import (
    Agent,
    App,
    ArbiterError,
    Context,
    Failure,
    Question,
    QuorumNotReachedError,
    Ranking,
    Workflow,
    action,
    arbiter,
    parallel,
    seconds,
    start,
)
from quoral.analysis.calls import worst_case
from quoral.journal.events import BranchEnded
from quoral.results.render.timeline import lay_out
from quoral.testing import ScriptedModel, VirtualClock, explore
from tests.support.flows import Doc, Risk, Score, after, agent, bound, execute, fails, gives, problems, step


def value(answer: Score) -> int:
    return answer.score


def launch(*scores_and_delays, **options):
    branches = (gives(f"b{at}", Score(score=score), delay) for at, (score, delay) in enumerate(scores_and_delays))
    return start(Doc).parallel(*branches, **options)


async def ranked(joined, **options):
    return await execute(joined.finish(Ranking[Score]), **options)


async def test_the_highest_score_wins_and_a_tie_goes_to_the_first_listed():
    joined = launch((1, 0), (7, 3), (7, 1), (-2, 2)).join_best(score=value)
    assert await bound(joined, Score, Ranking[Score]) == (Score(score=7), Ranking(Score(score=7), 7, [1, 7, 7, -2]))
    (decided,) = (await ranked(joined)).launches
    assert [branch.index for branch in decided.answers] == [1]
    assert decided.rule == "join_best(score=value)"


async def test_the_first_answer_that_is_enough_wins_at_once_whatever_min_is():
    result = await ranked(launch((9, 5), (0, 2), (-1, 1)).join_best(score=value, enough=0, min=3))
    assert result.output.scores == [None, 0, -1] and result.duration == seconds(2)
    assert result.launches[0].branches[0].status == "cancelled"
    assert result.launches[0].rule == "join_best(score=value, enough=0, min=3)"


async def test_the_deadline_takes_the_best_so_far_if_min_answers_were_scored():
    branches = launch((1, 1), (2, 2), (9, 60))
    assert (await ranked(branches.join_best(score=value, deadline=seconds(5)))).output.score == 2
    short = branches.join_best(score=value, min=3, deadline=seconds(5))
    with pytest.raises(QuorumNotReachedError, match="needs 3 scored answers, but the deadline passed"):
        await ranked(short)
    total = step("total", list[Score], gives=Score, does=lambda found: Score(score=sum(map(value, found))))
    assert (await execute(short.on_join_error(QuorumNotReachedError, total).finish(Score))).output.score == 3


async def test_as_needed_it_runs_one_branch_at_a_time_and_hedges_a_slow_one():
    branches = launch((1, 1), (9, 60), (5, 1), (9, 1))
    assert (await ranked(branches.join_best(score=value, enough=5, launch="as_needed"))).duration == seconds(61)
    hedged = await ranked(branches.join_best(score=value, enough=5, hedge_after=seconds(2)))
    assert hedged.output.scores == [1, None, 5, None] and hedged.duration == seconds(4)


async def test_only_accepted_answers_are_scored_and_failures_are_listed():
    @arbiter
    def modest(answer: Score) -> bool:
        return answer.score < 5

    branches = start(Doc).parallel(gives("a", Score(score=9)), fails("b", OSError()), gives("c", Score(score=2)))
    ranking, failures = await bound(branches.accepted_by(modest).join_best(score=value), Ranking[Score], list[Failure])
    assert ranking.scores == [None, None, 2] and [failure.step for failure in failures] == ["b"]


def with_question(answer: Score, doc: Doc, context: Context) -> Decimal:
    return Decimal(answer.score * len(doc.text))


@pytest.mark.parametrize(
    ("scorer", "scores"),
    [
        (lambda answer: -answer.score, [-1, -2]),
        (lambda answer: math.inf if answer.score > 1 else -math.inf, [-math.inf, math.inf]),
        (with_question, [3, 6]),
        (action(value), [1, 2]),
        (Agent("judge", input=(Doc, Score), output=int), [10, 20]),
        (pydantic_ai.Agent(name="judge", output_type=float), [10, 20]),
    ],
)
async def test_a_scorer_binds_like_an_arbiter(scorer, scores):
    joined = launch((1, 0), (2, 0)).join_best(score=scorer)
    result = await ranked(joined, model=ScriptedModel(default=lambda request: request.inputs[-1].score * 10))
    assert result.output.scores == [branch.score for branch in result.launches[0].branches] == scores
    assert [branch.output for branch in result.launches[0].branches] == [{"score": 1}, {"score": 2}]


async def test_a_builtin_scores_each_item_and_a_number_is_not_replaced_by_its_score():
    same = step("same", str, gives=str, does=lambda text: text)
    longest = start(list[str]).for_each(same).join_best(score=len).finish(str)
    assert (await execute(longest, input=["a", "ccc", "bb"])).output == "ccc"
    numbers = parallel(gives("a", 1.0), gives("b", -3.0)).join_best(score=abs)
    nested = await execute(start(Doc).parallel(numbers, gives("c", 2.0)).join_best(score=abs).finish(float))
    assert nested.output == nested.launches[0].branches[0].output == -3


async def test_answers_of_several_types_compete_and_each_item_can_have_its_own_ranking():
    mixed = start(Doc).parallel(gives("a", Score()), gives("b", Risk()), gives("c", None, declared=Risk | None))
    joined = mixed.join_best(score=lambda answer: 2 if isinstance(answer, Risk) else 1)
    ranking, risk, score = await bound(joined, Ranking[Score | Risk | None], Risk | None, Score | None)
    assert (ranking.answer, ranking.scores, risk, score) == (Risk(), [1, 2, 1], Risk(), None)
    same = step("same", str, gives=str, does=lambda text: text)
    each = start(list[str]).for_each(parallel(same.times(2)).join_best(score=len)).join()
    assert await bound(each, list[Ranking[str]], input=["a", "bb"]) == (
        [Ranking("a", 1, [1, 1]), Ranking("bb", 2, [2, 2])],
    )


async def test_a_bad_score_in_a_nested_launch_fails_only_its_branch():
    inner = parallel(gives("a", Score())).join_best(score=lambda answer: math.nan)
    outer = start(Doc).parallel(inner, gives("b", Score(score=2), 1)).join_best(score=value)
    assert (await ranked(outer)).output.scores == [None, 2]


@pytest.mark.parametrize("bad", [math.nan, "7", None, True, 10**400, OSError("no tests")], ids=lambda x: str(x)[:8])
async def test_a_bad_score_is_an_error_that_names_the_scorer(bad):
    def measure(answer: Score) -> float:
        if isinstance(bad, Exception):
            raise bad
        return bad

    with pytest.raises(ArbiterError, match="scorer measure failed on the answer of b0") as caught:
        await ranked(launch((1, 0), (2, 1)).join_best(score=measure))
    assert caught.value.arbiter == "measure"


async def test_a_retry_scores_only_the_answer_whose_score_was_bad():
    scores, seen = iter([1, math.nan, 5]), []
    joined = launch((1, 0), (2, 1)).join_best(score=lambda answer: seen.append(answer.score) or next(scores))
    flow = Workflow("w", joined.finish(Ranking[Score]))
    async with App(store="memory", clock=VirtualClock(autojump=True)) as app:
        with pytest.raises(ArbiterError):
            await app.execute(flow, Doc(), id="one")
        assert (await app.execute(flow, Doc(), id="one", retry=True)).output.scores == [1, 5]
    assert seen == [1, 2, 2]


async def test_a_person_s_answer_is_scored_and_the_ranking_is_rebuilt_after_a_pause():
    branches = start(Doc).parallel(gives("a", Score(score=2)), Question("ask", input=Doc, output=Score))
    joined = branches.join_best(score=value).to(Question("go", input=Doc, output=bool))
    async with App(store="memory") as app:
        result = await app.execute(Workflow("w", joined.finish(Ranking[Score])), Doc())
        for answer in (Score(score=3), True):
            result = await (await app.resume(result.pauses[0].id, answer)).result()
    assert result.output == Ranking(Score(score=3), 3, [2, 3])


async def test_only_the_winner_changes_the_state():
    def write(context):
        context.state.text = f"copy {context.step.copy_number}"
        return Score(score=context.step.copy_number % 3)

    def meddle(answer: Score, context: Context) -> int:
        context.state.text = "scorer"
        return answer.score

    joined = start(Doc).parallel(step("write", Context, gives=Score, does=write).times(3)).join_best(score=meddle)
    assert (await execute(joined.finish(Score), state=Doc)).state.text == "copy 2"


async def test_the_scorers_of_losers_are_undone():
    undone = []

    def remove_sandbox(answer: Score, score: int | None) -> None:
        undone.append((answer.score, score))

    await ranked(launch((1, 0), (3, 1), (2, 2)).join_best(score=action(value, undo=remove_sandbox)))
    assert sorted(undone) == [(1, 1), (2, 2)] and {type(score) for _, score in undone} == {int}


@pytest.mark.parametrize(
    "changed",
    [
        lambda launch: launch.join_best(score=value, enough=9),
        lambda launch: launch.join_best(score=len),
        lambda launch: launch.join_best(score=Agent("value", input=Score, output=float)),
    ],
)
def test_the_scorer_and_the_options_are_part_of_the_shape(changed):
    branches = launch((1, 0))
    joins = branches.join_best(score=value), changed(branches)
    assert len({Workflow("w", joined.finish(Score)).plan.digest for joined in joins}) == 2


async def test_explore_orders_the_scorers_too():
    flow = Workflow("w", launch((1, 0), (1, 0)).join_best(score=value).finish(Score))
    found = await explore(flow, Doc(), lambda result: result.launches[0].answers[0].index == 0, failures=False)
    assert found.is_exhaustive and found.runs == 6


async def test_events_and_the_timeline_show_each_score():
    result = await ranked(launch((1, 0), (25, 1)).join_best(score=value))
    assert [event.score for event in result.events if isinstance(event, BranchEnded)] == [1, 25]
    assert [row.detail for _, row in lay_out(result).flatten() if row.kind == "branch"] == ["score 1", "score 25"]


def test_a_judge_counts_in_the_worst_case():
    joined = start(Doc).parallel(agent("a").times(3)).join_best(score=Agent("judge", input=Score, output=float))
    assert worst_case(Workflow("w", joined.finish(Score)).plan).answers == 6


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"score": step("words", Score, gives=str)}, "scorer.return-type"),
        ({"score": step("passes", Score, gives=bool)}, "scorer.return-type"),
        ({"score": Agent("judge", input=Score, output=Risk)}, "scorer.return-type"),
        ({"score": after(1, "context_first", Score, gives=float)}, "scorer.answer-type"),
        ({"score": Agent("judge", input=Doc, output=int)}, "scorer.answer-type"),
        ({"score": step("needs", Score, Risk, gives=int)}, "input.missing-on-path"),
        ({"score": value, "min": 2}, "flow.quorum-impossible"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused_before_the_run(options, code):
    assert [problem.code for problem in problems(launch((1, 0)).join_best(**options).finish(Score))] == [code]


@pytest.mark.parametrize(
    "options",
    [
        {"score": 3},
        {"score": Question("q", input=Score, output=int)},
        {"enough": math.nan},
        {"enough": "1"},
        {"min": 0},
    ],
)
def test_a_wrong_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        launch((1, 0)).join_best(**{"score": value, **options})
