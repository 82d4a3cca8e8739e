"""Scores and revisions in spans and exports, and when the code changes under an open execution."""

import json
import math

import pytest

from quoral import Agent, App, FlowChangedError, Question, Workflow, arbiter, start
from quoral.results.export import archive_json
from quoral.testing import ScriptedModel
from tests.app.test_telemetry import Collector

writer = Agent("writer", input=str, output=str)


@arbiter
def is_long(answer: str) -> bool:
    return len(answer) > 1


def joined(branch=writer, *, revisions=1, score=len):
    return start(str).parallel(branch).accepted_by(is_long, revisions=revisions).join_best(score=score)


def script():
    return ScriptedModel({writer: ["a", "abc"]})


async def test_spans_have_the_score_and_each_revision():
    collector = Collector()
    async with collector.app({writer: ["a", "abc"]}) as app:
        await app.execute(Workflow("w", joined().finish(str)), "x")
    spans = [span for _, span in collector.spans()]
    (branch,) = (span.attributes for span in spans if span.name == "branch writer")
    assert (branch["quoral.branch.score"], branch["quoral.branch.revisions"]) == (3, 1)
    runs = [span.attributes.get("quoral.step.revision") for span in spans if span.name == "invoke_agent writer"]
    assert runs == [None, 1]


async def test_an_export_with_an_infinite_score_is_valid_json(tmp_path):
    async with App(model=script(), store=f"sqlite:///{tmp_path}/store.db") as app:
        done = await app.execute(Workflow("w", joined(score=lambda answer: -math.inf).finish(str)), "x")
        result = await app.get(done.id)
    assert result.launches[0].branches[0].score == -math.inf
    assert '"revisions": 1' in json.dumps(archive_json(result), allow_nan=False, default=str)


@pytest.mark.parametrize("change", [{"revisions": 2}, {"score": hash}], ids=lambda change: next(iter(change)))
async def test_a_launch_that_has_been_judged_does_not_go_on_under_another_scorer_or_other_revisions(change):
    def paused(path):
        return Workflow("w", path.to(Question("go", input=str, output=bool)).finish(bool))

    async with App(model=script(), store="memory") as app:
        await app.execute(paused(joined()), "x", id="one")
        with pytest.raises(FlowChangedError, match=next(iter(change))):
            await app.execute(paused(joined(**change)), "x", id="one")
