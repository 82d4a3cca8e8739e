"""Arbiters that decide by code whether an answer counts."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar, TypeAlias, TypeVar, overload

from msgspec import Struct

from quoral.core.values import Reject, Veto
from quoral.flow.agents import ModelArbiter
from quoral.flow.functions import local_names
from quoral.flow.steps import CodeStep, Location, P, caller_location

Verdict: TypeAlias = bool | Reject | Veto
VerdictT = TypeVar("VerdictT", bound=Verdict | Awaitable[Verdict])
MethodT = TypeVar("MethodT", bound=Callable[..., Verdict | Awaitable[Verdict]])

_MARKS = "_quoral_on_answer"


class FunctionArbiter(CodeStep[P, VerdictT]):
    """One function that judges every answer of a launch."""

    decorator = "arbiter"


@overload
def arbiter(function: Callable[P, VerdictT], /, *, name: str | None = None) -> FunctionArbiter[P, VerdictT]: ...
@overload
def arbiter(*, name: str | None = None) -> Callable[[Callable[P, VerdictT]], FunctionArbiter[P, VerdictT]]: ...
def arbiter(function: Callable[P, VerdictT] | None = None, /, *, name: str | None = None) -> Any:
    """Make an arbiter of a function. Its first parameter is the answer, and the others bind by type. It returns a
    `bool`, a `Reject` or a `Veto`.

    Args:
        function: The function. Leave it out to get a decorator with options.
        name: What results and the journal call it. By default, the function's name.

    Raises:
        TypeError: `function` is not a function, or an option is of the wrong type.
        ValueError: The name is not valid, or an option is out of range.
    """
    if isinstance(function, type):
        raise TypeError(f"@arbiter takes a function; make {function.__name__} a subclass of Arbiter instead")
    decorate = partial(FunctionArbiter, name=name)
    return decorate if function is None else decorate(function)


class Arbiter:
    """Subclass it, and mark one method with `@on_answer(step)` for each step of the launch."""

    name: ClassVar[str]
    """What results and the journal call it. The default is the name of the class."""


class AnswerBinding(Struct, frozen=True):
    """What one `@on_answer` leaves on a method."""

    step: Any
    location: Location
    local_names: dict[str, Any]


def on_answer(step: object, /) -> Callable[[MethodT], MethodT]:
    """Mark the method of an `Arbiter` that judges the answers of one step.

    Args:
        step: The step, or its name.
    """
    location = caller_location()

    def decorate(method: MethodT) -> MethodT:
        function = getattr(method, "__func__", method)
        mark = AnswerBinding(step, location, local_names(function))
        setattr(function, _MARKS, (*getattr(function, _MARKS, ()), mark))
        return method

    return decorate


def marked_methods(instance: object) -> list[tuple[AnswerBinding, Callable[..., Any]]]:
    """Each `@on_answer` of this object, with its bound method."""
    members = {name: member for owner in reversed(type(instance).__mro__) for name, member in vars(owner).items()}
    return [
        (mark, getattr(instance, name))
        for name, member in members.items()
        for mark in getattr(getattr(member, "__func__", member), _MARKS, ())
    ]


class AnyOf(Struct, frozen=True):
    arbiters: tuple[Any, ...]


AnyArbiter: TypeAlias = FunctionArbiter[..., Any] | Arbiter | type[Arbiter] | ModelArbiter | AnyOf


def any_of(*arbiters: AnyArbiter) -> AnyOf:
    """Try these in order; the first that accepts an answer accepts it. Put the cheap one first.

    Args:
        *arbiters: Arbiters of any kind.

    Raises:
        ValueError: There is none.
    """
    if not arbiters:
        raise ValueError("any_of needs at least one arbiter")
    return AnyOf(tuple(one for given in arbiters for one in (given.arbiters if isinstance(given, AnyOf) else (given,))))
