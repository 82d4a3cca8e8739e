"""A question, or a tool's request for approval, that waits for a person."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from quoral.core.encoding.stored import plain_value
from quoral.core.paths import StepPath
from quoral.journal.index import StoredPause
from quoral.results.times import moment, moment_or_none

PauseInput = Callable[[str, str, bytes], Any]
"""Gives a pause's typed input, from the workflow's name, the step's name and the stored JSON."""


class Pause(Struct, frozen=True, kw_only=True):
    """An open question, or a tool's request for approval. Answer it with `app.resume(pause.id, answer)`."""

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
    path: StepPath
    refused_answer: Any = None
    """When the question is asked again: the answer that its validator refused, as plain JSON."""
    refusal: str | None = None
    """Why that answer was refused."""
    tags: dict[str, str] = {}
    """Those of its execution."""


def make_pause(row: StoredPause, pause_input: PauseInput | None = None) -> Pause:
    """The pause as users see it. Without `pause_input`, its input is plain JSON."""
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
        tags=dict(row.tags),
    )
