"""Gives the meter to the agents that a user's agent runs from its tools, output functions and hooks."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

from pydantic_ai import Agent, ModelResponse
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model

from quoral.core.errors import ModelError
from quoral.flow.agents import PydanticAgent
from quoral.flow.steps import Step
from quoral.models.agents.metered_model import MeteredModel, is_metered
from quoral.models.agents.nested_search import AgentSearch
from quoral.models.exchange import Fault
from quoral.models.providers.faults import PROVIDER_ERRORS

RespondAs = Callable[..., Awaitable[ModelResponse]]
"""Takes the step to book a request under, and then what a `MeteredModel` passes on."""


class NestedAgents:
    """Those of one step. It keeps neither them nor the step alive."""

    def __init__(self, step: PydanticAgent, deps: object) -> None:
        self._agents = [ref(agent) for agent in AgentSearch(step.agent, deps).agents]
        self._name = step.name
        self._timeout = step.timeout
        self._steps: dict[str | None, Step] = {}

    @contextmanager
    def metered_by(self, respond: RespondAs) -> Iterator[None]:
        """Runs of these agents that begin inside the block, in this task or one that it starts, ask `respond`."""
        with ExitStack() as stack:
            for reference in self._agents:
                if (agent := reference()) is not None:
                    metering = _NestedMetering(partial(self._respond_for, agent, respond))
                    own = agent.effective_root_capability.capabilities
                    stack.enter_context(agent.override(capabilities=[*own, metering]))
            yield

    def _respond_for(self, agent: Agent[Any, Any], respond: RespondAs, *request: object) -> Awaitable[ModelResponse]:
        """An agent may get its name only when it first runs. Without a valid one, it goes by the step's."""
        if agent.name not in self._steps:
            self._steps[agent.name] = Step(self._name, timeout=self._timeout)
            with suppress(TypeError, ValueError):
                self._steps[agent.name] = Step(agent.name or "", timeout=self._timeout)
        return respond(self._steps[agent.name], *request)


class NestedFailures:
    """The failed requests of one run's nested agents.

    The code that runs such an agent expects Pydantic AI's errors. The step needs the meter's, whose kind says whether
    to retry it or to stop a batch.
    """

    def __init__(self) -> None:
        self._failures: dict[BaseException, ModelError] = {}

    def for_caller(self, error: ModelError, model: Model) -> Exception:
        """What the request would have raised without the meter."""
        fault = error.__context__
        original = fault.__context__ if isinstance(fault, Fault) else None
        raised = original if isinstance(original, PROVIDER_ERRORS) else ModelAPIError(model.model_name, str(error))
        self._failures[raised] = error
        return raised

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """An error from `for_caller` that nothing caught leaves the block as the meter's."""
        try:
            yield
        except PROVIDER_ERRORS as error:
            if error in self._failures:
                raise self._failures[error] from None
            raise


@dataclass
class _NestedMetering(AbstractCapability[Any]):
    respond: RespondAs

    def get_wrapper_model(self, model: Model) -> Model | None:
        """An agent that calls itself is also the step's own, whose run has the meter already."""
        return None if is_metered(model) else MeteredModel(model, self.respond)
