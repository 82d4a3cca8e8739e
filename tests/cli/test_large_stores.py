"""Commands on many executions do not go to the store once for each."""

import asyncio
import json
from pathlib import Path

from quoral import App, Question, Workflow, action, start
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.stranded import check_unfinished
from tests.cli.commands import quoral as quoral

asked = start(int).to(Question("approve", input=int, output=bool))
refund = Workflow("refund", asked.finish(bool))


@action
async def note(number: int) -> str:
    return str(number)


async def test_a_check_lists_only_what_is_unfinished_and_reads_it_together(monkeypatch):
    async with App(store="memory") as app:
        await app.execute(Workflow("done", start(int).to(note).finish(str)), 1)
        assert len([row async for row in app.map(refund, range(5))]) == 5
        monkeypatch.setattr(app.store, "read", None)
        found = await check_unfinished(app.store, Catalog([Workflow("refund", asked.to(note).finish(str)).plan]))
    assert (found.fitting, found.stranded, found.others) == (5, [], {})


def test_a_file_of_answers_is_recorded_for_several_trees_at_once_and_in_order_within_each(quoral, monkeypatch):
    panel = Workflow(
        "panel", start(list[int]).for_each(Question("go", input=int, output=bool)).join().finish(list[bool])
    )
    with App() as app:
        trees = [[pause.id for pause in app.execute_sync(panel, [1, 2]).pauses] for _ in range(3)]
    Path("answers.jsonl").write_text(
        "\n".join(json.dumps({"pause": id, "answer": True}) for ids in trees for id in ids)
    )
    answer, order = App.answer, []

    async def noted(app, pause_id, value):
        order.append(pause_id)
        await asyncio.sleep(0)
        await answer(app, pause_id, value)

    monkeypatch.setattr(App, "answer", noted)
    assert "6 answered" in quoral("answer", "--each", "answers.jsonl").err
    assert order[:3] == [first for first, _ in trees]
