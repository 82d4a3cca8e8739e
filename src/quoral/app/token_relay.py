"""Carries streamed text between processes, through the store's `TokenChannel`.

An owner publishes only for trees that another process is subscribed to. For each new subscription it publishes the
calls in flight again from their start, and listeners drop by offset what they already have. An empty token ends a
call's text, so that a listener can hold back the journal's `CallEnded` until the last piece has come.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from quoral.app.observers import log
from quoral.app.tokens import CallText, LiveTexts, TextReader, joined
from quoral.core.errors import StoreError
from quoral.journal.events import CallEnded, Token
from quoral.stores.contract import Topic
from quoral.stores.tokens import KEEP_SECONDS, SUBSCRIPTION_SECONDS, TokenChannel

RELAY_SECONDS = 0.025
"""The tokens that arrive within this time are written together."""
CLOSE_SECONDS = 1.0


class TokenRelay:
    """The owner's side."""

    def __init__(self, channel: TokenChannel, texts: LiveTexts, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `roots` has changed."""
        self.channel = channel
        self.roots: set[str] = set()
        """The trees that other processes follow."""
        self.own_prefix = os.urandom(8).hex()
        """What the names of this app's own listeners start with."""
        self._texts = texts
        self._on_change = on_change
        self._subscriptions: dict[str, str] = {}
        self._readers: dict[tuple[str, str], TextReader] = {}
        self._outbox: dict[tuple[str, str], list[Token]] = {}
        """By the ids of an execution and its root."""
        self._leaving: list[str] = []
        self._is_stale = False
        self._sweep_at = 0.0
        self._writing = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def store_changed(self, topic: Topic) -> None:
        if topic == "mail":
            self._is_stale = True
            self._wake()

    def offer(self, text: CallText) -> None:
        """Note that `text`, of one of `roots`, has grown."""
        key = text.execution_id, text.call
        if key not in self._readers:
            self._readers[key] = TextReader(text)
        self._wake()

    def end(self, execution_id: str, root_id: str, ended: CallEnded) -> None:
        reader = self._readers.pop((execution_id, ended.key), None)
        if reader is not None:
            self._collect(reader)
        last = Token(ended.at, ended.path, step="", text="", call=ended.key)
        self._outbox.setdefault((execution_id, root_id), []).append(last)
        self._wake()

    def unsubscribe(self, listener: str) -> None:
        self._leaving.append(listener)
        self._wake()

    async def aclose(self) -> None:
        try:
            with suppress(TimeoutError, StoreError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self._write()
        finally:
            if self._task is not None:
                self._task.cancel()
                await asyncio.wait([self._task])

    def _wake(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work(), name="quoral token relay")

    async def _work(self) -> None:
        while self._is_stale or self._outbox or self._leaving or self._readers:
            try:
                if self._is_stale:
                    await self._refresh()
                await self._write()
            except StoreError as error:
                log.debug("tokens were not relayed: %s", error)
            await asyncio.sleep(RELAY_SECONDS)

    async def _refresh(self) -> None:
        self._is_stale = False
        found = await self.channel.subscriptions()
        earlier = self._subscriptions
        current = {name: root_id for name, root_id in found.items() if not name.startswith(self.own_prefix)}
        if current != earlier:
            self._subscriptions, self.roots = current, set(current.values())
            self._readers = {
                key: reader
                for key, reader in self._readers.items()
                if reader.text.root_id in self.roots and key[0] in self._texts.running
            }
            for root_id in {current[name] for name in current.keys() - earlier.keys()}:
                for text in self._texts.below(root_id):
                    self._readers[text.execution_id, text.call] = TextReader(text)
            self._on_change()
        now = asyncio.get_running_loop().time()
        if earlier.keys() - current.keys() or (current and now >= self._sweep_at):
            self._sweep_at = now + KEEP_SECONDS
            await self.channel.sweep()

    def _collect(self, reader: TextReader) -> None:
        if unread := reader.read():
            self._outbox.setdefault((reader.text.execution_id, reader.text.root_id), []).append(joined(unread))

    async def _write(self) -> None:
        async with self._writing:
            for reader in self._readers.values():
                self._collect(reader)
            outbox, leaving, self._outbox, self._leaving = self._outbox, self._leaving, {}, []
            for (execution_id, root_id), tokens in outbox.items():
                await self.channel.publish(execution_id, root_id, tokens)
            for listener in leaving:
                await self.channel.unsubscribe(listener)
            if leaving:
                await self.channel.sweep()


class Subscription:
    """One listener's side."""

    def __init__(self, relay: TokenRelay) -> None:
        self._relay = relay
        self._name: str | None = None
        self._root_id = ""
        self._renewed_at = 0.0
        self._cursors: dict[str, int] = {}
        self._texts: dict[tuple[str, str], tuple[CallText, int]] = {}
        """With the length of each."""
        self._ended: set[tuple[str, str]] = set()

    @property
    def has_begun(self) -> bool:
        return self._name is not None

    async def renew(self, root_id: str) -> None:
        """Subscribe, or extend the subscription if that is due. A failure costs only tokens."""
        now = asyncio.get_running_loop().time()
        age = now - self._renewed_at
        if self._name is None or age > SUBSCRIPTION_SECONDS * 0.9:  # A new name makes owners publish from the start.
            self._name = self._relay.own_prefix + os.urandom(8).hex()
        elif age < SUBSCRIPTION_SECONDS / 3:
            return
        self._root_id, self._renewed_at = root_id, now
        try:
            await self._relay.channel.subscribe(self._name, root_id)
        except StoreError as error:
            log.debug("could not subscribe to tokens: %s", error)

    def close(self) -> None:
        if self._name is not None:
            self._relay.unsubscribe(self._name)
            self._name = None

    async def receive(self, execution_id: str, offer: Callable[[CallText], None]) -> None:
        """Read what the owner of an execution has published, and `offer` each text that is about to grow."""
        after = self._cursors.get(execution_id, 0)
        tokens, self._cursors[execution_id] = await self._relay.channel.read(execution_id, after)
        for token in tokens:
            key = execution_id, token.call
            if not token.text:
                self._ended.add(key)
                self._texts.pop(key, None)
            elif key not in self._ended:
                text, length = self._texts.get(key) or (CallText(execution_id, self._root_id, token.call), 0)
                if token.offset <= length < token.offset + len(token.text):
                    offer(text)
                    text.tokens.append(replace(token, text=token.text[length - token.offset :]))
                    self._texts[key] = text, token.offset + len(token.text)

    def has_ended(self, execution_id: str, call: str) -> bool:
        return (execution_id, call) in self._ended
