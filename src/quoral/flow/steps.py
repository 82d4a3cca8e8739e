"""The steps that run code, ask a person or start a child, and the markers that name a step in an annotation."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, overload

from msgspec import Struct

from quoral.core.checks import check_count, check_name
from quoral.core.durations import check_duration
from quoral.flow.checks import check_type
from quoral.flow.functions import function_name, local_names, underlying

P = ParamSpec("P")
R = TypeVar("R")


class Location(Struct, frozen=True):
    file: str
    line: int


def caller_location() -> Location:
    """The nearest line of the call stack that is outside Quoral."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "quoral":
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


@dataclass(frozen=True, kw_only=True)
class Retry:
    """A policy for running a failed step again. A limit, such as a budget, is never retried.

    Args:
        attempts: The most attempts, including the first.
        backoff: The first wait. It doubles after each attempt.
        max_backoff: The longest wait.
        on: The errors to retry. Subclasses and causes match too.

    Raises:
        TypeError: A count or a duration is of the wrong type.
        ValueError: One is out of range.
    """

    attempts: int = 3
    backoff: timedelta = timedelta(seconds=1)
    max_backoff: timedelta = timedelta(minutes=1)
    on: type[Exception] | tuple[type[Exception], ...] = Exception

    def __post_init__(self) -> None:
        check_count("Retry(attempts=)", self.attempts)
        check_duration("Retry(backoff=)", self.backoff or None)
        check_duration("Retry(max_backoff=)", self.max_backoff)


class Step:
    """The base of everything that `.to(...)` takes. Steps are compared by identity.

    Args:
        name: What results and the journal call it.
        timeout: The longest that one attempt may take.
        retry: When to run it again after a failure.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: An option is out of range.
    """

    def __init__(self, name: str, *, timeout: timedelta | None = None, retry: Retry | None = None) -> None:
        check_name(type(self).__name__, name)
        check_duration("timeout", timeout)
        check_type("retry", retry, Retry | None, "a policy such as Retry(attempts=3)")
        self.name = name
        self.timeout = timeout
        self.retry = retry
        self.location = caller_location()

    def times(self, count: int) -> "Copies":
        """`count` copies of this step, as branches of a launch or members of a group.

        Args:
            count: At least 1.

        Raises:
            TypeError: `count` is not a whole number.
            ValueError: `count` is below 1.
        """
        check_count("times", count)
        return Copies(self, count)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def is_step(value: object) -> bool:
    """Whether `value` is a `Step` or a bare `pydantic_ai.Agent`. Nobody has one before importing that library."""
    if isinstance(value, Step):
        return True
    agents = sys.modules.get("pydantic_ai.agent")
    return agents is not None and isinstance(value, agents.AbstractAgent)


def name_or_self(step: Any) -> Any:
    """The name of a step that is given as itself or by name."""
    return getattr(step, "name", step)


class Copies(Struct, frozen=True):
    branch: Any
    count: int


