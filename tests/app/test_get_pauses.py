from quoral import App, Question, Workflow, start


async def test_a_result_lists_only_the_questions_that_can_still_be_answered():
    signers = [Question(name, input=str, output=bool) for name in "abc"]
    flow = Workflow("signing", start(str).parallel(*signers).join_quorum(min=2).finish(list[bool]))
    async with App(store="memory") as app:
        first, second, third = (await app.execute(flow, "contract", id="one")).pauses
        await app.answer(first.id, True)
        assert [pause.id for pause in (await app.get("one")).pauses] == [second.id, third.id]
        await app.answer(second.id, True)
        assert (await app.get("one")).pauses == []
