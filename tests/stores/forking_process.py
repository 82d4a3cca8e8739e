"""Forks with a store open and busy, as a server does that loads its application first. Prints what each side saw."""

import asyncio
import gc
import os
import sys
import threading
from datetime import timedelta

from quoral.core.errors import StoreError
from quoral.stores.address import store_at
from tests.support.writes import Pen, step


async def as_child(store, name, tell, hear):
    for call in (store.read("parent"), Pen.create(store, "lost")):
        try:
            await call
        except StoreError as error:
            assert "before this process was forked" in str(error)
        else:
            raise AssertionError("the inherited store was used")
    await store.open()
    gc.collect()
    assert await store.claim("parent") is None
    pen = await Pen.create(store, name)
    os.write(tell, b".")
    os.read(hear, 1)
    await pen.write(step("after the parent closed"))


async def keep_writing(pen, stop):
    while not stop.is_set():
        await pen.write(step())
        await pen.store.read("parent", pen.position - 1)
    return pen.position


def main(address):
    store, loop, stop = store_at(address, lease=timedelta(seconds=30)), asyncio.new_event_loop(), threading.Event()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def submit(work):
        return asyncio.run_coroutine_threadsafe(work, loop)

    submit(store.open()).result()
    writing = submit(keep_writing(submit(Pen.create(store, "parent")).result(), stop))
    (ready, tell), (hear, go_on), children = os.pipe(), os.pipe(), []
    for name in ("first", "second"):
        if not (pid := os.fork()):
            try:
                asyncio.run(as_child(store, name, tell, hear))
            finally:
                os.write(tell, b".")
            sys.exit()
        children.append(pid)
        os.read(ready, 1)
    stop.set()
    print(writing.result())
    submit(store.close()).result()
    os.write(go_on, b"..")
    sys.exit(sum(os.waitpid(pid, 0)[1] != 0 for pid in children))


if __name__ == "__main__":
    main(sys.argv[1])
