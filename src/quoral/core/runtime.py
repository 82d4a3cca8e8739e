"""The step-runtime protocol: all that a model step may ask of the engine.

A step that must wait for a person or for a child on another worker does not block. It raises
`Suspended`, and later runs again from its start, finding what it had recorded.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from msgspec import Struct

from quoral.core.context import Context
from quoral.core.money import Amount, PoolLimit, Refusal, Usage
from quoral.core.paths import StepPath

if TYPE_CHECKING:  # Reading a store needs this module, and should not have to load Pydantic.
    from quoral.core.encoding.codec import Codec

T = TypeVar("T")

Placement = Literal["same_instance", "any_instance"]
CallOutcome = Literal["answered", "failed", "cancelled", "lost", "reused"]
PartKind = Literal["prompt", "turn", "tool", "note", "conversation"]


class Suspended(BaseException):
    """Unwinds a branch that can only wait. It passes through `except Exception`."""

    def __init__(self, waits: Iterable[StepPath], wake_at: float | None = None, *, is_paused: bool = True) -> None:
        self.waits = tuple(waits)
        """The paths of the pauses and children that it waits for."""
        self.wake_at = wake_at
        self.is_paused = is_paused
        """False while a child works elsewhere: the branch then keeps its slot."""

    @classmethod
    def together(cls, parts: Sequence[Suspended], wake_at: float | None = None) -> Suspended:
        """One suspension for concurrent work in which every part waits."""
        times = [time for time in (wake_at, *(part.wake_at for part in parts)) if time is not None]
        waits = (path for part in parts for path in part.waits)
        return cls(waits, min(times, default=None), is_paused=all(part.is_paused for part in parts))


class Input(Struct, frozen=True):
    """A value for a model to read. `value` is the step's own copy, and `None` if an optional one is absent."""

    codec: Codec
    value: Any
    producer: str = ""
    """The name of the step or launch that gave it."""


class RouteOption(Struct, frozen=True):
    """A route that a model router may take, with the names and descriptions of its optional branches."""

    name: str
    when: str
    optional: tuple[tuple[str, str], ...] = ()


class CallConditions(Struct, frozen=True):
    """What holds for every model call of one step."""

    budgets: tuple[PoolLimit, ...]
    may_be_cancelled: bool
    """Whether a join above the step, in any ancestor, can end without it."""
    is_racing: bool
    """Whether a deadline runs, or a quorum or vote can be decided without the step."""
    is_in_batch: bool


class RequestRecord(Struct, frozen=True):
    """A request to a model, as the digests of `journal.events.RequestMade` and the records that they name."""

    model: str
    """Empty if an answer from any model will do."""
    model_options: str
    setup: str
    messages: str
    native: str
    contents: dict[str, bytes]
    """All but those of its history."""
    history: Callable[[], Iterable[tuple[str, bytes]]] = tuple
    """Gives the digest and record of each message of its history, the last first."""


class ModelCall(Protocol):
    """One request to a model. Each attempt at it goes from `reserve` through `begin` to `end`."""

    @property
    def conditions(self) -> CallConditions: ...

    @property
    def has_listeners(self) -> bool:
        """Whether anyone would receive `token`."""

    def current_budgets(self) -> tuple[PoolLimit, ...]:
        """The budgets for the next attempt, each keyed one on the pool of the period that will pay for it."""

    async def reserve(self, amount: Amount, limits: Sequence[PoolLimit]) -> Refusal | None:
        """Try once to hold `amount` within all of `limits`, across processes."""

    def note_budget_wait(self, budget: PoolLimit) -> AbstractContextManager[None]:
        """Inside the block the call waits for room in `budget`, which does not count against a deadline."""

    async def wait_for_release(self) -> None:
        """Wait until a hold may have been freed since the last refusal. Returns within a second anyway."""

    async def pace(self, pool: str, amount: float, per_minute: float) -> float:
        """Book `amount` (or refund it, if negative) on a rate shared across processes; gives the seconds to wait."""

    async def begin(self, *, account: str, model: str, estimate: Usage, provider: str, address: str) -> None:
        """Journal the attempt and wait until it is on disk. If it never ends, as after a crash, it used `estimate`."""

    def token(self, text: str) -> None:
        """Stream a piece of the answer to listeners. It is not journalled."""

    def end(self, outcome: CallOutcome, usage: Usage) -> None:
        """Journal what the attempt used, and free its hold in the same commit. Works in a cancelled step."""


class StepRuntime(Context[Any, Any], Protocol):
    """The engine, as one step, arbiter check or routing sees it. It is also that step's `Context`."""

    @property
    def can_recurse(self) -> bool:
        """False at `max_depth`."""

    @property
    def has_budget(self) -> bool:
        """Whether any budget limits the execution."""

    def began_guarded(self, tool: str) -> bool:
        """Whether the code that started the execution guarded this step's `tool`, and this code does not."""

    def model_call(self, outage: Callable[[], str | None]) -> AbstractAsyncContextManager[ModelCall]:
        """A new call. Leaving the block frees whatever it still holds.

        `outage` gives the provider's fault that the call is waiting out, if there is one.
        """

    def part(self, key: str) -> StepRuntime:
        """A runtime at `path/key`, for one tool call: its own records, pause, child and idempotency key.

        Open pauses are listed in the natural order of their paths.
        """

    def recorded(self, key: str) -> bytes | None:
        """The JSON that `record` was given for `key`, by this run or an earlier one, retries included."""

    def record(self, key: str, kind: PartKind, data: bytes) -> None:
        """Journal JSON under `key`, with the changes to `state` so far."""

    def record_request(self, key: str, request: RequestRecord, framing: bytes, max_tokens: int | None) -> None:
        """Journal what is being sent for the turn that will be recorded under `key`."""

    @property
    def is_reusing(self) -> bool:
        """Whether the execution may take another's recorded answers."""

    async def reuse_turn(self, key: str, request: RequestRecord, account: str) -> bytes | None:
        """A reused answer to `request`, which is then the turn recorded under `key`. Call it only if `is_reusing`."""

    def interrupt(self, error: Exception) -> BaseException:
        """Stop the execution with an error that no join or side path may absorb. Gives what the step raises."""

    async def durable(self) -> None:
        """Wait until all that this step has journalled is on disk. Call it before each effect.

        Raises `CancelledError` if the step has lost its launch.
        """

    async def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's function: awaited if async, in a thread if plain."""

    async def run_undoable(self, tool: str, arguments: Mapping[str, Any], call: Callable[[], Awaitable[Any]]) -> Any:
        """Journal what the undo of `tool` needs, then `call` it."""

    @property
    def has_asked(self) -> bool:
        """Whether a pause was opened at this path, by this code or by another version of it."""

    async def ask(self, name: str, question: Input, answer: Codec, expires: timedelta | None = None) -> Any:
        """The answer to the pause at this path. Opens it and raises `Suspended` until there is one."""

    async def run_child(self, workflow: Any, value: object, placement: Placement = "same_instance") -> Input:
        """The output of `workflow` (or `ThisWorkflow`), run once as the child at this path. May raise `Suspended`."""

    def input_of(self, workflow: Any) -> Codec:
        """What `workflow` (or `ThisWorkflow`) takes: the union of the types of its starts."""

    def history(self) -> list[bytes]:
        """The conversation on this path: what `add_history` was given, oldest first."""

    def fold_history(self, add: Callable[[T | None, bytes], T]) -> T | None:
        """Apply `add` to each entry of `history` in turn. Its results are kept for the execution's later steps."""

    def add_history(self, turns: bytes) -> None:
        """Add JSON to the conversation, if this step succeeds."""
