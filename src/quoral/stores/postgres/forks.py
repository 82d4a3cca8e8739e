"""Keeps a forked child away from its parent's connections.

When the child's copy of a connection is collected, the driver closes the session on the socket that both share.
While the copy stays open, it hides the parent's death from the server. So the child detaches each socket.
"""

import asyncio
import os
from typing import Any
from weakref import WeakKeyDictionary

import asyncpg

_transports: WeakKeyDictionary[object, asyncio.Transport] = WeakKeyDictionary()


class ForkSafeConnection(asyncpg.Connection):
    def __init__(self, protocol: Any, transport: asyncio.Transport, *rest: Any) -> None:
        super().__init__(protocol, transport, *rest)
        _transports[self] = transport


def _detach_sockets() -> None:
    # The descriptors stay taken, because the copies will write to them and close them.
    for transport in list(_transports.values()):
        if not transport.is_closing() and (socket := transport.get_extra_info("socket")) is not None:
            with open(os.devnull, "r+b") as nowhere:
                os.dup2(nowhere.fileno(), socket.fileno(), inheritable=False)
    _transports.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_sockets)
