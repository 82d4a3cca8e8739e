import pytest

from quoral import Workflow, seconds, start
from quoral.core.errors import StepFailedError
from quoral.testing import Reply, ScriptedModel, ScriptError
from tests.models.flows import Score, alone, run, scorer


def panel(*steps):
    return Workflow("panel", start(str).parallel(*steps).join_quorum(min=2).finish(list[Score]))


async def test_an_unscripted_call_fails_verification_even_when_a_quorum_absorbs_it():
    model = ScriptedModel({"b": Score(score=1), "c": Score(score=2)}, delay=seconds(1))
    result = await run(panel(scorer("a"), scorer("b"), scorer("c")), model)
    assert len(result.output) == 2
    with pytest.raises(ScriptError, match="a called the model, but the script has no reply"):
        model.verify()


async def test_an_unused_reply_fails_verification():
    model = ScriptedModel({"scorer": [Score(score=1), Score(score=2)], "other": "x"})
    await run(alone(scorer()), model)
    with pytest.raises(ScriptError, match="1 of the replies for scorer went unused\nother never called"):
        model.verify()
    model.verify(allow_unused=True)


async def test_a_call_past_the_end_of_a_list_fails():
    model = ScriptedModel({"scorer": [Reply(text="junk")]})
    with pytest.raises(StepFailedError, match="more often than its list"):
        await run(alone(scorer()), model)


async def test_a_reply_that_does_not_fit_is_the_scripts_fault_and_is_not_repaired():
    model = ScriptedModel({"scorer": ["a", "b"]})
    with pytest.raises(StepFailedError, match=r"Reply\(\[...\]\)"):
        await run(alone(scorer(output=list[str])), model)
    assert len(model.requests) == 1


async def test_a_reply_function_sees_its_request_and_delays_set_the_order():
    def reply(request):
        copy = request.step.copy_number
        return Reply(Score(score=copy + len(request.input)), delay=seconds(10 - copy))

    result = await run(panel(scorer().times(3)), ScriptedModel(default=reply))
    assert [answer.score for answer in result.output] == [5, 4]
    assert result.duration == seconds(8)


async def test_a_script_stands_in_for_a_steps_own_model_without_a_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    agent = scorer(model="openai:gpt-6.1-terra")
    model = ScriptedModel({agent: {"score": 3}})
    assert (await run(alone(agent), model)).output == Score(score=3)
    model.verify()


def test_a_script_gives_way_to_a_configured_model_and_says_when_it_does_not(monkeypatch, capsys):
    model = ScriptedModel()
    assert model.unless_configured() is model
    assert "scripted" in capsys.readouterr().err
    monkeypatch.setenv("QUORAL_MODEL", "openai:gpt-6.1-terra")
    assert model.unless_configured() == "openai:gpt-6.1-terra"
    assert not capsys.readouterr().err
