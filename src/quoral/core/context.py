"""What a step can know about where it runs."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Generic, Protocol

from msgspec import Struct
from typing_extensions import TypeVar

from quoral.core.clock import Clock

DepsT = TypeVar("DepsT", default=Any, covariant=True)
StateT = TypeVar("StateT", default=Any, covariant=True)


class StepInfo(Struct, frozen=True):
    """Which step is running: its name, its place in the execution, and which attempt this is."""

    name: str
    path: str
    """Unique in its execution, and the same after a restart."""
    copy_number: int = 1
    """Which copy of a repeated branch this is, from 1."""
    item_index: int | None = None
    """Which item, or batch, of the nearest `for_each` this is, from 0."""
    attempt: int = 1


class Context(Protocol, Generic[DepsT, StateT]):
    """Annotate a parameter with `Context`, or `Context[Deps, State]`, to receive it."""

    @property
    def step(self) -> StepInfo: ...

    @property
    def execution_id(self) -> str: ...

    @property
    def depth(self) -> int:
        """The execution's depth in its tree. The root's is 1."""

    @property
    def tags(self) -> Mapping[str, str]:
        """Those that the root of its tree was started with."""

    @property
    def clock(self) -> Clock: ...

    @property
    def deps(self) -> DepsT:
        """Whatever was given as `App(deps=)`."""

    @property
    def state(self) -> StateT:
        """This branch's own copy of the workflow's `state=`. Changes are kept if the step succeeds."""

    @property
    def idempotency_key(self) -> str:
        """The same each time this step of this execution runs: after a crash, and on every retry."""

    def meta(self, **notes: object) -> None:
        """Add `notes`, by name, to this step's trace entry."""

    async def charge(
        self, *, model: str, input_tokens: int = 0, output_tokens: int = 0, usd: Decimal | float | str | None = None
    ) -> None:
        """Book a model call that this step has made by itself, in the spend and in every budget above it.

        Args:
            model: The model's name, such as `"PROVIDER:MODEL"`.
            input_tokens: What the call read.
            output_tokens: What it wrote.
            usd: What it cost. By default, the tokens at the model's price.

        Raises:
            BudgetExceededError: A budget is now overspent. The call is booked all the same.
            ConfigurationError: A budget is in dollars, and neither `usd` nor a price is known. The call is booked.
            ValueError: A count or `usd` is negative, or implausibly large. Nothing is booked.
        """
