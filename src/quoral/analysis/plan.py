"""A checked flow, in the form that the engine runs.

All binding is settled here. At run time a path's scope is only a map from slot numbers to values: a node
says which slots it reads, writes and clears. A node's `key` is unique among the nodes of its sequence and
is its segment of the step path.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from inspect import iscoroutinefunction
from typing import Any, Literal

from msgspec import Struct

from quoral.analysis.planned_undo import PlannedUndo
from quoral.core.encoding.codec import Codec
from quoral.core.joins import Join
from quoral.core.money import Budget
from quoral.core.runtime import Placement
from quoral.flow.agents import ModelArbiter
from quoral.flow.steps import Step
from quoral.journal.events import StepKind


class Param(Struct, frozen=True):
    """One argument of a step. An empty slot gives `None`."""

    name: str | None
    """The keyword to pass it by, or `None` to pass it by position. Positional ones come first."""
    slot: int
    form: Literal["value", "answer", "answers", "context"] = "value"
    """`T`, `Answer[T]`, `list[Answer[T]]`, or the `Context`, which has no slot."""
    codec: Codec | None = None
    """Of the declared type. Set for what a model or a person reads."""


class Output(Struct, frozen=True):
    """Where a new value goes: first empty `clears`, then fill the slots of its variant."""

    codec: Codec
    writes: tuple[tuple[int, ...], ...]
    """One entry for each of `codec.variants`."""
    clears: tuple[int, ...] = ()


class Handler(Struct, frozen=True):
    """`on_error` or `on_join_error`. Unless its nodes finish, the path goes on after the covered node."""

    key: str
    catches: tuple[type[Exception], ...]
    error_slots: tuple[tuple[int, type[Exception]], ...]
    """Each slot gets the first of the error and its causes that is of its class, or is emptied."""
    nodes: "tuple[Node, ...]"


class Node(Struct, frozen=True, kw_only=True):
    key: str
    handlers: tuple[Handler, ...] = ()


class StepNode(Node, frozen=True, kw_only=True, dict=True):
    """A step that gives one value. Routers and `until` are steps too, whose value no slot receives."""

    kind: StepKind
    name: str
    step: Step
    params: tuple[Param, ...]
    """A child has exactly one."""
    output: Output
    function: Callable[..., Any] | None = None
    """Set when the step is code: an action, a code router or `until`."""
    recursing: frozenset[int] = frozenset()
    """The variants of an agent's output whose case in the next switch leads to `ThisWorkflow`."""
    placement: Placement = "same_instance"
    child_start: int = 0
    """Which of the child's paths the parameter starts."""
    shown: Codec | None = None
    """Of what a question shows: its input, or a tuple of several."""
    undo_params: tuple[Param, ...] | None = None
    """Set if the action has an undo: the arguments to store for it, each with its name and codec."""

    @cached_property
    def is_direct(self) -> bool:
        """Whether running it is just awaiting its function with values by position, so that it needs no context."""
        takes_values = all(param.form == "value" and param.name is None for param in self.params)
        is_async = iscoroutinefunction(self.function)
        return is_async and takes_values and self.undo_params is None and self.step.timeout is None


class FinishNode(Node, frozen=True, kw_only=True):
    """Only on the execution's own path, never inside a branch."""

    index: int
    """In `Plan.finishes`."""
    slot: int
    """If it is empty, the output is `None`."""


class Case(Struct, frozen=True):
    key: str
    slots: tuple[int, ...]
    """The case is taken when any of these is filled."""
    nodes: tuple[Node, ...]


class SwitchNode(Node, frozen=True, kw_only=True):
    cases: tuple[Case, ...]


class OptionalBranch(Struct, frozen=True):
    name: str
    when: str
    recurses: bool = False


class RoutePath(Struct, frozen=True):
    name: str
    """Also its segment of the step path."""
    when: str
    nodes: tuple[Node, ...]
    optional: tuple[OptionalBranch, ...] = ()
    """The optional branches of the launch that is `nodes[0]`."""
    recurses: bool = False


class RouteNode(Node, frozen=True, kw_only=True):
    router: StepNode
    """Runs at this node's own path. Its codec is `list[str]`: the route, then the optional branches."""
    routes: tuple[RoutePath, ...]


class LoopNode(Node, frozen=True, kw_only=True):
    """Runs `body`, then `until`, in one scope, until that is true or `max_iterations` rounds are done."""

    body: tuple[Node, ...]
    until: StepNode | None
    """Its codec is `bool`, and its key differs from those in `body`."""
    max_iterations: int


class Check(Struct, frozen=True):
    """One arbiter, for the answers of one branch. Its parameters bind in the scope that the branch ends with."""

    name: str
    params: tuple[Param, ...]
    """The answer first. For a model, the branch's inputs follow."""
    function: Callable[..., Any] | None = None
    arbiter: ModelArbiter | None = None
    criterion: str = ""


