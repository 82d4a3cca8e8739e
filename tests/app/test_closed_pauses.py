"""An answer to a closed pause is refused with the true reason, and with the id that has taken its place."""

import pytest

from quoral import App, PauseClosedError, Question, QuoralError, Workflow, action, start, to

ask = Question("ask", input=int, output=str)


@action
def book(answer: str) -> bool:
    if answer in down:
        raise OSError("the ledger is down")
    return True


down: set[str] = set()
child = Workflow("child", start(int).to(ask).to(book).finish(bool))


@pytest.fixture(params=["memory", "sqlite"])
async def app(request, tmp_path):
    down.add("bad")
    async with App(store=request.param.replace("sqlite", f"sqlite:///{tmp_path}/q.db")) as app:
        yield app


async def refusal(app, pause):
    with pytest.raises(PauseClosedError) as caught:
        await app.answer(pause.id, "yes")
    return str(caught.value).partition("takes no answer: ")[2]


@pytest.mark.parametrize("branch", [to(ask).to(book), child], ids=["own", "child"])
async def test_a_question_withdrawn_by_a_failure_names_the_failure_and_then_its_new_id(app, branch):
    flow = Workflow("wide", start(list[int]).for_each(branch).join().finish(list[bool]))
    first, old = (await app.execute(flow, [1, 2], id="w")).pauses
    with pytest.raises(QuoralError):
        await (await app.resume(first.id, "bad")).result()
    why = f"it was withdrawn when the execution {old.execution_id!r} {'was cancelled' if branch is child else 'failed'}"
    assert await refusal(app, old) == f"{why}; if a retry asks it again, it gets a new id"

    down.clear()
    [new] = (await app.execute(flow, [1, 2], id="w", retry=True)).pauses
    assert await refusal(app, old) == f"{why}; it was asked again as {new.id}"

    assert (await (await app.resume(new.id, "yes")).result()).output == [True, True]
    assert (await refusal(app, old)).endswith(f"as {new.id}, which is closed too: it has been answered")


async def test_a_question_of_a_cancelled_execution_says_so(app):
    [pause] = (await app.execute(child, 1, id="c")).pauses
    await app.cancel("c")
    assert "withdrawn when the execution 'c' was cancelled" in await refusal(app, pause)


async def test_a_question_that_a_quorum_did_not_need_promises_no_retry_even_after_a_later_failure(app):
    flow = Workflow("any", start(int).parallel(ask.times(2)).join_quorum(min=1, max=1).to(book).finish(bool))
    first, second = (await app.execute(flow, 1)).pauses
    with pytest.raises(QuoralError):
        await (await app.resume(first.id, "bad")).result()
    assert await refusal(app, second) == "it was withdrawn when its launch was decided without it"
