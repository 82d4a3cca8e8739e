"""What a run of events changes in a store's indexes: the status, the pauses and the spend.

Stores count money in whole picodollars, which databases add exactly. A finer amount is rounded up.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from math import ceil
from operator import add
from typing import Literal, get_args

from msgspec import Raw, Struct
from msgspec.structs import astuple

from quoral.core.encoding.ropes import Shared
from quoral.core.money import Amount
from quoral.core.paths import StepPath
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import (
    NOTHING,
    CallEnded,
    Event,
    ExecutionContinued,
    ExecutionStarted,
    ExecutionStopped,
    Link,
    PauseAnswered,
    PauseClosed,
    PauseOpened,
    UndoAllRequested,
)

PICOS_PER_USD = 10**12
MAX_ERROR_CHARS = 300
MAP_POOL_PREFIX = "map\t"

PauseEvent = PauseOpened | PauseAnswered | PauseClosed
_INDEXED = frozenset(
    (ExecutionStarted, ExecutionContinued, ExecutionStopped, UndoAllRequested, CallEnded, *get_args(PauseEvent))
)


class Units(Struct, frozen=True, gc=False):
    """An `Amount` in whole numbers, with how many of its calls were estimated or had no price."""

    picos: int = 0
    tokens: int = 0
    calls: int = 0
    estimated: int = 0
    unpriced: int = 0

    @classmethod
    def of(cls, amount: Amount) -> "Units":
        return cls(ceil(amount.usd * PICOS_PER_USD), amount.tokens, amount.calls)

    @classmethod
    def of_call(cls, call: CallEnded) -> "Units":
        """A request that used nothing and gave no answer, such as a 429, is not a call."""
        usage = call.usage
        picos, tokens = ceil((usage.usd or 0) * PICOS_PER_USD), usage.input_tokens + usage.output_tokens
        if usage.most is not None:
            picos, tokens = ceil(usage.most.usd * PICOS_PER_USD), usage.most.tokens
        if not (picos or tokens or call.outcome == "answered"):
            return NO_UNITS
        return cls(picos, tokens, 1, int(usage.is_estimated), int(usage.usd is None))

    @property
    def amount(self) -> Amount:
        return Amount(Decimal(self.picos) / PICOS_PER_USD, self.tokens, self.calls)

    def __add__(self, other: "Units") -> "Units":
        return Units(*map(add, astuple(self), astuple(other)))


class StatusChange(Struct, frozen=True, gc=False):
    """An execution's status, with the name of its finish or one line about its error."""

    status: ExecutionStatus
    finish: str | None = None
    error: str | None = None


class Changes(Struct, frozen=True, gc=False):
    outcome: StatusChange | None = None
    pauses: Iterable[PauseEvent] = ()
    spent: Units | None = None
    calls: Sequence[CallEnded] = ()


NO_UNITS = Units()
NO_CHANGES = Changes()
RUNNING = StatusChange(ExecutionStatus.RUNNING)
QUEUED = StatusChange(ExecutionStatus.QUEUED)


def changes_of(events: list[Event]) -> Changes:
    """The fold of one write's events. Most writes give `NO_CHANGES` itself."""
    if _INDEXED.isdisjoint(map(type, events)):
        return NO_CHANGES
    outcome = spent = None
    pauses: list[PauseEvent] = []
    calls: list[CallEnded] = []
    for event in events:
        if type(event) not in _INDEXED:
            continue
        if type(event) is ExecutionStopped:
            outcome = _outcome_of(event)
        elif type(event) is CallEnded:
            spent = (spent or NO_UNITS) + Units.of_call(event)
            if not event.is_imported:
                calls.append(event)
        elif isinstance(event, PauseEvent):
            pauses.append(event)
        elif type(event) is UndoAllRequested:
            outcome = StatusChange(ExecutionStatus.UNDOING)
        else:
            outcome = RUNNING
    return Changes(outcome, pauses, spent, calls)


def state_after(event: PauseAnswered | PauseClosed) -> Literal["answered", "expired", "withdrawn", "invalid"]:
    return event.reason if isinstance(event, PauseClosed) else "answered"


def map_pool(map_id: str) -> str:
    """The pool that all the executions of a map spend from. No execution's id can be the same."""
    return f"{MAP_POOL_PREFIX}{map_id}"


def root_of(execution_id: str, started: ExecutionStarted) -> str:
    return started.ancestors[0].execution_id if started.ancestors else execution_id


def parent_of(started: ExecutionStarted) -> str | None:
    return started.ancestors[-1].execution_id if started.ancestors else None


def is_queued(started: ExecutionStarted) -> bool:
    return bool(started.ancestors) and started.ancestors[-1].is_queued


def stands_alone(ancestors: Sequence[Link]) -> bool:
    """Whether workers claim the execution below `ancestors` directly: a root or a queued child."""
    return not ancestors or ancestors[-1].is_queued


def asks_for_retry(event: Event) -> bool:
    return type(event) is ExecutionContinued and event.is_retry


def error_line(text: str) -> str:
    """As much of an error as the index keeps. PostgreSQL's text cannot hold a NUL."""
    return text[:MAX_ERROR_CHARS].replace("\0", "\ufffd")


def _outcome_of(stop: ExecutionStopped) -> StatusChange:
    if stop.error is None:
        return StatusChange(stop.status, stop.finish)
    line = f"{stop.error.name}: {stop.error.message}" if stop.error.message else stop.error.name
    return StatusChange(stop.status, stop.finish, error_line(line))


class StoredPause(Struct, frozen=True, kw_only=True):
    """A pause's row in the index."""

    id: str
    execution_id: str
    root_id: str
    workflow: str
    path: StepPath
    name: str
    input: Shared
    schema: Raw
    opened_at: float
    closes_at: float | None
    state: Literal["open", "answered", "expired", "withdrawn", "invalid"]
    refused_answer: Raw = NOTHING
    """When the question is asked again: the answer that its validator refused."""
    refusal: str | None = None
    """Why that answer was refused."""
    answer: bytes | None = None
    """As it is stored. Only the journal has an answer that was given in format 1."""
    answered_at: float | None = None
    answer_member: str | None = None
    """The name of the answer's type, if that was recorded."""
    tags: dict[str, str] = {}

    @classmethod
    def of(cls, opened: PauseOpened, execution_id: str, started: ExecutionStarted) -> "StoredPause":
        """The row of a pause that is open in the execution that began with `started`."""
        return cls(
            id=opened.id,
            execution_id=execution_id,
            root_id=root_of(execution_id, started),
            workflow=started.workflow,
            path=opened.path,
            name=opened.name,
            input=opened.input,
            schema=opened.schema,
            opened_at=opened.at,
            closes_at=opened.closes_at or opened.expires_at,
            state="open",
            refused_answer=opened.refused_answer,
            refusal=opened.refusal,
            tags=started.tags,
        )