class PlannedBranch(Struct, frozen=True, kw_only=True):
    name: str
    """What groups, weights and the journal call it."""
    nodes: tuple[Node, ...]
    count: int = 1
    """How many copies are listed in a row."""
    first_copy: int = 1
    """The `copy_number` of the first of them."""
    is_optional: bool = False
    answer: int | None = None
    """The slot of its answer, in the scope that it ends with. A vote reads its key from this."""
    checks: tuple[tuple[Check, ...], ...] = ()
    """Every inner tuple must accept, and one accepts when any of its checks does."""
    revisions: tuple[int, ...] = ()
    """How often each of `checks` may send the answer back to the last node, an agent. Empty if none may."""
    scorer: StepNode | None = None
    """Gives the score of an accepted answer. No slot receives it."""

    @property
    def scored_nodes(self) -> tuple[Node, ...]:
        """Its nodes, and then its scorer if it has one."""
        return self.nodes if self.scorer is None else (*self.nodes, self.scorer)

    @property
    def is_judged(self) -> bool:
        """Whether an arbiter or a scorer comes between its answer and the join."""
        return bool(self.checks) or self.scorer is not None


class Give(Struct, frozen=True):
    """Takes `source` from the scope that a branch ended with, if it is filled."""

    source: int
    singles: tuple[int, ...] = ()
    """Slots for which the first such value wins."""
    lists: tuple[int, ...] = ()
    """Slots of lists to append it to."""
    extends: tuple[int, ...] = ()
    """Lists to extend with the items of `source`, which is a list that a nested join made."""


class Intake(Struct, frozen=True, kw_only=True):
    """How the answers of a launch enter the scope: empty `clears`, start `lists` empty, then apply `gives`."""

    clears: tuple[int, ...]
    lists: tuple[tuple[int, ...], ...]
    """The slots of each list. `Give.lists` names a list by the first of its slots."""
    gives: tuple[tuple[Give, ...], ...]
    """One entry for each of `LaunchNode.branches`."""
    failures: int | None = None
    """The slot of `list[Failure]`."""
    outcome: int | None = None
    """The slot of `Vote[T]` or `Ranking[T]`."""


class GroupPath(Struct, frozen=True):
    """Unless its nodes finish, the path goes on after the launch."""

    key: str
    intake: Intake
    nodes: tuple[Node, ...]


class Items(Struct, frozen=True, kw_only=True):
    """What makes a launch a `for_each`."""

    source: int
    output: Output
    """Where a branch finds its item, or its batch."""
    max_items: int | None = None
    batch_size: int | None = None


class Layout(Struct, frozen=True):
    """The positions of a launch."""

    kinds: tuple[int, ...]
    """Which of the node's branches runs at each."""
    copies: tuple[int, ...]
    """Each one's copy number. Empty for a `for_each`."""
    names: tuple[str, ...]
    listed: tuple[tuple[str, int], ...]
    """Each branch's name, and how many positions in a row it takes."""


class LaunchNode(Node, frozen=True, kw_only=True):
    """Its `handlers` cover the launch and the join, but not the groups' paths."""

    branches: tuple[PlannedBranch, ...]
    """Exactly one, with `items`."""
    layout: Layout
    """Without the optional branches."""
    join: Join
    rule: str
    """The join as it was written."""
    intake: Intake | None
    """`None` for groups, which each have their own."""
    partial: Intake | None = None
    """For the handlers: the answers that did finish."""
    groups: tuple[GroupPath, ...] = ()
    items: Items | None = None
    max_concurrency: int | None = None


class Start(Struct, frozen=True):
    output: Output
    nodes: tuple[Node, ...]


class PlannedFinish(Struct, frozen=True):
    name: str
    codec: Codec


class Definition(Struct, frozen=True):
    """The name and the options that a `Workflow` was given."""

    name: str
    version: str
    state: type | None
    budget: Budget | None
    max_depth: int | None
    max_concurrent_executions: int
    removed_steps: frozenset[str]


class Plan(Definition, frozen=True, kw_only=True, eq=False):
    starts: tuple[Start, ...]
    finishes: tuple[PlannedFinish, ...]
    output: Codec
    """The union of the finishes' types."""
    children: Mapping[Step, "Plan"]
    """The workflows that it starts itself, as steps or as tools. `ThisWorkflow` is not among them."""
    model_steps: tuple[Step, ...]
    """Its own agents, model arbiters and model routers."""
    guarded_tools: tuple[str, ...]
    """What `guards_of` gives for each step in its tree."""
    has_children: bool
    """`ThisWorkflow` counts as a child."""
    is_spread: bool
    """Whether it, or any workflow below it, places a child on any instance."""
    can_wait: bool
    """Whether it has a question, a child, or an agent that has tools."""
    shape: bytes = b""
    """A JSON object from each place in the flow to all that must not change there while an execution is open."""
    digest: str = ""
    """The digest of `shape`."""
    prompt_version: str = ""
    undos: Mapping[str, PlannedUndo] = {}
    """Its own and its descendants', by `undo_key`."""
    undo_on_failure: bool = False
