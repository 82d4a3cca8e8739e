"""Owns the execution `a` in the store at argv[1], and writes a step for each line of input."""

import asyncio
import os
import sys
from datetime import timedelta

from quoral.core.errors import StoreError
from quoral.stores.address import store_at
from tests.support.writes import Pen, step


async def main():
    store = store_at(sys.argv[1], lease=timedelta(seconds=float(sys.argv[2])))
    await store.open()
    pen = await Pen.create(store, "a")
    print("owning", flush=True)
    for line in sys.stdin:  # This blocks the event loop, which the lease must survive.
        if line == "fork\n" and os.fork() == 0:
            os.read(0, 1)
            os._exit(0)
        try:
            await pen.write(step())
            print("written", flush=True)
        except StoreError as error:
            print(type(error).__name__, flush=True)


asyncio.run(main())
