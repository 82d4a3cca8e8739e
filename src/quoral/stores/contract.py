"""What every store promises: a journal, coordination between owners, and queries.

An open store is one *owner*. It renews its own lease, which covers every execution it holds. An owner
is dead once its lease has run out, or at once when the store can tell that its process is gone. Taking
an execution raises its epoch, and a write with an older epoch is refused in the same transaction.

An execution is *ready* when no live owner holds it, and one of these is true:

- its inbox holds a message with `wakes`;
- it is a root or a queued child that has not ended, and it is new, was released with `is_ready`, has a
  dead owner, or has a `wake_at` that is due.

An ended execution keeps only the messages that ask for a retry, and any that arrived after one.

An execution whose journal or inbox turns out to be corrupt when it is claimed is *set aside*: it is `interrupted`
with that error, and is not ready again until it gets a new message.

Every failure is a `StoreError` whose message names the cause and holds no password.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date
from typing import Literal, Unpack, cast

from msgspec import Raw, Struct

from quoral.core.errors import LeaseLostError, PauseClosedError, StoreError
from quoral.core.money import Amount, PoolLimit, Refusal
from quoral.core.statuses import ExecutionStatus
from quoral.journal.events import Event, ExecutionStarted
from quoral.journal.index import StoredPause as StoredPause
from quoral.journal.index import Units
from quoral.stores.filters import PauseFilters, ReadyFilters, SummaryFilters
from quoral.stores.texts import Ends, Preview
from quoral.stores.tokens import TokenChannel

Topic = Literal["mail", "work"]
"""`mail`: a message was sent. `work`: a child was queued, or an execution or a hold was released."""

KnownJournals = Mapping[str, list[Event]]
"""By id, the journals that a claimer still has. If one is still whole, its claim has that very list as `events`."""
NONE_KNOWN: KnownJournals = {}


class StoredFlow(Struct, frozen=True):
    """The shape of a workflow as JSON, stored once under its digest."""

    digest: str
    shape: bytes


class Message(Struct, frozen=True):
    """An event for the owner of `to` to journal. Messages to an execution keep their order."""

    to: str
    key: str
    """Unique in the inbox of `to`. Sending a key that is already there changes nothing."""
    event: Event
    wakes: bool = True


class Child(Struct, frozen=True):
    """An execution to create, with `started` as its only event. Creating one that exists changes nothing.

    A queued child has no owner and epoch 0. Any other belongs to the writer, with epoch 1.
    """

    id: str
    started: ExecutionStarted
    flow: StoredFlow


class Release(Struct, frozen=True):
    """Stop owning the execution, and free all its holds."""

    is_ready: bool = False
    wake_at: float | None = None


class Write(Struct, gc=False):
    """One atomic change to one execution. At position 0 it creates the execution, with epoch 1."""

    execution_id: str
    epoch: int
    position: int
    """How many events the journal holds before this write."""
    events: list[Event]
    """May be empty."""
    pools: tuple[str, ...]
    """Each `CallEnded` adds to these pools' spend: the execution's id, its ancestors' and its map's."""
    flow: StoredFlow | None = None
    """The flow that the execution runs under from now on."""
    consumed: Sequence[str] = ()
    """The keys of the messages to delete from this execution's inbox."""
    freed: Sequence[str] = ()
    """The keys of this execution's holds to delete."""
    frees_stale_holds: bool = False
    """Also delete the holds made under earlier epochs."""
    children: Sequence[Child] = ()
    """Created before `messages` are sent."""
    messages: Sequence[Message] = ()
    release: Release | None = None
    journal: Sequence[Event] = ()
    """The owner's whole journal, `events` included, so that a store can keep what repeats only once."""

    @property
    def started(self) -> ExecutionStarted | None:
        """The journal's first event, which names the tags that calls are booked under, and the thread."""
        return cast(ExecutionStarted, self.journal[0]) if self.journal else None


class Claim(Struct, frozen=True):
    """An execution that this owner now holds."""

    execution_id: str
    epoch: int
    events: list[Event]
    mail: list[Message]


