"""The jobs. Each prepares its store, and gives the function that is timed, which takes a new name for each run."""

import asyncio
import base64
import csv
import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.features import changed, flows
from benchmarks.features.interfaces import Command, Http, Interface, Library, concurrently
from quoral import App, testing, tuning
from quoral.journal.events import UndoFinished

RUNS = ("first", "second", "third")
ALL = (Library, Command, Http)
Run = Callable[[str], Awaitable[None]]


@dataclass(frozen=True)
class Job:
    prepare: Callable[..., Awaitable[Run]]
    title: str
    size: int
    interfaces: tuple[type[Interface], ...]


JOBS: dict[str, Job] = {}


def job(title: str, size: int, *interfaces: type[Interface]):
    def add(prepare: Callable[..., Awaitable[Run]]) -> None:
        JOBS[prepare.__name__] = Job(prepare, title, size, interfaces)

    return add


def one(via: Interface, workflow: str, value: object, output: object, **options: object) -> Run:
    async def run(name: str) -> None:
        assert await via.execute(workflow, value, id=name, **options) == output

    return run


def many(via: Interface, size: int, **options: object) -> Run:
    async def run(name: str) -> None:
        assert len(set(await via.map("single", range(size), id=name, **options))) == size

    return run


async def store_batch(via: Interface, workflow, size: int, id: str, **options: object) -> list:
    return [row async for row in via.app.map(workflow, range(size), id=id, max_concurrency=200, **options)]


@job("Answering under changed code, executions", 50, Library, Http)
async def versions(via: Library | Http, size: int) -> Run:
    paused = {name: await store_batch(via, flows.refund, size, name) for name in RUNS}
    via.code = changed
    app = await via.stack.enter_async_context(App(store=via.address, workflows=[changed.refund]))

    async def answer(row) -> str:
        if isinstance(via, Http):
            await via.request(f"/v1/pauses/{row.pauses[0].id}/answer", {"answer": True})
            return await via.execute("refund", int(row.pauses[0].input), id=row.id)
        return (await (await app.resume(row.pauses[0].id, True)).result()).output

    async def run(name: str) -> None:
        assert await concurrently(answer, paused[name]) == ["settled"] * size

    return run


@job("`check --store`, paused executions", 300, Command)
async def check(via: Command, size: int) -> Run:
    await store_batch(via, flows.refund, size, "paused")

    async def run(name: str) -> None:
        assert f"fits {size} of" in via.quoral("check", changed.__file__, "--store", via.address)

    return run


@job("Reuse of a launch, agents", 200, Library, Command)
async def reuse(via: Interface, size: int) -> Run:
    await via.app.execute(flows.wide, size, id="source")

    async def run(name: str) -> None:
        assert await via.execute("wide", size, id=name, reuse="source") == size
        assert (await via.app.store.summary(name)).spend.calls == 0

    return run


@job("Redo after a prompt has changed, rows", 40, Library, Command)
async def redo(via: Interface, size: int) -> Run:
    for name in RUNS:
        await via.map("drafted", range(size), id=name)
    via.code = changed

    async def run(name: str) -> None:
        assert await via.map("drafted", range(size), id=name, on_change="redo") == ["short"] * size

    return run


@job("Fork after a launch, children", 100, Library, Command)
async def fork(via: Library | Command, size: int) -> Run:
    await via.app.execute(flows.tree, size, id="source")

    async def run(name: str) -> None:
        if isinstance(via, Command):
            assert via.quoral("runs", "fork", "source", via.target("tree"), "--from", "count") == f"{size}\n"
        else:
            assert (await (await via.app.fork(flows.tree, "source", from_step="count")).result()).output == size

    return run


@job("Fork inside each child, children", 40, Library)
async def fork_inside(via: Library, size: int) -> Run:
    await via.app.execute(flows.tree, size, id="source")

    async def run(name: str) -> None:
        result = await (await via.app.fork(flows.tree, "source", from_step="writer")).result()
        assert result.output == result.spend.reused_calls == size

    return run


