"""Where one listener's tokens come from: this process's calls, and a subscription to those of other processes."""

import asyncio
from collections.abc import Collection, Iterable

from quoral.app.token_relay import RELAY_SECONDS, Subscription
from quoral.app.tokens import CallText, TextReader
from quoral.journal.events import Token
from quoral.results.stream import Labeller

TAIL_SECONDS = 1.0
"""How long, between two polls, a listener waits for the last tokens of calls that have ended in another process."""


class TokenSource:
    def __init__(self, running: Collection[str], subscription: Subscription | None) -> None:
        """`running` holds the ids of the executions that this process runs."""
        self.waited = 0.0
        """The seconds spent in `wait_for_rest`."""
        self._wait_limit = TAIL_SECONDS
        self._running = running
        self._subscription = subscription
        self._written_here: set[str] = set()
        """The executions that this process has run since the last poll."""
        self._readers: dict[tuple[str, str], TextReader] = {}
        self._grown: dict[tuple[str, str], None] = {}

    def offer(self, text: CallText) -> None:
        key = text.execution_id, text.call
        if key not in self._readers:
            self._readers[key] = TextReader(text)
        self._grown[key] = None

    def note_local_commit(self, execution_id: str) -> None:
        self._written_here.add(execution_id)

    def take_grown(self) -> Iterable[tuple[str, str]]:
        """The execution and the key of each call that was offered since the last time."""
        grown, self._grown = self._grown, {}
        return grown

    def read(self, execution_id: str, call: str) -> list[Token]:
        reader = self._readers.get((execution_id, call))
        return [] if reader is None else reader.read()

    def forget(self, execution_id: str, call: str) -> None:
        self._readers.pop((execution_id, call), None)

    async def poll(self, root_id: str, unfinished: Iterable[Labeller]) -> bool:
        """Fetch the tokens of those that do not run here, and say whether any of them has a call in flight."""
        elsewhere = [source for source in unfinished if self._is_elsewhere(source.execution_id)]
        self._written_here.clear()
        self._wait_limit = self.waited + TAIL_SECONDS
        if self._subscription is None or not (elsewhere or self._subscription.has_begun):
            return False
        subscription, calling = self._subscription, [source for source in elsewhere if source.open_calls]
        await subscription.renew(root_id)
        for source in calling:
            await subscription.receive(source.execution_id, self.offer)
        return bool(calling)

    async def wait_for_rest(self, execution_id: str, call: str) -> None:
        """Fetch the last tokens of a call whose end is in the journal, if it ran in another process."""
        subscription, now = self._subscription, asyncio.get_running_loop().time
        if subscription is None or not subscription.has_begun or not self._is_elsewhere(execution_id):
            return
        while not subscription.has_ended(execution_id, call):
            began = now()
            await subscription.receive(execution_id, self.offer)
            if subscription.has_ended(execution_id, call) or self.waited >= self._wait_limit:
                return
            await asyncio.sleep(RELAY_SECONDS)
            self.waited += now() - began

    def close(self) -> None:
        if self._subscription is not None:
            self._subscription.close()
            self._subscription = None

    def _is_elsewhere(self, execution_id: str) -> bool:
        return execution_id not in self._running and execution_id not in self._written_here
