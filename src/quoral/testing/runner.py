"""Runs one step or one arbiter by itself."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Generic, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from quoral.analysis.annotations import MISSING, need_of, signature_of
from quoral.analysis.workflow import Workflow
from quoral.app.app import App
from quoral.core.clock import Clock
from quoral.core.context import StepInfo
from quoral.core.encoding.codec import CodecError, codec_for
from quoral.core.errors import ArbiterError, InvalidOutputError, UsageError
from quoral.core.money import Usage, checked_usage
from quoral.core.runtime import Input, StepRuntime
from quoral.core.tags import checked_tags
from quoral.core.values import Reject, Veto
from quoral.engine.services import Interceptor
from quoral.engine.threads import Threads
from quoral.flow.agents import Agent, ModelArbiter, PydanticAgent
from quoral.flow.arbiters import Arbiter, FunctionArbiter, Verdict, marked_methods
from quoral.flow.paths import start
from quoral.flow.steps import Action, CodeStep, name_or_self
from quoral.models.service import Models
from quoral.testing.arguments import Values, fits
from quoral.testing.clock import VirtualClock
from quoral.testing.offline import blocking, model_or_empty_script

T = TypeVar("T", default=Any)


class RunOptions(TypedDict, total=False):
    arguments: Mapping[str, object]
    """Values by parameter name, for those that a type cannot tell apart."""
    deps: Any
    state: Any
    """The step works on a copy."""
    model: Any
    clock: Clock
    """By default a virtual one that jumps."""
    copy_number: int
    item_index: int
    tags: Mapping[str, str]


@dataclass(frozen=True)
class StepRun(Generic[T]):
    """What `run_step` gives.

    Args:
        output: What the step returned.
        state: The state as the step left it.
        notes: What it gave `context.meta`.
        charges: The model and the usage of each call that it gave `context.charge`.
    """

    output: T
    state: Any = None
    notes: Mapping[str, object] = field(default_factory=dict)
    charges: Sequence[tuple[str, Usage]] = ()


class _StandaloneContext:
    execution_id = "test"
    depth = 1

    def __init__(self, name: str, options: RunOptions) -> None:
        self.step = StepInfo(name, name, options.get("copy_number", 1), options.get("item_index"))
        self.idempotency_key = f"test-{name}-{self.step.copy_number}-{self.step.item_index}"
        self.clock = options.get("clock") or VirtualClock(autojump=True)
        self.deps = options.get("deps")
        self.own_state = deepcopy(options.get("state"))
        self.tags = checked_tags(options.get("tags"))
        self.charges: list[tuple[str, Usage]] = []
        self.notes: dict[str, object] = {}

    @property
    def state(self) -> Any:
        if self.own_state is None:
            raise UsageError(f"{self.step.name} uses the state: pass one with state=")
        return self.own_state

    def meta(self, **notes: object) -> None:
        self.notes.update(notes)

    async def charge(
        self, *, model: str, input_tokens: int = 0, output_tokens: int = 0, usd: Decimal | float | str | None = None
    ) -> None:
        self.charges.append((model, checked_usage(model, input_tokens, output_tokens, usd)))


@overload
async def run_step(
    step: CodeStep[..., Awaitable[T]], /, *values: object, **options: Unpack[RunOptions]
) -> StepRun[T]: ...
@overload
async def run_step(step: CodeStep[..., T], /, *values: object, **options: Unpack[RunOptions]) -> StepRun[T]: ...
@overload
async def run_step(step: object, /, *values: object, **options: Unpack[RunOptions]) -> StepRun[Any]: ...
async def run_step(step: object, /, *values: object, **options: Unpack[RunOptions]) -> StepRun[Any]:
    """Run one step by itself. Code is called once, and its own exceptions come through unwrapped.

    Args:
        step: An action, a code router or an agent.
        *values: They bind to its parameters by type, in any order.
        **options: `deps`, `model` and `clock` as for `App`; `state`, which is copied; `arguments`, values by
            parameter name; `copy_number` and `item_index` for `context.step`; `tags`.

    Raises:
        TypeError: `step` is of another kind, or an option is unknown.
        UsageError: A value is missing, ambiguous or spare.
        InvalidOutputError: The output does not fit its type.
    """
    _check_options(options)
    if isinstance(step, Agent | PydanticAgent):
        return await _run_agent(step, values, options)
    if not isinstance(step, CodeStep) or isinstance(step, FunctionArbiter):
        other = "App.execute runs a workflow or a question, and run_arbiter an arbiter"
        raise TypeError(f"run_step takes an action, a code router or an agent, not {step!r}; {other}")
    signature, context = signature_of(step.function, step.local_names), _StandaloneContext(step.name, options)
    arguments = Values(step.name, values, options.get("arguments", {})).bind(signature.parameters, context)
    output = await _call(step.function, *arguments)
    if isinstance(step, Action) and signature.returns is not MISSING:
        try:
            output = codec_for(signature.returns).encode(output)[2]
        except CodecError as error:
            raise InvalidOutputError(f"{step.name} failed: {error}", step=step.name) from None
    return StepRun(output, context.own_state, context.notes, tuple(context.charges))


async def run_arbiter(
    arbiter: object, answer: object, /, *values: object, of: object = None, **options: Unpack[RunOptions]
) -> Verdict:
    """Ask one arbiter about one answer, and return its verdict.

    Args:
        arbiter: An `@arbiter` function, an `Arbiter` or its class, or a `ModelArbiter`.
        answer: The answer to judge.
        *values: They bind to its other parameters by type. For a model, they are the branch's inputs.
        of: The step that gave the answer, if the arbiter tells steps apart.
        **options: `deps`, `model` and `clock` as for `App`; `state`, which is copied; `arguments`, values by
            parameter name; `copy_number` and `item_index` for `context.step`; `tags`.

    Raises:
        TypeError: `arbiter` is of another kind, or an option is unknown.
        UsageError: A value does not fit, or `of` picks no single method or criterion.
        ArbiterError: It gave no verdict.
    """
    _check_options(options)
    if isinstance(arbiter, ModelArbiter):
        return await _ask_model(arbiter, answer, values, of, options)
    judge = arbiter() if isinstance(arbiter, type) and issubclass(arbiter, Arbiter) else arbiter
    name = getattr(judge, "name", type(judge).__name__)
    if isinstance(judge, FunctionArbiter):
        branch, function, names = str(name_or_self(of or "answer")), judge.function, judge.local_names
    elif isinstance(judge, Arbiter):
        methods = [(mark.step, (method, mark.local_names)) for mark, method in marked_methods(judge)]
        branch, (function, names) = _entry_for(name, methods, of)
    else:
        raise TypeError(f"run_arbiter takes an @arbiter function, an Arbiter or a ModelArbiter, not {arbiter!r}")
    parameters = signature_of(function, names).parameters
    if not parameters or parameters[0].need is None or not fits(answer, parameters[0].need):
        raise UsageError(f"{name} does not take a {type(answer).__name__} as the answer")
    named = {**options.get("arguments", {}), parameters[0].declaration.name: answer}
    verdict = await _call(function, *Values(name, values, named).bind(parameters, _StandaloneContext(branch, options)))
    if not isinstance(verdict, bool | Reject | Veto):
        raise ArbiterError(f"{name} returned {type(verdict).__name__}, not a bool, Reject or Veto", arbiter=name)
    return verdict


run_step_sync: Callable[..., StepRun[Any]] = blocking(run_step)
run_arbiter_sync = blocking(run_arbiter)


def _check_options(options: RunOptions) -> None:
    for name in sorted(options.keys() - RunOptions.__optional_keys__):
        raise TypeError(f"there is no option {name}; to pass a parameter by name, write arguments={{{name!r}: ...}}")


async def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with closing(Threads()) as threads:
        return await threads.call(function, args, kwargs)


def _entry_for(arbiter: str, entries: Sequence[tuple[object, T]], of: object) -> tuple[str, T]:
    named = [(str(name_or_self(step)), entry) for step, entry in entries]
    if len(found := [pair for pair in named if of is None or pair[0] == str(name_or_self(of))]) != 1:
        steps = ", ".join(name for name, _ in named)
        raise UsageError(f"{arbiter} judges {steps}: say which of them gave the answer with of=")
    return found[0]


async def _run_agent(agent: Agent | PydanticAgent, values: Sequence[object], options: RunOptions) -> StepRun[Any]:
    """An agent needs the engine for its journal and tools, so it runs in a workflow that gives it its inputs."""
    types = agent.inputs or tuple(map(type, values))
    given = Values(agent.name, values, options.get("arguments", {}))
    inputs = [(kind, given.require(need_of(f"input {number}", kind))) for number, kind in enumerate(types, 1)]
    given.check_all_taken()
    state = options.get("state")

    async def with_state(runtime: StepRuntime, call: Callable[[], Awaitable[Any]]) -> Any:
        nonlocal state
        if state is None or runtime.depth > 1 or runtime.step.name != agent.name:
            return await call()
        for name, value in vars(options["state"]).items():
            setattr(runtime.state, name, deepcopy(value))
        output = await call()
        state = deepcopy(runtime.state)
        return output

    output, notes = await _run_alone(agent, inputs, options, with_state)
    return StepRun(output, state, notes)


async def _ask_model(
    arbiter: ModelArbiter, answer: object, values: Sequence[object], of: object, options: RunOptions
) -> Verdict:
    """A model arbiter needs the engine, so it runs in place of a dummy agent's call."""
    branch, criterion = _entry_for(arbiter.name, arbiter.criteria, of)
    judged, *inputs = [Input(codec_for(_type_of(value)), value) for value in (answer, *values)]
    verdicts: list[Verdict] = []

    async def judge(runtime: StepRuntime, _: object) -> str:
        models = Models(model_or_empty_script(options.get("model")), clock=runtime.clock)
        runtime.clock.defer_to(models.is_busy)
        try:
            verdicts.append(await models.judge(arbiter, criterion, judged, inputs, runtime))
        finally:
            await models.aclose()
        return ""

    await _run_alone(Agent(branch, input=_Begin), [], options, judge)
    return verdicts[0]