class Summary(Struct, frozen=True, kw_only=True):
    """An execution's row in the index."""

    id: str
    root_id: str
    parent_id: str | None
    map_id: str | None
    workflow: str
    status: ExecutionStatus
    """`interrupted` for a running execution that has no live owner."""
    started_at: float
    updated_at: float
    finish: str | None
    error: str | None
    is_held: bool
    """Whether a live owner has it."""
    is_ready: bool
    """Leaving `wake_at` aside, which the caller compares with its own clock."""
    wake_at: float | None
    tags: dict[str, str] = {}
    thread: str | None = None
    flow: str | None = None
    """The digest of the flow that it runs under now. Not in format 1."""
    spend: Amount
    """With its descendants'."""
    is_spend_estimated: bool
    has_unpriced_calls: bool

    @property
    def is_at_rest(self) -> bool:
        """Whether it has ended or is paused, and no message has woken it since."""
        is_stopped = self.status.has_ended or self.status is ExecutionStatus.PAUSED
        return is_stopped and not self.is_ready and not self.is_held

    @property
    def is_interrupted(self) -> bool:
        """Whether it was interrupted, and nobody has taken it since."""
        return self.status is ExecutionStatus.INTERRUPTED and not self.is_held

    def is_due(self, now: float) -> bool:
        return self.wake_at is not None and self.wake_at <= now


class BatchSummary(Struct, frozen=True, kw_only=True):
    """The rows of one map that have been started."""

    id: str
    workflow: str
    started_at: float
    updated_at: float
    statuses: dict[ExecutionStatus, int]
    """How many rows have each status. None of the counts is 0."""
    spent: Units
    """Also by the rows that were since run again."""
    ready: int = 0
    """How many rows wait for a worker, as after an answer or a retry."""

    @property
    def size(self) -> int:
        return sum(self.statuses.values())


class InvalidInput(Struct, frozen=True):
    """An input of a map that could not start, so that it has no execution."""

    place: str
    """Its key, or where it stands in its file."""
    input: str
    problem: str


class BatchInputs(Struct, frozen=True):
    """What the latest run of a map was given."""

    size: int | None = None
    """`None` while it is not known."""
    invalid_count: int = 0
    invalid: tuple[InvalidInput, ...] = ()
    """The first of them."""


class TagSpend(Struct, frozen=True):
    """What the executions with one value of a tag spent on one day, in UTC."""

    value: str
    day: date
    spent: Units


class ExecutionExistsError(StoreError):
    """A write at position 0 named an id that is taken."""


class CorruptError(StoreError):
    """A record in an execution's journal or inbox cannot be read."""

    execution_id: str


class StoreGoneError(StoreError):
    """The store's files were deleted or replaced while it was open, so trying again will not help."""


