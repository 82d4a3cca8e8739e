"""Pydantic AI's preparation of a request's tools and schema, done once for a template and not for each call."""

from collections.abc import Callable
from functools import cache

from pydantic_ai import ModelSettings
from pydantic_ai.models import Model, ModelRequestParameters

_Request = tuple[ModelSettings | None, ModelRequestParameters]


class TemplateParameters(ModelRequestParameters):
    """Parameters that are sent to one model many times, and never changed."""

    # These are not fields of the dataclass, so a changed copy lacks them.
    prepared: tuple[ModelSettings | None, _Request] | None = None
    """The settings that they were last prepared with, and the result."""
    customized: ModelRequestParameters | None = None
    """With their schemas in the provider's form. This still holds when a budget gives each call another cap."""


class _PreparingOnce(Model):
    def prepare_request(
        self, model_settings: ModelSettings | None, model_request_parameters: ModelRequestParameters
    ) -> _Request:
        given = model_request_parameters
        if not isinstance(given, TemplateParameters):
            return super().prepare_request(model_settings, given)
        if given.prepared is None or given.prepared[0] != model_settings:
            given.prepared = model_settings, super().prepare_request(model_settings, given)
        settings, parameters = given.prepared[1]
        return settings and settings.copy(), parameters

    def customize_request_parameters(self, model_request_parameters: ModelRequestParameters) -> ModelRequestParameters:
        given = model_request_parameters
        if not isinstance(given, TemplateParameters):
            return super().customize_request_parameters(given)
        given.customized = given.customized or super().customize_request_parameters(given)
        return given.customized


@cache
def preparing_once(kind: type[Model]) -> Callable[..., Model]:
    """A subclass of `kind` that remembers what it made of `TemplateParameters`."""
    return type(kind.__name__, (_PreparingOnce, kind), {})
