from quoral import App, Workflow, action, start
from quoral.journal import cuts


@action
async def same(number: int) -> int:
    return number


child = Workflow("child", start(int).to(same).finish(int))
parent = Workflow("parent", start(list[int]).for_each(child).join().finish(list[int]))


async def test_forking_inside_every_child_takes_work_in_proportion_to_their_number(monkeypatch):
    walks, prefixes, counts = [], cuts.prefixes, []
    monkeypatch.setattr(cuts, "prefixes", lambda path: walks.append(path) or prefixes(path))
    async with App(store="memory") as app:
        for size in (10, 40):
            walks.clear()
            source = await app.execute(parent, list(range(size)))
            assert (await (await app.fork(parent, source.id, from_step="same")).result()).output == source.output
            counts.append(len(walks))
    assert counts[1] <= 4 * counts[0]
