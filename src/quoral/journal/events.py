"""The journal's events. With the stores' tables, this file is the stored format.

An execution is a list of these. `at` is seconds since the Unix epoch on the app's clock.
A `Raw` field holds a user's value in one of the forms of `core.encoding.stored`, and `variant` says which member of a
union it is. `variant_name` is that member's name, by which a changed flow finds it again; format 1 lacks it.
A `Shared` field is a `Raw` that may be kept as its difference from an earlier one: see `repeats`.
"""

from typing import Any, Literal

from msgspec import Raw, Struct

from quoral.core.encoding.ropes import Shared
from quoral.core.error_records import ErrorRecord
from quoral.core.joins import JoinKind
from quoral.core.money import Booking, PoolLimit, Usage
from quoral.core.paths import StepPath
from quoral.core.runtime import CallOutcome, PartKind
from quoral.core.statuses import BranchStatus, BranchVerdict, ExecutionStatus

NOTHING = Raw(b"null")

StepKind = Literal["action", "agent", "question", "workflow", "router", "until"]


def _tag(name: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)[1:]


class Event(Struct, frozen=True, omit_defaults=True, gc=False, tag=_tag, tag_field="type"):
    at: float


class Link(Struct, frozen=True, omit_defaults=True):
    """One ancestor of a child, and the step in it that leads down to the child."""

    execution_id: str
    path: StepPath
    is_queued: bool = False
    """Whether the execution started at `path` may run on any instance."""
    has_deadline: bool = False
    may_cancel: bool = False


class Terms(Struct, frozen=True, omit_defaults=True, gc=False):
    """The limits that an execution runs under."""

    budgets: tuple[PoolLimit, ...] = ()
    max_concurrent_executions: int = 10
    is_spread: bool = False
    """Whether the tree may run in several processes at once, so that the store must count its slots."""
    is_budget_given: bool = False
    """Whether the caller named the first of `budgets`, in which case no default replaces it later."""
    reuse: str | None = None
    """The execution whose recorded answers this one may take."""
    also_reuse: tuple[str, ...] = ()
    """More such executions, which serve what that one lacks."""
    kept_keys: dict[str, str] = {}
    """In a row that is redone: the idempotency keys of its earlier runs, as `journal.keys` names them."""
    is_keyed_budget_given: bool = False
    """The same as `is_budget_given`, for the first budget that has a key."""


class ForkOrigin(Struct, frozen=True):
    """Where a fork came from.

    Attributes:
        execution_id: The execution that was forked. It may have been pruned since.
        from_step: The name or path that it was forked from.
        repeated_actions: The paths of the actions and tools that began there, and that the fork runs again if it
            reaches them.
    """

    execution_id: str
    from_step: str
    repeated_actions: tuple[str, ...] = ()


class ExecutionStarted(Event, frozen=True, kw_only=True):
    workflow: str
    flow: str
    """The digest of the flow's shape, which the store keeps once for all its executions."""
    start: int
    """Which of the workflow's paths the input picked."""
    input: Raw
    variant: int = 0
    version: str = ""
    prompt_version: str = ""
    model_version: str = ""
    settings_versions: dict[str, str] = {}
    """By step name, a digest of the settings, tools and output schema that it sends to its model."""
    terms: Terms = Terms()
    ancestors: tuple[Link, ...] = ()
    """The root first."""
    tags: dict[str, str] = {}
    thread: str | None = None
    exchanges: tuple[Raw, ...] = ()
    """In an export or a fork of an execution in a thread: what that thread held when it ran."""
    history: Raw = NOTHING
    """The messages that its caller gave, as `core.history` encodes them."""
    map_id: str | None = None
    variant_name: str = ""
    guarded_tools: tuple[str, ...] = ()
    """`WORKFLOW/AGENT/TOOL` for each tool of its tree that may need approval, which no other code can then skip."""
    origin: ForkOrigin | None = None


class Migration(Struct, frozen=True, omit_defaults=True):
    """An execution goes on under another flow that fits it. That flow may number its starts and variants otherwise."""

    flow: str
    start: int = 0
    variants: dict[StepPath, tuple[int, str]] = {}
    """The new `variant` and `variant_name` of a step's output, a pause's answer, or at `""` the input."""
    values: dict[StepPath, Raw] = {}
    """The outputs, and the input, whose type has gained a generated default, so that it is generated only once."""
    keys: dict[StepPath, dict[int, Raw]] = {}
    """By undecided vote and branch: what the answer votes for, now that its type has changed."""


