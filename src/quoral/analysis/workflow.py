"""A named, checked flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypedDict, Unpack, get_origin, overload

from typing_extensions import TypeVar

from quoral.analysis.analyser import analyse
from quoral.analysis.plan import Definition
from quoral.core.checks import check_count
from quoral.core.money import Budget
from quoral.flow.builders import Flow, chains_of
from quoral.flow.checks import check_bound, check_type
from quoral.flow.segments import StartHead
from quoral.flow.steps import ChildStep

InputT = TypeVar("InputT", default=Any, contravariant=True)
OutputT = TypeVar("OutputT", default=Any, covariant=True)
I1 = TypeVar("I1")
I2 = TypeVar("I2")
I3 = TypeVar("I3")
I4 = TypeVar("I4")
O1 = TypeVar("O1")
O2 = TypeVar("O2")
O3 = TypeVar("O3")
O4 = TypeVar("O4")


class _Options(TypedDict, total=False):
    version: str
    max_depth: int | None
    max_concurrent_executions: int
    state: type | None
    budget: Budget | None
    undo_on_failure: bool
    removed_steps: Sequence[str]


class Workflow(ChildStep, Generic[InputT, OutputT]):
    """A named flow, checked when it is built. That needs no key or network. It can also be a step or a tool.

    Args:
        name: What executions, results and the command call it.
        *paths: One for each type of input, each from `start(T)` to a finish.
        version: Recorded with each execution. An open execution goes on only under the version that it began with.
        max_depth: How deep `ThisWorkflow` may recurse, counting the root as 1.
        max_concurrent_executions: How many executions of its tree of children may run at once.
        state: The class of `context.state`. Every field needs a default.
        budget: The most that one execution, with its children, may spend.
        undo_on_failure: Whether an execution that fails first runs the undo of every step that began, as a cancelled
            one does.
        removed_steps: The names of steps that an earlier release had, and that its open executions may go on without.

    Raises:
        FlowError: The flow is wrong. It lists every problem.
        TypeError: An argument is of the wrong kind.
        ValueError: An option is out of range.
    """

    @overload
    def __init__(self: Workflow[I1, O1], name: str, first: Flow[I1, O1], /, **options: Unpack[_Options]) -> None: ...
    @overload
    def __init__(
        self: Workflow[I1 | I2, O1 | O2],
        name: str,
        first: Flow[I1, O1],
        second: Flow[I2, O2],
        /,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Workflow[I1 | I2 | I3, O1 | O2 | O3],
        name: str,
        first: Flow[I1, O1],
        second: Flow[I2, O2],
        third: Flow[I3, O3],
        /,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def __init__(
        self: Workflow[I1 | I2 | I3 | I4, O1 | O2 | O3 | O4],
        name: str,
        first: Flow[I1, O1],
        second: Flow[I2, O2],
        third: Flow[I3, O3],
        fourth: Flow[I4, O4],
        /,
        *more: Flow[I4, O4],
        **options: Unpack[_Options],
    ) -> None: ...
    def __init__(
        self,
        name: str,
        /,
        *paths: Flow[Any, Any],
        version: str = "1",
        max_depth: int | None = None,
        max_concurrent_executions: int = 10,
        state: type | None = None,
        budget: Budget | None = None,
        undo_on_failure: bool = False,
        removed_steps: Sequence[str] = (),
    ) -> None:
        super().__init__(name)
        check_count("max_depth", max_depth)
        check_bound("max_concurrent_executions", max_concurrent_executions)
        check_type("version", version, str, 'a string such as "2"')
        if state is not None and not isinstance(get_origin(state) or state, type):
            raise TypeError(f"state takes a class, such as a Pydantic model with defaults, not {state!r}")
        check_type("budget", budget, Budget | None, "a Budget such as Budget(usd=1)")
        check_type("undo_on_failure", undo_on_failure, bool, "True or False")
        check_type("removed_steps", removed_steps, list | tuple, 'a list of names such as ["notify"]')
        for removed in removed_steps:
            check_type("removed_steps", removed, str, 'a list of names such as ["notify"]')
        definition = Definition(
            name, version, state, budget, max_depth, max_concurrent_executions, frozenset(removed_steps)
        )
        chains = chains_of("Workflow", paths or [None], StartHead, "start(T)")
        self.chains = chains
        """The paths as they were written. Not for users."""
        self.analysis = analyse(definition, chains, self.location, undo_on_failure=undo_on_failure)
        self.plan = self.analysis.plan