def _type_of(value: Any) -> Any:
    return list.__class_getitem__(type(value[0])) if isinstance(value, list) and value else type(value)


@dataclass(frozen=True)
class _Begin:
    """An input that no step of the user's can mistake for its own."""


async def _run_alone(
    agent: Agent | PydanticAgent, inputs: Sequence[tuple[Any, object]], options: RunOptions, intercept: Interceptor
) -> tuple[Any, Mapping[str, object]]:
    if "copy_number" in options or "item_index" in options:
        raise UsageError("copy_number and item_index are for code; run a model step in a launch to give it either")
    path: Any = start(_Begin)
    for number, (kind, value) in enumerate(inputs, 1):
        path = path.to(_giving(f"input {number}", kind, value))
    state = None if options.get("state") is None else type(options["state"])
    flow = Workflow("step under test", path.to(agent).finish(agent.output), state=state)
    model, clock = model_or_empty_script(options.get("model")), options.get("clock") or VirtualClock(autojump=True)
    async with App(store="memory", model=model, deps=options.get("deps"), clock=clock, intercept=intercept) as app:
        result = await app.execute(flow, _Begin(), tags=options.get("tags"))
    return result.output, [entry.notes for entry in result.trace if entry.name == agent.name][-1]


def _giving(name: str, kind: Any, value: object) -> Action[[], Any]:
    async def give() -> Any:
        return value

    give.__signature__ = inspect.Signature(return_annotation=kind)  # type: ignore[attr-defined]
    return Action(give, name)