class ExecutionContinued(Event, frozen=True, kw_only=True):
    """An owner took the execution up again. As a message, it asks for that. Only what changed is set."""

    is_retry: bool = False
    round: int = 0
    """From a parent: the number that the child's next report must carry."""
    terms: Terms | None = None
    prompt_version: str | None = None
    model_version: str | None = None
    settings_versions: dict[str, str] | None = None
    deaths: int = 0
    """At a takeover: how many owners in a row have died without recording a result."""
    migration: Migration | None = None


class ExecutionStopped(Event, frozen=True, kw_only=True):
    """The owner let go: the execution has ended, or is waiting, paused or interrupted."""

    status: ExecutionStatus
    finish: str | None = None
    finish_index: int = 0
    """Which of the plan's finishes gave `output`."""
    output: Raw = NOTHING
    variant: int = 0
    error: ErrorRecord | None = None
    wake_at: float | None = None
    state: Raw = NOTHING
    """The state at the finish."""
    history: tuple[Raw, ...] = ()
    """Of an execution in a thread that finished: the exchanges that it adds to the thread."""
    pause_ids: tuple[str, ...] = ()
    """Of a child under a deadline: the open pauses in it and below it, which its parent closes when that passes."""
    variant_name: str = ""
    final_pause: str | None = None
    """Of a paused child: the pause, in it or below it, whose answer will be its output."""


class CancelRequested(Event, frozen=True):
    is_from_parent: bool = False
    """Whether the parent cancels it, and so takes its undos over."""


class UndoAllRequested(Event, frozen=True):
    """Every effect is to be undone, and then the execution ends with `stop`. A finish keeps what it used."""

    stop: ExecutionStopped


class StepsReset(Event, frozen=True, kw_only=True):
    """After a retry: forget the steps that were undone and all that followed them, so that they run under new keys."""

    paths: tuple[StepPath, ...] = ()
    branches: tuple[tuple[StepPath, int], ...] = ()
    """The branches around them, which start again in launches that are decided again."""


class PathEvent(Event, frozen=True):
    path: StepPath


class StepStarted(PathEvent, frozen=True, kw_only=True):
    """Written again for each attempt, and when a step that was in flight runs again."""

    step: str
    kind: StepKind = "action"
    inputs: tuple[StepPath, ...] = ()
    """The path of the step or launch that produced each input; `""` is the execution's input."""
    attempt: int = 1
    arguments: str = ""
    """In a batch, for code that can read its idempotency key: a digest of what it is given."""


class StepFinished(PathEvent, frozen=True, kw_only=True):
    output: Shared
    variant: int = 0
    state: Shared = NOTHING
    """What the step changed in the state."""
    history: Shared = NOTHING
    """What the step added to the conversation."""
    variant_name: str = ""


class StepFailed(PathEvent, frozen=True, kw_only=True):
    error: ErrorRecord
    retry_at: float | None = None
    """Set when the step's retry policy will run it again."""


class StepNoted(PathEvent, frozen=True):
    """`ctx.meta(...)`."""

    notes: dict[str, Any]


class PartRecorded(PathEvent, frozen=True, kw_only=True):
    """A prompt, model turn or tool result inside a step. Its path is below the step's."""

    kind: PartKind
    data: Shared


class StateSaved(PathEvent, frozen=True):
    """All that an unfinished step has changed in the state, as of its latest recorded part."""

    state: Shared


class ErrorHandled(PathEvent, frozen=True):
    """A side path took the error of the node at `path`, so a retry leaves that node alone."""

    error: str


class LaunchStarted(PathEvent, frozen=True, kw_only=True):
    join: JoinKind
    branches: tuple[tuple[str, int], ...]
    """Each branch's name and how many times it is listed in a row. A `for_each` has one entry."""
    rule: str = ""
    """The join as it was written, for people."""
    is_per_item: bool = False
    deadline: float | None = None
    losers_finish: bool = False
    fewest: int | None = None
    """No fewer counted answers could meet the join. Set if the launch can wait or has a deadline; not in format 1."""
    enough: int | None = None
    """This many counted answers decide it, whatever they say."""


class LaunchItemsTruncated(PathEvent, frozen=True, kw_only=True):
    kept: int
    dropped: int


class BranchEvent(PathEvent, frozen=True):
    """`path` is the launch's; the branch's own steps are below `path/index`."""

    index: int


class BranchStarted(BranchEvent, frozen=True):
    """The branch took a slot: at its start, and again after a pause."""

    is_hedge: bool = False


