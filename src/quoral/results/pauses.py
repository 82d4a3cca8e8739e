"""A question, or a tool's request for approval, that waits for a person."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Protocol

import msgspec
from msgspec import Raw, Struct

from quoral.core.encoding.stored import plain_value
from quoral.journal.events import PauseOpened
from quoral.results.times import moment, moment_or_none

PauseInput = Callable[[str, str, bytes], Any]
"""Gives a pause's typed input, from the workflow's name, the step's name and the stored JSON."""


class Pause(Struct, frozen=True, kw_only=True):
    id: str
    """What `app.resume` and `quoral answer` take."""
    name: str
    input: Any
    """What is being asked. Plain JSON, unless the app has the workflow's code."""
    schema: dict[str, Any]
    """The JSON schema of the answer."""
    opened_at: datetime
    expires_at: datetime | None
    """When an answer is too late: the question's expiry, or an earlier deadline above it."""
    execution_id: str
    workflow: str
    path: str
    refused_answer: Any = None
    """When the question is asked again: the answer that its validator refused, as plain JSON."""
    refusal: str | None = None
    """Why that answer was refused."""


class PauseRow(Protocol):
    """A pause as a store lists it."""

    @property
    def id(self) -> str: ...
    @property
    def execution_id(self) -> str: ...
    @property
    def workflow(self) -> str: ...
    @property
    def path(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def input(self) -> Raw: ...
    @property
    def schema(self) -> Raw: ...
    @property
    def opened_at(self) -> float: ...
    @property
    def closes_at(self) -> float | None: ...
    @property
    def refused_answer(self) -> Raw: ...
    @property
    def refusal(self) -> str | None: ...


class OpenPause(Struct, frozen=True):
    """A `PauseRow` that was read from a journal."""

    id: str
    execution_id: str
    workflow: str
    path: str
    name: str
    input: Raw
    schema: Raw
    opened_at: float
    closes_at: float | None
    refused_answer: Raw
    refusal: str | None

    @classmethod
    def of(cls, execution_id: str, workflow: str, opened: PauseOpened) -> "OpenPause":
        asked = opened.path, opened.name, opened.input, opened.schema
        times = opened.at, opened.closes_at or opened.expires_at
        return cls(opened.id, execution_id, workflow, *asked, *times, opened.refused_answer, opened.refusal)


def make_pause(row: PauseRow, pause_input: PauseInput | None = None) -> Pause:
    data = bytes(row.input)
    return Pause(
        id=row.id,
        name=row.name,
        input=plain_value(data) if pause_input is None else pause_input(row.workflow, row.name, data),
        schema=msgspec.json.decode(row.schema),
        opened_at=moment(row.opened_at),
        expires_at=moment_or_none(row.closes_at),
        execution_id=row.execution_id,
        workflow=row.workflow,
        path=row.path,
        refused_answer=plain_value(row.refused_answer),
        refusal=row.refusal,
    )
