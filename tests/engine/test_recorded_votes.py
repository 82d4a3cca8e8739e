"""Format 1 recorded a vote's keys just as they were said."""

import pytest

from quoral import App, Question, Vote, Workflow, action, start
from quoral.rules import keys


@pytest.mark.parametrize(
    ("said", "agree", "expected"),
    [(["A\n", " A"], 3, 3), (["A\n", " A"], 2, 2), (["A\n", "\nA", "A\n"], 2, 3)],
    ids=["open", "won once merged", "already won"],
)
async def test_a_vote_recorded_with_untrimmed_keys_counts_them_as_one(monkeypatch, said, agree, expected):
    replies = iter(said)

    @action
    async def sample(question: str) -> str:
        return next(replies)

    @action
    def report(vote: Vote[str]) -> str:
        return f"{vote.key!r} {vote.tally}"

    people = [Question(name, input=str, output=str) for name in ("ann", "bo")]
    launch = start(str).parallel(sample.times(len(said)), *people, max_concurrency=1)
    voted = launch.join_vote(agree=agree, launch="all").to(Question("go_on", input=str, output=bool))
    workflow = Workflow("w", voted.to(report).finish(str))
    async with App(store="memory") as app:
        with monkeypatch.context() as patch:
            patch.setattr(keys, "_canonical", lambda value: value)
            result = await app.execute(workflow, "q")
        while result.pauses:
            pause = result.pauses[0]
            result = await (await app.resume(pause.id, True if pause.name == "go_on" else "A")).result()

    assert result.output == f"'A' {{'A': {expected:.1f}}}"
