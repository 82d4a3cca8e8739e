"""A process that runs a tree of paid calls: `python -m tests.models.victim STORE URL`."""

import asyncio
import sys
from urllib.parse import urlsplit

from quoral import Agent, App, Budget, Price, ProviderLimits, Workflow, seconds, start

SLOTS = 3
label = Agent("label", input=str, settings={"max_tokens": 100})
child = Workflow("child", start(str).to(label).finish(str))
tree = Workflow("tree", start(list[str]).for_each(child, placement="any_instance").join().finish(list[str]))


def app_on(store, url):
    """A call costs ten cents at most."""
    return App(
        store=store,
        model=f"any@{url}",
        lease=seconds(5),
        prices={"any": Price(input=0, output=1000)},
        limits={urlsplit(url).netloc: ProviderLimits(max_concurrent_calls=SLOTS)},
    )


async def start_tree(app):
    return await app.start(tree, ["x"] * 30, id="tree", budget=Budget(usd=1))


async def main(store, url):
    async with app_on(store, url) as app:
        await (await start_tree(app)).result()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
