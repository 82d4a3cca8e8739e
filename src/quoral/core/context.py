"""What a step can know about where it runs."""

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