@job("Export, children", 100, Command)
async def export(via: Command, size: int) -> Run:
    await via.app.execute(flows.tree, size, id="source")

    async def run(name: str) -> None:
        assert f"draft {size - 1}" in via.quoral("runs", "export", "source")

    return run


async def exported(via: Interface, size: int) -> Path:
    await via.app.execute(flows.tree, size, id="source")
    Command(via.folder, via.stack).quoral("runs", "export", "source", "--output", "source.json")
    return via.folder / "source.json"


@job("Import, children", 100, Command)
async def importing(via: Command, size: int) -> Run:
    file = await exported(via, size)

    async def run(name: str) -> None:
        address = f"sqlite:///{via.folder}/{name}.db"
        via.quoral("runs", "import", str(file), "--store", address)
        async with App(store=address) as app:
            assert (await app.store.summary("source")).spend.calls == size

    return run


@job("Replay, children", 50, Library)
async def replay(via: Library, size: int) -> Run:
    file = await exported(via, size)

    async def run(name: str) -> None:
        assert (await testing.replay(flows.tree, file)).output == size

    return run


@job("`join_best`, branches", 500, *ALL)
async def best(via: Interface, size: int) -> Run:
    return one(via, "best", size, size - 1)


@job("One revision of each answer, branches", 100, *ALL)
async def revisions(via: Interface, size: int) -> Run:
    return one(via, "revised", size, size)


@job("Undo of all but the winner, branches", 100, *ALL)
async def undo(via: Interface, size: int) -> Run:
    async def run(name: str) -> None:
        assert await via.execute("booking", size, id=name) == size - 1
        assert sum(type(event) is UndoFinished for event in await via.app.store.read(name)) == size - 1

    return run


@job("`tune` of two models, questions", 100, Library, Command)
async def tune(via: Library | Command, size: int) -> Run:
    chance = random.Random(0)

    def answers(keys: str, count: int, tokens: int) -> list:
        return [[key, tokens] for key in chance.choices(keys, k=count)]

    rows = ({"small": answers("AAAAAABC", 5, 200), "large": answers("AAAAAAAAAB", 3, 3000)} for _ in range(size))
    file = via.write_lines("answers.jsonl", ({"answers": row, "gold": "A"} for row in rows))

    async def run(name: str) -> None:
        if isinstance(via, Command):
            assert json.loads(via.quoral("tune", file, "--json"))["panel"]["branches"]
        else:
            assert tuning.tune(file).panel.branches

    return run


@job("`record` of a vote of four, and `tune` from the store, rows", 20, Command)
async def record(via: Command, size: int) -> Run:
    file = via.write_lines("rows.jsonl", range(size))

    async def run(name: str) -> None:
        via.quoral("record", via.target("jury"), "--each", file, "--sample", str(size), "--id", name, "--yes")
        assert json.loads(via.quoral("tune", "--batch", name, "--json"))["panel"]["branches"]

    return run


@job("`compare`, rows of each batch", 100, Library, Command)
async def compare(via: Library | Command, size: int) -> Run:
    for batch in ("old", "new"):
        await store_batch(via, flows.single, size, batch)
    gold = via.write_lines("gold.jsonl", ({"input": number, "gold": f"draft {number}"} for number in range(size)))

    async def run(name: str) -> None:
        if isinstance(via, Command):
            assert json.loads(via.quoral("compare", "old", "new", "--gold", gold, "--json"))["paired"] == size
        else:
            assert (await tuning.compare(via.app.store, "old", "new", gold=gold)).paired == size

    return run


@job("Three tags on each, executions", 60, *ALL)
async def tags(via: Interface, size: int) -> Run:
    return many(via, size, tags={"customer": "acme", "plan": "pro", "region": "eu"})


