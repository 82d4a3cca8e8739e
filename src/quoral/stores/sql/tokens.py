"""The token channel on any SQL database. Its rows bypass the committer, so they never wait for the disk."""

import time
from collections.abc import Sequence
from typing import Protocol

from msgspec import json

from quoral.journal.events import Token
from quoral.stores.sql.database import Row
from quoral.stores.tokens import KEEP_SECONDS, SUBSCRIPTION_SECONDS, TokenChannel

_SUBSCRIBE = f"""
    INSERT INTO subscriptions VALUES (:listener, :root_id, [now] + {SUBSCRIPTION_SECONDS})
    ON CONFLICT (listener) DO UPDATE SET expires_at = excluded.expires_at"""
_PUBLISH = "INSERT INTO tokens VALUES (:execution_id, :number, :root_id, [now], :data)"
_READ = "SELECT number, data FROM tokens WHERE execution_id = :execution_id AND number > :after ORDER BY number"
_SWEEP = f"""
    DELETE FROM tokens
    WHERE at < [now] - {KEEP_SECONDS} OR root_id NOT IN (SELECT root_id FROM subscriptions WHERE expires_at > [now])"""
_DECODER = json.Decoder(list[Token])


class RunStatement(Protocol):
    async def __call__(self, query: str, **parameters: object) -> Sequence[Row]: ...


class SqlTokenChannel(TokenChannel):
    def __init__(self, run: RunStatement, announcement: str | None) -> None:
        """`announcement` is the statement that wakes other owners, unless any commit does."""
        self._run = run
        self._announcement = announcement
        self._number = 0

    async def subscribe(self, listener: str, root_id: str) -> None:
        await self._run(_SUBSCRIBE, listener=listener, root_id=root_id)
        if self._announcement is not None:
            await self._run(self._announcement)

    async def unsubscribe(self, listener: str) -> None:
        await self._run("DELETE FROM subscriptions WHERE listener = :listener", listener=listener)

    async def subscriptions(self) -> dict[str, str]:
        rows = await self._run("SELECT listener, root_id FROM subscriptions WHERE expires_at > [now]")
        return {row[0]: row[1] for row in rows}

    async def publish(self, execution_id: str, root_id: str, tokens: Sequence[Token]) -> None:
        # SQLite would use a serial number again after a sweep. The time also rises from one owner to the next.
        number = self._number = max(self._number + 1, time.time_ns())
        await self._run(_PUBLISH, execution_id=execution_id, number=number, root_id=root_id, data=json.encode(tokens))

    async def read(self, execution_id: str, after: int) -> tuple[list[Token], int]:
        rows = await self._run(_READ, execution_id=execution_id, after=after)
        return [token for _, data in rows for token in _DECODER.decode(data)], rows[-1][0] if rows else after

    async def sweep(self) -> None:
        await self._run(_SWEEP)
        await self._run("DELETE FROM subscriptions WHERE expires_at <= [now]")