class BranchHedged(BranchEvent, frozen=True):
    """The branch has run for `hedge_after`, which lets one more start."""


class BranchPaused(BranchEvent, frozen=True, kw_only=True):
    waits: tuple[StepPath, ...]
    wake_at: float | None = None
    final_pause: str | None = None
    """The pause in a child whose answer will be the branch's, with no arbiter to judge it."""


class BranchEnded(BranchEvent, frozen=True, kw_only=True):
    """A branch with none of these when its launch is decided is `cancelled`, unless losers may finish."""

    status: BranchStatus
    verdict: BranchVerdict | None = None
    sequence: int | None = None
    rejected_by: tuple[str, ...] = ()
    reason: str | None = None
    is_veto: bool = False
    key: Raw = NOTHING
    """What the answer voted for. `null` abstains."""
    error: ErrorRecord | None = None
    score: int | float | Literal["inf", "-inf"] | None = None
    """What the scorer of `.join_best` gave its answer. JSON has no number for the infinite ones."""
    revisions: int = 0
    """How often its answer was sent back."""


class ArbiterChecked(PathEvent, frozen=True, kw_only=True):
    """One arbiter's word on one answer. `path` is `launch/index/#n`; n counts on through the revisions."""

    arbiter: str
    started_at: float
    is_accepted: bool
    reason: str | None = None
    is_veto: bool = False


class JoinDecided(PathEvent, frozen=True, kw_only=True):
    is_reached: bool
    reason: str
    answers: tuple[int, ...] = ()
    """The branches whose answers enter the scope, in order. Left out by `.join()`: all that finished."""
    group: int | None = None
    members: tuple[str, ...] = ()
    """The winning group's, with its `priority`."""
    priority: int | None = None
    tally: tuple[tuple[str, float], ...] = ()
    """Each key of a vote as JSON, and its weight; the winner first, then highest first."""
    is_plurality: bool = False
    error: ErrorRecord | None = None


class QueueEntered(PathEvent, frozen=True):
    """All the work of `waiter`, this execution (path `""`) or its child at `path`, waits in the tree's queue."""

    waiter: str


class QueueLeft(PathEvent, frozen=True):
    waiter: str


class DeadlineStopped(PathEvent, frozen=True):
    """All the work of one branch of the launch at `path` waits in the tree's queue, so its deadline stands still."""

    index: int | None = None
    """`None` for the branches that have not started, whose deadline stands still while all the others queue."""


class DeadlineResumed(PathEvent, frozen=True):
    index: int | None = None


class PauseOpened(PathEvent, frozen=True, kw_only=True):
    id: str
    name: str
    input: Shared
    schema: Raw
    """The JSON schema of the answer."""
    expires_at: float | None = None
    closes_at: float | None = None
    """When an answer is too late: the expiry, or an earlier deadline above the pause."""
    refused_answer: Raw = NOTHING
    """When the question is asked again: the answer that its validator refused."""
    refusal: str | None = None
    """Why that answer was refused."""
    is_required: bool = False
    """Whether its branch fails if it expires."""
    is_final: bool = False
    """Whether its answer is its branch's, with no arbiter or validator to pass."""


class PauseAnswered(PathEvent, frozen=True, kw_only=True):
    id: str
    answer: Raw
    variant: int | None = None
    """`None` when it was checked against the schema alone, which leaves the rest to the step."""
    variant_name: str = ""


class PauseClosed(PathEvent, frozen=True, kw_only=True):
    """`path` is the pause's, or that of the child which it is in."""

    id: str
    reason: Literal["expired", "withdrawn", "invalid"]


class ChildStarted(PathEvent, frozen=True, kw_only=True):
    """The parent started its child, or told it to go on. Each time has the next `round`."""

    child_id: str
    workflow: str
    round: int = 1
    is_retry: bool = False
    is_queued: bool = False


class ChildReported(PathEvent, frozen=True, kw_only=True):
    round: int
    stop: ExecutionStopped
    child_id: str = ""
    """Set by a queued child, which a reset may have replaced by the time that its report arrives."""


class ChildWoken(PathEvent, frozen=True):
    """The child at `path`, or one below it, has a message. Children go on only when their parent says."""


class ChildCancelled(PathEvent, frozen=True):
    pass


class CallStarted(PathEvent, frozen=True, kw_only=True):
    key: str
    account: str
    """The agent's name, `arbiter:<name>` or `router:<name>`."""
    model: str
    estimate: Usage
    provider: str = ""
    """Pydantic AI's name for it."""
    address: str = ""
    """The server's base URL."""
    booking: Booking | None = None


