"""Pairs an execution's requests, questions and children with those of the execution that it reuses.

Each record of the source serves once. A pairing is journalled with a copy of the answer, so it holds after a crash and
after the source is pruned. What the source itself reused serves too, so a failed attempt in between loses nothing.

A request takes the answer of its own step or copy if there is one, and otherwise, once
the others have had their chance, any that is left.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import chain, islice
from math import inf
from typing import TypeVar, cast

from msgspec.structs import replace

from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.errors import StoreError
from quoral.core.paths import ROOT, StepPath, split
from quoral.core.runtime import Input
from quoral.engine.answer_order import AnswerOrder
from quoral.engine.services import Services
from quoral.engine.writer import JournalWriter
from quoral.journal import events as ev
from quoral.journal.answers import RecordedAnswers, RecordedTurn, answer_id, question_digest, sources_of
from quoral.journal.requests import RequestKey, request_key

T = TypeVar("T")

LONGEST_WAIT = 1.0
"""Seconds for which a request waits to see whether reused answers decide its race."""
MOST_SOURCES = 20
"""How many journals one execution reads, nearest first."""
_WHOLE = StepPath("/")
"""Where a child's source is when that is the reused execution itself."""


class Reuse:
    def __init__(self, services: Services, journal: JournalWriter, source_id: str) -> None:
        """An empty `source_id` has no answers."""
        self.order = AnswerOrder(services.clock, lambda: len(journal.events) + journal.committed)
        self._services = services
        self._journal = journal
        self._source_id = source_id
        self._source = None if source_id else RecordedAnswers(())
        self._reading = asyncio.Lock()
        self._paired = {event.path: event for event in journal.events if type(event) is ev.RecordReused}
        self._used = {event.source for event in self._paired.values() if event.execution_id == source_id}
        self._served = {
            answer_id(event, self._paired[event.path].source)
            for event in journal.events
            if type(event) is ev.RequestMade and event.path in self._paired
        }
        self._by_copy: dict[RequestKey, dict[tuple[int, int | None], list[RecordedTurn]]] = {}
        self._leftovers: dict[tuple[RequestKey, str, str], Iterator[RecordedTurn]] = {}
        self._child_paths: dict[tuple[str, bytes], list[StepPath]] | None = None
        self._lost_until = 0.0

    async def source(self) -> RecordedAnswers:
        if self._source is None:
            async with self._reading:
                if self._source is None:
                    self._source = await self._read_sources()
        return self._source

    async def _read_sources(self) -> RecordedAnswers:
        read = self._services.source_reads.read
        source, others = self._index(await self._read(read(self._source_id))), []
        ids = list(dict.fromkeys([self._source_id, *sources_of(self._journal.events), *source.sources]))
        for id in islice(ids, 1, MOST_SOURCES):
            other = RecordedAnswers(await self._read(read(id)))
            if not self._is_unrelated_row(id, other.started):
                others.append(other)
                ids += [each for each in other.sources if each not in ids]
        if others:
            source.add(others)
        return source

    def _is_unrelated_row(self, id: str, started: ev.ExecutionStarted | None) -> bool:
        """A redo names the row that had this input. By now that row may be running again, with another."""
        own = cast(ev.ExecutionStarted, self._journal.events[0])
        is_row = own.map_id is not None and id.startswith(f"{own.map_id}:")
        return is_row and started is not None and bytes(started.input) != bytes(own.input)

    async def find_turn(
        self, request: ev.RequestMade, step: StepPath, *, is_racing: bool, deadline: float | None
    ) -> RecordedTurn | None:
        """An unused answer to `request`, which the caller then passes to `take_turn`. Empty `model` matches any."""
        source, clock = await self.source(), self._services.clock
        longest = LONGEST_WAIT if deadline is None else min(LONGEST_WAIT, (deadline - clock.time()) / 2)
        own = self._own_turn(source, request)
        if own is not None and is_racing:
            await self.order.wait(step, own.position, min(longest, own.turn.at - own.request.at))
            own = self._own_turn(source, request)
        if own is not None:
            return own
        if is_racing or request_key(request) in source.turns:
            await self.order.wait(step, inf, longest)
        return self._leftover(source, request)

    def contents_of(self, *digests: str) -> dict[str, bytes]:
        """The records of a request that `find_turn` gave. An empty digest names none."""
        assert self._source is not None
        return {digest: bytes(self._source.contents[digest]) for digest in digests if digest}

    def take_turn(self, path: StepPath, answer: RecordedTurn) -> None:
        self._served.add(answer_id(answer.request, answer.path))
        self.take(path, answer.path)

    def take(self, path: StepPath, source: StepPath, *, question: str = "", child_id: str = "") -> None:
        """Journal that the record at `source` serves `path`."""
        now = self._services.clock.time()
        self._used.add(source)
        self._paired[path] = event = ev.RecordReused(
            now, path, execution_id=self._source_id, source=source, question=question, child_id=child_id
        )
        self._journal.add(event)

    async def answer(self, path: StepPath, name: str, shown: bytes, codec: Codec) -> Input | None:
        """The answer that a person gave to the same question, if it is unused and still valid."""
        digest = question_digest(name, shown)
        answers = (await self.source()).questions.get(digest, {})
        for finished in chain([answers[path]] if path in answers else [], answers.values()):
            if finished.path in self._used:
                continue
            try:
                value = codec.recall(bytes(finished.output))
            except CodecError:
                continue
            self.take(path, finished.path, question=digest)
            return Input(codec, value)
        return None

    def child_terms(self, path: StepPath, terms: ev.Terms) -> ev.Terms:
        """`terms`, with the executions whose answers the child at `path` may take."""
        if (paired := self._paired.get(path)) is None:
            return replace(terms, reuse="", also_reuse=())
        others = () if self._source is None else self._source.other_children.get(paired.source, ())
        return replace(terms, reuse=paired.child_id, also_reuse=tuple(others))

    async def pair_child(self, path: StepPath, workflow: str, input: bytes) -> None:
        """Choose whose answers the new child at `path` may take: a child with its input, or else the one at `path`."""
        source = await self.source()
        children, whole = source.children, source.started
        same_input = (await self._children_by_input()).get((workflow, input), [])
        places = chain([path] if path in same_input else [], same_input)
        if (place := next((each for each in places if each not in self._used), None)) is not None:
            self.take(path, place, child_id=children[place].child_id)
        elif whole and (whole.workflow, bytes(whole.input)) == (workflow, input) and _WHOLE not in self._used:
            self.take(path, _WHOLE, child_id=self._source_id)
        elif path in children and path not in same_input:
            # The source is `ROOT`, so that the old child is not marked as used: one with its input may still take it.
            self.take(path, ROOT, child_id=children[path].child_id)

    async def wait_if_lost(self, ancestors: Sequence[ev.Link]) -> None:
        """In a child whose source lost a race, give the winner time to win again before a model is called."""
        lifetime = (await self.source()).cancelled_after
        if lifetime is not None and any(link.may_cancel for link in ancestors):
            clock, has_deadline = self._services.clock, any(link.has_deadline for link in ancestors)
            self._lost_until = self._lost_until or clock.time() + min(LONGEST_WAIT, lifetime if has_deadline else inf)
            await clock.sleep(timedelta(seconds=max(self._lost_until - clock.time(), 0)))

    async def _children_by_input(self) -> dict[tuple[str, bytes], list[StepPath]]:
        children = (await self.source()).children
        async with self._reading:
            if self._child_paths is None:
                found: dict[tuple[str, bytes], list[StepPath]] = {}
                for path, child in children.items():
                    if (started := await self._read(self._services.store.read_start(child.child_id))) is not None:
                        found.setdefault((started.workflow, bytes(started.input)), []).append(path)
                self._child_paths = found
        return self._child_paths

    def _own_turn(self, source: RecordedAnswers, request: ev.RequestMade) -> RecordedTurn | None:
        key, copy = request_key(request), (request.copy_number, request.item_index)
        answers = source.turns.get(key, {})
        here = answers.get(split(request.path)[0])
        if here is not None and _copy_of(here) == copy and self._may_take(here, request):
            return here
        if answers and key not in self._by_copy:
            copies = self._by_copy[key] = {}
            for answer in answers.values():
                copies.setdefault(_copy_of(answer), []).append(answer)
        return next(self._usable(self._by_copy.get(key, {}).get(copy, ()), request), None)

    def _leftover(self, source: RecordedAnswers, request: ev.RequestMade) -> RecordedTurn | None:
        key = request_key(request)
        if key not in source.turns:
            return None
        wanted = key, request.model, request.model_options
        if wanted not in self._leftovers:
            self._leftovers[wanted] = self._usable(source.turns[key].values(), request)
        return next(self._leftovers[wanted], None)

    def _usable(self, answers: Iterable[RecordedTurn], request: ev.RequestMade) -> Iterator[RecordedTurn]:
        return (answer for answer in answers if self._may_take(answer, request))

    def _may_take(self, answer: RecordedTurn, request: ev.RequestMade) -> bool:
        is_same_model = (answer.request.model, answer.request.model_options) == (request.model, request.model_options)
        return answer_id(answer.request, answer.path) not in self._served and (is_same_model or not request.model)

    def _index(self, events: list[ev.Event]) -> RecordedAnswers:
        source = RecordedAnswers(events)
        if not events:
            message = f"execution {self._source_id} is no longer in the store, so its answers cannot be reused"
            self._services.warn_once("pruned source", message)
        elif not source.contents and any(type(event) is ev.CallStarted for event in events):
            message = f"execution {self._source_id} has no record of its requests, so its answers cannot be reused"
            self._services.warn_once("source without requests", message)
        return source

    async def _read(self, reading: Awaitable[T]) -> T:
        try:
            return await reading
        except StoreError as error:
            raise self._journal.abort(error) from None


def _copy_of(answer: RecordedTurn) -> tuple[int, int | None]:
    return answer.request.copy_number, answer.request.item_index
