from quoral import App, Question, Workflow, action, start
from quoral.engine.tree.admission import SPARE_CHILDREN
from quoral.journal.events import ChildStarted

WIDTH = 2 * SPARE_CHILDREN


@action
async def numbers(count: int) -> list[int]:
    return list(range(count))


def tree_of(step):
    child = Workflow("child", start(int).to(step).finish(int))
    return Workflow("tree", start(int).to(numbers).for_each(child).join().finish(list[int]))


async def test_a_wide_launch_creates_its_children_as_the_queue_shortens():
    stored = []

    @action
    async def count_stored(number: int) -> int:
        if number == 0:
            stored.extend(event for event in await app.store.read("run") if type(event) is ChildStarted)
        return number

    async with App(store="memory") as app:
        result = await app.execute(tree_of(count_stored), WIDTH, id="run")

    assert result.output == list(range(WIDTH))
    assert 10 < len(stored) <= 10 + SPARE_CHILDREN


async def test_children_that_wait_for_people_hold_back_no_others():
    async with App(store="memory") as app:
        result = await app.execute(tree_of(Question("rate", input=int, output=int)), WIDTH)

    assert len(result.pauses) == WIDTH