@job("`spend --tag`, customers", 100, Command)
async def spend(via: Command, size: int) -> Run:
    await concurrently(lambda number: via.app.execute(flows.single, 1, tags={"customer": str(number)}), range(size))

    async def run(name: str) -> None:
        assert via.quoral("spend", "--tag", "customer", "--per", "day", "--json").count('"calls"') >= size

    return run


@job("Paging through a tag's executions, executions", 200, Http)
async def listing(via: Http, size: int) -> Run:
    await store_batch(via, flows.refund, size, "paused", tags={"customer": "acme"})

    async def run(name: str) -> None:
        page = await via.request("/v1/executions?tag=customer=acme")
        found = len(page["data"])
        while page["next"]:
            page = await via.request(f"/v1/executions?tag=customer=acme&before={page['next']}")
            found += len(page["data"])
        assert found == size

    return run


@job("One keyed budget, executions", 60, *ALL)
async def budgets(via: Interface, size: int) -> Run:
    return many(via, size, budget={"usd": 1000, "key": "acme", "per": "day"})


@job("One thread with `max_history=20`, turns", 30, Library, Http)
async def thread(via: Interface, size: int) -> Run:
    async def run(name: str) -> None:
        for turn in range(size):
            assert await via.execute("chat", turn, thread=name)

    return run


@job("One thread, turns that are sent at once", 20, Library, Http)
async def queue(via: Interface, size: int) -> Run:
    async def run(name: str) -> None:
        assert all(await asyncio.gather(*(via.execute("chat", turn, thread=name) for turn in range(size))))

    return run


@job("One more turn of a thread, earlier turns", 30, Command)
async def turn(via: Command, size: int) -> Run:
    for turn in range(size):
        await via.app.execute(flows.chat, turn, thread="long")
    return one(via, "chat", size, "word " * 40, thread="long")


@job("`context.charge` in one step under a budget, charges", 100, *ALL)
async def charge(via: Interface, size: int) -> Run:
    async def run(name: str) -> None:
        await via.execute("charged", size, id=name, budget={"usd": 1000, "key": "acme", "per": "day"})
        assert (await via.app.store.summary(name)).spend.calls == size

    return run


@job("Streaming one answer to a listener, tokens", 3000, Library, Http)
async def tokens(via: Library | Http, size: int) -> Run:
    async def run(name: str) -> None:
        texts = []
        async for kind, text in via.follow("story", size, id=name):
            if kind == "call_started":
                await via.execute("cue", size)
            texts += [text] * (kind == "token")
        assert "".join(texts) == "word " * size

    return run


@job("A finished CSV batch run again, rows", 200, Command)
async def rerun(via: Command, size: int) -> Run:
    (via.folder / "rows.csv").write_text("input,note\n" + "".join(f"{number},a note\n" for number in range(size)))
    words = ["run", via.target("single"), "--each", "rows.csv", "--output", "out.csv"]
    via.quoral(*words)

    async def run(name: str) -> None:
        via.quoral(*words)
        assert (via.folder / "out.csv").read_text().count("finished") == size

    return run


@job("`pauses --output` and `answer --each` in CSV, rows", 100, Command)
async def review(via: Command, size: int) -> Run:
    for name in RUNS:
        await store_batch(via, flows.refund, size, name)

    async def run(name: str) -> None:
        sheet = via.folder / f"{name}.csv"
        via.quoral("pauses", "--batch", name, "--output", sheet.name)
        rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
        with sheet.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {"answer": "yes"} for row in rows)
        via.quoral("answer", "--each", sheet.name)
        assert len(rows) == size and not await via.app.store.count_pauses(now=0, map_id=name)

    return run


@job("A `File` that an agent sees, MB", 1, *ALL)
async def files(via: Interface, size: int) -> Run:
    data = base64.b64encode(random.Random(0).randbytes(size * 10**6)).decode()
    return one(via, "viewing", {"data": data, "media_type": "image/png"}, size * 10**6)


@job("Exact values: a date, a `Decimal` and a set under `Any`, entries", 3000, *ALL)
async def values(via: Interface, size: int) -> Run:
    return one(via, "ledger", size, size)