class CodeStep(Step, Generic[P, R]):
    """A function whose parameters bind by type. It stays callable as that function."""

    decorator = "action"

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None,
        *,
        timeout: timedelta | None = None,
        retry: Retry | None = None,
    ) -> None:
        if not callable(function):
            mark = f"@{self.decorator}"
            raise TypeError(f'{mark} takes a function, not {function!r}; to name one, write {mark}(name="...")')
        if not isinstance(self, Action):
            refuse_undo(function, f"@{self.decorator}")
        if isinstance(function, CodeStep):
            self.local_names: dict[str, Any] = function.local_names
            function = function.function
        else:
            self.local_names = local_names(function)
        update_wrapper(self, function, updated=())
        super().__init__(function_name(function) if name is None else name, timeout=timeout, retry=retry)
        self.function: Callable[P, R] = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function directly, with no binding, timeout or retry.

        Args:
            *args: Passed to the function.
            **kwargs: Passed to the function.
        """
        return self.function(*args, **kwargs)


class Action(CodeStep[P, R]):
    """A function as a step. Make one with `@action`.

    Args:
        function: An async or plain function.
        name: What results and the journal call it. By default, the function's name.
        timeout: The longest that one attempt may take.
        retry: When to run it again after a failure.
        undo: What takes its effect back.

    Raises:
        TypeError: `function` is not a function, or an option is of the wrong type.
        ValueError: The name is not valid, or an option is out of range.
    """

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None,
        *,
        timeout: timedelta | None = None,
        retry: Retry | None = None,
        undo: Callable[..., object] | None = None,
    ) -> None:
        super().__init__(function, name, timeout=timeout, retry=retry)
        inherited = function.undo if isinstance(function, Action) else None
        self.undo: Action[..., object] | None = undo_action(undo) or inherited


def undo_action(undo: Callable[..., object] | None) -> Action[..., object] | None:
    """What an `undo=` option names. An action is taken as it is, with its own timeout and retry policy."""
    if undo is None:
        return None
    if not callable(undo):
        raise TypeError(f"undo takes a function that takes the step's effect back, not {undo!r}")
    if inspect.isgeneratorfunction(inner := underlying(undo)) or inspect.isasyncgenfunction(inner):
        raise TypeError(f"the undo {function_name(undo)} is a generator, so calling it would run nothing; remove yield")
    return undo if isinstance(undo, Action) else Action(undo, None)


def refuse_undo(function: object, place: str) -> None:
    """For a place that calls a function outside a step of its own, so that nothing would take its effect back."""
    if isinstance(function, Action) and function.undo is not None:
        raise TypeError(
            f"{function.name} has an undo, which {place} would never run; "
            "use it as a step or as a tool of a quoral.Agent, or pass a function without one"
        )


@overload
def action(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    timeout: timedelta | None = None,
    retry: Retry | None = None,
    undo: Callable[..., object] | None = None,
) -> Action[P, R]: ...
@overload
def action(
    *,
    name: str | None = None,
    timeout: timedelta | None = None,
    retry: Retry | None = None,
    undo: Callable[..., object] | None = None,
) -> Callable[[Callable[P, R]], Action[P, R]]: ...
def action(
    function: Callable[P, R] | None = None,
    /,
    *,
    name: str | None = None,
    timeout: timedelta | None = None,
    retry: Retry | None = None,
    undo: Callable[..., object] | None = None,
) -> Any:
    """Make a step of an async or plain function. Its parameters bind by type; a plain one runs in a thread.

    Args:
        function: The function. Leave it out to get a decorator with options.
        name: What results and the journal call it. By default, the function's name.
        timeout: The longest that one attempt may take.
        retry: When to run it again after a failure.
        undo: A function that takes the effect back if the step's branch is not used, or the execution is cancelled.
            Its parameters bind like the action's. It may also take the output as `T | None`, which is `None` if the
            step was cut off or failed.

    Raises:
        TypeError: `function` is not a function, or an option is of the wrong type.
        ValueError: The name is not valid, or an option is out of range.
    """
    decorate = partial(Action, name=name, timeout=timeout, retry=retry, undo=undo)
    return decorate if function is None else decorate(function)


def input_types(given: Any) -> tuple[Any, ...]:
    """The types that an `input=` option names."""
    if isinstance(given, list) or given == ():
        raise TypeError(f"input takes one type or a tuple of types, not {given!r}")
    return given if isinstance(given, tuple) else (given,)


class Question(Step):
    """A step that a person answers. Its branch pauses until `app.resume`, or until it `expires`.

    Args:
        name: What pauses and the journal call it.
        input: The type of what the person sees, or a tuple of types. With several, `pause.input` is a tuple.
        output: The type of the answer.
        expires: How long the question stays open. After that the step fails with `QuestionExpiredError`.
        reusable: Whether a run with `reuse=` may take the earlier answer to the same input, instead of asking again.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: An option is out of range.
    """

    def __init__(
        self, name: str, *, input: Any, output: Any, expires: timedelta | None = None, reusable: bool = False
    ) -> None:
        super().__init__(name)
        check_type("reusable", reusable, bool, "True or False")
        self.reusable = reusable
        check_duration("expires", expires)
        self.inputs = input_types(input)
        self.output = output
        self.expires = expires


class ChildStep(Step):
    """A step that runs as an execution of its own: a `Workflow`, or `ThisWorkflow`."""


ThisWorkflow = ChildStep("ThisWorkflow")
"""The workflow in which it is used. That workflow needs a `max_depth`."""


class Router(CodeStep[P, R]):
    """A function that picks a route."""

    decorator = "router"


@overload
def router(function: Callable[P, R], /, *, name: str | None = None) -> Router[P, R]: ...
@overload
def router(
    *, name: str | None = None, timeout: timedelta | None = None, retry: Retry | None = None
) -> Callable[[Callable[P, R]], Router[P, R]]: ...
def router(
    function: Callable[P, R] | None = None,
    /,
    *,
    name: str | None = None,
    timeout: timedelta | None = None,
    retry: Retry | None = None,
) -> Any:
    """Make a router of a function that returns a route's name or a `Choice`. Its parameters bind by type.

    Args:
        function: The function. Leave it out to get a decorator with options.
        name: What results and the journal call it. By default, the function's name.
        timeout: The longest that one attempt may take.
        retry: When to run it again after a failure.

    Raises:
        TypeError: `function` is not a function, or an option is of the wrong type.
        ValueError: The name is not valid, or an option is out of range.
    """
    decorate = partial(Router, name=name, timeout=timeout, retry=retry)
    return decorate if function is None else decorate(function)


START = Step("START")
"""The execution's input, as the producer in `From(START)`."""


@dataclass(frozen=True, eq=False)
class From:
    """In `Annotated[T, From(step)]`: bind the `T` that `step` gave, whatever came after it.

    Args:
        step: A step, or `START` for the execution's input.

    Raises:
        TypeError: `step` is neither.
    """

    step: Any

    def __post_init__(self) -> None:
        if not is_step(self.step):
            raise TypeError(f"From takes a step or START, not {self.step!r}")