class Store(ABC):
    address: str
    """Where it is, without a password."""
    tokens: TokenChannel | None = None
    """Only a store that other processes can share has one."""

    @abstractmethod
    async def exists(self) -> bool:
        """Whether the store has been created. It creates nothing, and needs no `open`."""

    @abstractmethod
    async def open(self) -> None:
        """Become a new owner. In a forked child, a store that the parent opened refuses all else until then."""

    @abstractmethod
    async def close(self) -> None:
        """Finish the writes in flight and stop being an owner. It may be opened again, on any event loop."""

    @abstractmethod
    def another(self) -> "Store":
        """A store on the same data that is not open yet, and becomes an owner of its own."""

    @abstractmethod
    def owner_id(self) -> str:
        """What `is_alive` knows this owner by, in digits. It changes each time the store is opened."""

    @abstractmethod
    async def is_alive(self, owner_id: str) -> bool: ...

    def give_up_if_unreachable(self) -> None:  # noqa: B027
        """If there is a server and it is down, fail the calls that wait for it, and later ones until it is back."""

    @abstractmethod
    def is_busy(self) -> bool:
        """Whether a caller is waiting for work outside the event loop."""

    # The journal

    @abstractmethod
    def append(self, write: Write, done: Callable[[StoreError | None], None]) -> None:
        """Commit `write` with its index rows, then call `done` on the event loop, perhaps before returning.

        Writes that wait together share a commit, and one that is refused (`LeaseLostError`,
        `ExecutionExistsError`) leaves the others alone. An execution has one write in flight at most.
        """

    @abstractmethod
    async def create_all(self, writes: Sequence[Write]) -> None:
        """Commit writes that create and release executions, all or none. Raises `ExecutionExistsError`."""

    @abstractmethod
    async def read(self, execution_id: str, after: int = 0) -> list[Event]:
        """The events that follow the first `after`; none for an unknown id."""

    async def read_since(self, execution_id: str, length: int, last: Event) -> list[Event] | None:
        """What follows the `length` events that were read before, up to `last`. `None` if the id may have been reused.

        An equal event proves nothing while the clock stands still. So a store that decodes its events overrides this.
        """
        events = await self.read(execution_id, length - 1)
        return events[1:] if events and events[0] is last else None

    @abstractmethod
    async def read_many(self, execution_ids: Collection[str]) -> dict[str, list[Event]]:
        """The whole journal of each id that exists."""

    @abstractmethod
    async def read_start(self, execution_id: str) -> ExecutionStarted | None: ...

    @abstractmethod
    async def read_flow(self, digest: str) -> StoredFlow | None: ...

    # Coordination between owners

    @abstractmethod
    async def claim(self, execution_id: str, *, force: bool = False, known: KnownJournals = NONE_KNOWN) -> Claim | None:
        """Take an execution, ready or not, ended or not.

        Gives `None` if it is unknown, or if a live owner, even this one, holds it and `force` is not set.
        """

    @abstractmethod
    async def claim_ready(
        self,
        workflows: Collection[str],
        *,
        now: float,
        limit: int,
        known: KnownJournals = NONE_KNOWN,
        **filters: Unpack[ReadyFilters],
    ) -> list[Claim]:
        """Take up to `limit` ready executions of `workflows`, oldest first. Never one that another call takes."""

    @abstractmethod
    async def list_ready(
        self, workflows: Collection[str] | None, *, now: float, limit: int, **filters: Unpack[ReadyFilters]
    ) -> list[str]:
        """The ids that `claim_ready` would take. `None` stands for all workflows."""

    @abstractmethod
    async def list_abandoned(self, workflows: Collection[str], *, limit: int) -> list[str]:
        """The ids of the executions that are ready because their owner is dead, oldest first."""

    @abstractmethod
    async def next_wake(self, workflows: Collection[str], **filters: Unpack[ReadyFilters]) -> float | None:
        """The earliest `wake_at` among the unheld roots and queued children of `workflows`, in one tree or in all."""

    @abstractmethod
    async def abandon(self, execution_id: str, epoch: int) -> None:
        """Give up an execution that could not be written, as if this owner had died. Nothing at another epoch."""

    @abstractmethod
    async def salvage(self, execution_id: str) -> None:
        """Make an execution and its descendants readable enough to be cancelled.

        Corrupt messages are deleted. A corrupt journal is replaced by one that can never run, unless the execution
        has finished or failed; its records stay in the store until it is pruned.
        """

    @abstractmethod
    async def rename(self, execution_id: str, new_id: str) -> bool:
        """Give an ended root another id and take it out of its map, which keeps its spend. Its old id is then free.

        Changes nothing, and gives `False`, if it is unknown, has not ended, is held, has mail, or `new_id` is taken.
        """

    @abstractmethod
    async def post(self, messages: Sequence[Message]) -> None:
        """Put all the messages in their inboxes, or none. One to an unknown execution is dropped.

        A `PauseAnswered` marks its pause as answered. It raises `PauseClosedError` unless the pause is open
        and the event's `at` is before `closes_at`, so the first answer wins.
        """

    @abstractmethod
    async def mail(self) -> list[Message]:
        """The messages of every execution that this owner holds, oldest first, without corrupt ones."""

    @abstractmethod
    async def reserve(
        self, execution_id: str, epoch: int, key: str, amount: Amount, limits: Sequence[PoolLimit]
    ) -> Refusal | None:
        """Hold `amount` in every pool, if spend, holds and `amount` stay within its limit. Fenced like a write.

        A hold is dead when its execution has no live owner or has moved to a later epoch.
        """

    @abstractmethod
    async def pace(self, pool: str, amount: float, per_minute: float, *, now: float) -> float:
        """Book `amount` on a token bucket that holds a second's worth, and give the seconds to wait before using it.

        A negative amount is a refund.
        """

    @abstractmethod
    def watch(self, callback: Callable[[Topic], None]) -> Callable[[], object]:
        """Call back soon after any owner, this one too, does something on a topic. Gives the way to stop.

        It may call back for no reason, and does so on both topics at least once a second when other processes
        can share the store, which is how dead owners are noticed.
        """

    # Threads, which `stores.threads` explains

    @abstractmethod
    async def thread_head(self, thread: str) -> str | None:
        """The id of the first execution in the thread's queue."""

    @abstractmethod
    async def list_queued(self, thread: str) -> list[str]:
        """The ids in the thread's queue that only wait: `queued`, not held, not ready and with no `wake_at`."""

    @abstractmethod
    async def read_thread(self, thread: str, *, last: int | None = None) -> list[Raw]:
        """The thread's exchanges, or the `last` few of them, oldest first."""

    @abstractmethod
    async def thread_before(self, execution_id: str) -> list[Raw]:
        """The exchanges that its thread held when the execution left the queue, or holds now if it has not."""

    # Queries

    @abstractmethod
    async def spent(self, pool: str) -> Amount:
        """What has been spent from a pool, leaving holds aside."""

    @abstractmethod
    async def tag_spend(
        self, name: str, *, value: str | None = None, since: date = date.min, until: date = date.max
    ) -> list[TagSpend]:
        """The spend under the tag `name` from the day `since` through `until`, sorted by value and day."""

    @abstractmethod
    async def summary(self, execution_id: str) -> Summary | None: ...

    @abstractmethod
    async def summaries(self, *, limit: int = 50, **filters: Unpack[SummaryFilters]) -> list[Summary]:
        """Executions, newest first."""

    @abstractmethod
    async def index_texts(self) -> bool:
        """Make some more executions searchable, the newest first, and say whether any may be left."""

    @abstractmethod
    async def previews(self, execution_ids: Collection[str]) -> dict[str, Preview]:
        """The preview of each id that exists, whether or not it has been indexed."""

    @abstractmethod
    async def read_ends(self, execution_ids: Collection[str]) -> dict[str, Ends]:
        """The input and the outcome of each id that exists and is not corrupt."""

    @abstractmethod
    async def list_owned(self, *, root_ids: Collection[str] = (), map_ids: Collection[str] = ()) -> list[str]:
        """The ids in these trees and maps that have an owner, live or dead. Only they can have calls in flight."""

    @abstractmethod
    async def map_ids(self, *, workflow: str | None = None, limit: int = 50) -> list[str]:
        """The maps, newest first, by their newest execution or else their saved inputs. `workflow` is their rows'."""

    @abstractmethod
    async def batch(self, map_id: str) -> BatchSummary | None: ...

    @abstractmethod
    async def save_batch_inputs(self, map_id: str, inputs: BatchInputs, *, now: float) -> None:
        """Replace what was saved for this map. It is pruned once it is old and the map has no executions."""

    @abstractmethod
    async def batch_inputs(self, map_id: str) -> BatchInputs:
        """What was last saved, or else the defaults."""

    @abstractmethod
    async def workflows(self) -> list[str]:
        """The names of the workflows that have executions, sorted."""

    @abstractmethod
    async def pause(self, pause_id: str) -> StoredPause | None:
        """A pause in any state."""

    @abstractmethod
    async def pauses(
        self, *, now: float, limit: int | None = None, **filters: Unpack[PauseFilters]
    ) -> list[StoredPause]:
        """The pauses that can be answered at `now`, oldest first."""

    @abstractmethod
    async def count_pauses(self, *, now: float, **filters: Unpack[PauseFilters]) -> int:
        """How many `pauses` would list."""

    @abstractmethod
    async def answered_pauses(self, *, limit: int, **filters: Unpack[PauseFilters]) -> list[StoredPause]:
        """The pauses that have their answer, the latest answer first."""

    @abstractmethod
    async def prune(self, *, before: float, workflow: str | None = None, dry_run: bool = False) -> int:
        """Delete the trees in which every execution had ended before `before`, and count them.

        It spares a tree with a retry in an inbox, and every row of a map that has an unfinished one. A thread's
        exchanges go with the last of its executions. The spend of keys and tags stays.
        """


def lease_lost(execution_id: str) -> LeaseLostError:
    return LeaseLostError(f"this process no longer owns execution {execution_id!r}, so the store refused its write")


def execution_exists(execution_id: str) -> ExecutionExistsError:
    return ExecutionExistsError(f"execution {execution_id!r} already exists")


def pause_closed(pause_id: str) -> PauseClosedError:
    return PauseClosedError(f"pause {pause_id!r} is not open: it was answered, has expired or was withdrawn")


def inherited(address: str) -> StoreError:
    return StoreError(
        f"the store {address} was opened before this process was forked, and its connections are the parent's. "
        "Open the App after the fork"
    )


def not_open(address: str) -> StoreError:
    return StoreError(f"the store {address} is not open")
