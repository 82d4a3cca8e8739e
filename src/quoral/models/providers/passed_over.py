"""The responses that a `FallbackModel` passed over, which are billed like the one that it took."""

from collections.abc import Callable, Sequence
from decimal import Decimal

from pydantic_ai import ModelResponse
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.messages import ModelRequestAttempt

from quoral.core.money import Usage
from quoral.models.exchange import Fault

UsageOf = Callable[[ModelResponse], Usage | None]


def whole_usage(response: ModelResponse, usage_of: UsageOf) -> Usage | None:
    """What `response` used, with the attempts before it. `None` if its own usage is unknown."""
    usage = usage_of(response)
    if usage is None or not response.failed_attempts:
        return usage
    return _total([usage, *_usages(response.failed_attempts, usage_of)])


def with_passed_over(fault: Fault, error: Exception, usage_of: UsageOf) -> Fault:
    """`fault`, as billed for the responses that were passed over before `error`."""
    if isinstance(error, FallbackExceptionGroup) and (usages := _usages(error.attempts, usage_of)):
        fault.note_usage(_total(usages))
    return fault


def _usages(attempts: Sequence[ModelRequestAttempt], usage_of: UsageOf) -> list[Usage]:
    billed = (ModelResponse([], usage=each.usage, model_name=each.model_name) for each in attempts if each.usage)
    return list(filter(None, map(usage_of, billed)))


def _total(usages: Sequence[Usage]) -> Usage:
    costs = [usage.usd for usage in usages if usage.usd is not None]
    return Usage(
        sum(usage.input_tokens for usage in usages),
        sum(usage.output_tokens for usage in usages),
        sum(usage.cached_tokens for usage in usages),
        sum(costs, Decimal(0)) if len(costs) == len(usages) else None,
    )
