"""The engine's only entry point to models. Importing and building it loads no model library."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import lru_cache, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError

from quoral.analysis.plan import Plan
from quoral.core.clock import Clock
from quoral.core.encoding.codec import Codec
from quoral.core.errors import ConfigurationError
from quoral.core.providers import Price, ProviderLimits
from quoral.core.redaction import redact
from quoral.core.revisions import RejectedAnswer
from quoral.core.runtime import Input, RouteOption, StepRuntime
from quoral.core.values import Choice, Reject
from quoral.flow.agents import Agent, ModelArbiter, ModelRouter, PydanticAgent, check_model
from quoral.flow.steps import Step
from quoral.flow.tools import Tool
from quoral.models.agents import judges
from quoral.models.agents.agent import AgentRun, ReadyAgent
from quoral.models.agents.tools import ReadyTool
from quoral.models.agents.transcript import Transcript
from quoral.models.exchange import Backend, RequestTemplate
from quoral.models.metering.meter import Meter, unpriced
from quoral.models.providers.backends import Backends
from quoral.models.providers.unconnected import UnconnectedBackend
from quoral.models.versions import SettingsVersions

if TYPE_CHECKING:
    from quoral.models.agents.nested_agents import NestedAgents
    from quoral.models.agents.toolsets import Sessions

MODEL_VARIABLE = "QUORAL_MODEL"


class Models:
    """The models of one app, with their connections, queues and prices."""

    def __init__(
        self,
        default: Any | None,
        *,
        clock: Clock,
        prices: Mapping[str, Price] | None = None,
        limits: Mapping[str, ProviderLimits] | None = None,
    ) -> None:
        self._default = check_model(default) or os.environ.get(MODEL_VARIABLE, "").strip() or None
        self._clock = clock
        self._prices = _checked("prices", prices, Price)
        self._limits = _checked("limits", limits, ProviderLimits)
        for name in self._limits:
            if ":" in name and not name.rpartition(":")[2].isdigit():
                raise ConfigurationError(f'limits are set for a provider, such as "openai", or HOST:PORT; not {name!r}')
        self._agents: WeakKeyDictionary[Agent, ReadyAgent] = WeakKeyDictionary()
        self._nested: WeakKeyDictionary[PydanticAgent, NestedAgents] = WeakKeyDictionary()
        self._templates: WeakKeyDictionary[Step, dict[Hashable, RequestTemplate]] = WeakKeyDictionary()
        self._backends = Backends(self._prices)
        self._meter = Meter(clock, self._limits)
        self._sessions: Sessions | None = None
        self._settings_versions = SettingsVersions(self._model_of)

    def check(self, steps: Iterable[Step], *, has_money_budget: bool, is_reusing: bool = False) -> None:
        """Raise `ConfigurationError` if one of `steps` could not call its model. A run that reuses needs no key."""
        for step in steps:
            backend = self._reusing_backend(step, connects=has_money_budget) if is_reusing else self._backend_of(step)
            if has_money_budget and not isinstance(backend, UnconnectedBackend) and backend.price(0) is None:
                raise unpriced(backend)
            if isinstance(step, Agent):
                self._ready(step)

    def version(self, steps: Iterable[Step]) -> str:
        """A digest of which step uses which model. It needs no key."""
        return _digest(tuple((step.name, self.name_of(step) or "") for step in steps))

    def settings_versions(self, plan: Plan) -> dict[str, str]:
        """By step name, a digest of the settings, tools and output schema that it sends."""
        return self._settings_versions.of(plan)

    def name_of(self, step: Step) -> str | None:
        """The name of the model that `step` would call, if it has one."""
        model = self._model_of(step)
        return None if model is None else _shown(model if isinstance(model, str) else model.model_id)

    def price_of(self, step: Step) -> Price | None:
        """What the model of `step` charges, if that is known. Raises `ConfigurationError` if it cannot be used."""
        return self._backend_of(step).price(0)

    def price_by_name(self, model: str, input_tokens: int) -> Price | None:
        """The app's price for a model's name, or else the published one."""
        from quoral.models.providers.prices import own_price, published_price

        return own_price(self._prices, model, model.split(":", 1)[-1]) or published_price(model, input_tokens)

    async def answer(
        self,
        step: Agent | PydanticAgent,
        inputs: Sequence[Input],
        output: Codec,
        withheld: frozenset[int],
        runtime: StepRuntime,
        rejected: Sequence[RejectedAnswer] | None = None,
    ) -> object:
        backend, transcript = await self._open_backend(step, runtime), Transcript(runtime, self._meter)
        if isinstance(step, Agent):
            run = AgentRun(step, self._ready(step), backend, transcript)
            return await run.answer(inputs, output, withheld, self._open_toolset, rejected)
        from quoral.models.agents.nested_agents import NestedAgents
        from quoral.models.agents.own_agent import PydanticAgentRun

        await self._open_sessions().open_servers(step.agent.toolsets)
        backend_of = partial(self._backends.of, user=transcript)
        if step not in self._nested:
            self._nested[step] = NestedAgents(step, runtime.deps)
        own = PydanticAgentRun(step, backend, backend_of, transcript, self._meter, self._nested[step])
        return await own.answer(inputs, output, withheld, rejected)

    def abandon_answer(self, runtime: StepRuntime, reason: str) -> None:
        """Have a retry of the step ask afresh, since the answer that it recorded cannot be used."""
        Transcript(runtime, self._meter).abandon(reason)

    async def judge(
        self, arbiter: ModelArbiter, criterion: str, answer: Input, inputs: Sequence[Input], runtime: StepRuntime
    ) -> bool | Reject:
        template = self._template(arbiter, criterion, judges.arbiter_template)
        backend, transcript = await self._open_backend(arbiter, runtime), Transcript(runtime, self._meter)
        return await judges.judge(arbiter, criterion, template, [answer, *inputs], backend, transcript)

    async def choose(
        self, router: ModelRouter, inputs: Sequence[Input], options: Sequence[RouteOption], runtime: StepRuntime
    ) -> Choice:
        template = self._template(router, tuple(options), judges.router_template)
        backend, transcript = await self._open_backend(router, runtime), Transcript(runtime, self._meter)
        return await judges.choose(router, options, template, inputs, backend, transcript)

    def is_busy(self) -> bool:
        """Whether a call waits on the network or on an MCP server."""
        return self._meter.is_busy

    async def aclose(self) -> None:
        """Close connections and MCP sessions. They open again when needed, on any event loop."""
        backends, sessions = self._backends, self._sessions
        self._backends, self._sessions, self._meter = Backends(self._prices), None, Meter(self._clock, self._limits)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(backends.aclose)
            if sessions is not None:
                stack.push_async_callback(sessions.close)

    def _model_of(self, step: Step) -> Any:
        own = getattr(step, "model", None)
        # A script for the app stands in for every real model, so that a test can never reach a provider.
        is_overridden = isinstance(self._default, Backend) and not isinstance(own, Backend)
        return self._default if own is None or is_overridden else own

    def _backend_of(self, step: Step) -> Backend:
        model = self._model_of(step)
        if model is None:
            raise ConfigurationError(
                f"{step.name} has no model. Set {MODEL_VARIABLE}, or pass --model or App(model=...), with a name "
                "such as openai:gpt-6.1-terra, or NAME@http://HOST:PORT/v1 for an OpenAI-compatible server"
            )
        return self._backends.of(model, self if model is self._default else step)

    async def _open_backend(self, step: Step, runtime: StepRuntime) -> Backend:
        await self._backends.close_unused()
        if runtime.is_reusing:  # A user's own agent shapes its requests to its model, so it gets that if it can.
            return self._reusing_backend(step, connects=isinstance(step, PydanticAgent))
        return self._backend_of(step)

    def _reusing_backend(self, step: Step, *, connects: bool) -> Backend:
        """A model that is given by name stays unconnected, unless `connects` is set and it can be set up."""
        if not isinstance(model := self._model_of(step), str):
            return self._backend_of(step)
        if connects:
            with suppress(ConfigurationError):
                return self._backend_of(step)
        return UnconnectedBackend(_shown(model), partial(self._backend_of, step))

    def _ready(self, agent: Agent) -> ReadyAgent:
        if agent not in self._agents:
            try:
                self._agents[agent] = ReadyAgent(agent)
            except (TypeError, PydanticUserError) as error:
                raise ConfigurationError(f"{agent.name}: {str(error).splitlines()[0]}") from None
        return self._agents[agent]

    def _template(self, step: Step, variant: Hashable, make: Callable[[Any, Any], RequestTemplate]) -> RequestTemplate:
        templates = self._templates.setdefault(step, {})
        if variant not in templates:
            templates[variant] = make(step, variant)
        return templates[variant]

    def _open_sessions(self) -> "Sessions":
        if self._sessions is None:
            from quoral.models.agents.toolsets import Sessions

            self._sessions = Sessions(self._meter)
        return self._sessions

    async def _open_toolset(self, tool: Tool, runtime: StepRuntime) -> Sequence[ReadyTool]:
        return await self._open_sessions().tools_of(tool, runtime)


def _checked(option: str, given: Mapping[str, Any] | None, kind: type) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(value, kind) for value in given.values()):
        raise TypeError(f"{option} maps names to {kind.__name__}(...), not {given!r}")
    return dict(given)


_shown = lru_cache(maxsize=256)(redact)


@lru_cache(maxsize=256)
def _digest(uses: tuple[tuple[str, str], ...]) -> str:
    return sha256(repr(sorted(set(uses))).encode()).hexdigest()[:16] if uses else ""