class CallEnded(PathEvent, frozen=True, kw_only=True):
    key: str
    outcome: CallOutcome
    usage: Usage
    booking: Booking | None = None
    is_imported: bool = False
    """Whether another store has booked it, so that no key or tag is charged for it here."""


class RequestMade(PathEvent, frozen=True, kw_only=True):
    """What a model was asked. `path` is where its turn is recorded. Digests name the records of `journal.requests`."""

    model: str
    setup: str
    messages: str
    """The digest of the last message, which names the one before it."""
    model_options: str = ""
    native: str = ""
    """For a user's Pydantic AI agent: a digest of its own messages and parameters."""
    framing: str = ""
    max_tokens: int | None = None
    copy_number: int = 1
    item_index: int | None = None
    contents: dict[str, Shared] = {}
    """By digest, the records that no earlier request of this execution holds."""


class RecordReused(PathEvent, frozen=True, kw_only=True):
    """The turn, question or child at `path` was paired with the one at `source` in another execution."""

    execution_id: str
    source: StepPath
    question: str = ""
    """For a question: a digest of its name and input."""
    child_id: str = ""
    """For a child: the one whose answers it may take."""


class EffectEvent(PathEvent, frozen=True):
    """About a step or a tool call that has an undo, or a child that may have some."""

    key: str
    """The step's idempotency key, or the child's id."""


class EffectOrigin(Struct, frozen=True):
    """Where an effect began whose undo an ancestor has taken over."""

    execution_id: str
    path: StepPath
    started_at: float
    positions: tuple[int, ...]
    """Its place among the effects of each execution on the way down."""


class EffectStarted(EffectEvent, frozen=True, kw_only=True):
    """On disk before the step runs, with all that its undo needs."""

    workflow: str
    step: str
    """The action, or `agent/tool`. Empty for a child."""
    arguments: dict[str, tuple[int, Shared]] = {}
    """The variant and the value of each of the undo's parameters."""
    state: Shared = NOTHING
    """The state that the step began with, as a patch, if the undo takes the `Context`."""
    copy_number: int = 1
    item_index: int | None = None
    origin: EffectOrigin | None = None


class EffectFinished(EffectEvent, frozen=True, kw_only=True):
    output: Shared
    variant: int = 0


class EffectDropped(EffectEvent, frozen=True):
    """There is nothing to undo: the step was stopped before it ran, or the child's effects have been taken over."""


class BranchesDiscarded(PathEvent, frozen=True):
    """The effects in the launch at `path` are to be undone, except in the branches whose answers were used."""

    kept: tuple[int, ...]


class UndoRequested(EffectEvent, frozen=True):
    pass


class UndoStarted(EffectEvent, frozen=True, kw_only=True):
    step: str
    attempt: int = 1


class UndoFinished(EffectEvent, frozen=True):
    pass


class UndoFailed(EffectEvent, frozen=True, kw_only=True):
    error: ErrorRecord
    retry_at: float | None = None
    """Set when it will run again."""


class Token(PathEvent, frozen=True, kw_only=True, omit_defaults=False):
    """A piece of a streamed answer. Listeners receive it; the journal does not."""

    step: str
    text: str
    call: str
    copy_number: int = 1
    item_index: int | None = None
    attempt: int = 1
    """Which of the step's model requests this is, from 1. A new number means that the text starts over."""
    offset: int = 0
    """How many characters of this call's text came before `text`."""


StoredEvent = (
    ExecutionStarted
    | ExecutionContinued
    | ExecutionStopped
    | CancelRequested
    | StepStarted
    | StepFinished
    | StepFailed
    | StepNoted
    | PartRecorded
    | StateSaved
    | ErrorHandled
    | LaunchStarted
    | LaunchItemsTruncated
    | BranchStarted
    | BranchHedged
    | BranchPaused
    | BranchEnded
    | ArbiterChecked
    | JoinDecided
    | QueueEntered
    | QueueLeft
    | DeadlineStopped
    | DeadlineResumed
    | PauseOpened
    | PauseAnswered
    | PauseClosed
    | ChildStarted
    | ChildReported
    | ChildWoken
    | ChildCancelled
    | RequestMade
    | RecordReused
    | CallStarted
    | CallEnded
    | EffectStarted
    | EffectFinished
    | EffectDropped
    | BranchesDiscarded
    | UndoRequested
    | UndoAllRequested
    | UndoStarted
    | UndoFinished
    | UndoFailed
    | StepsReset
)
