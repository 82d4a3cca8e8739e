"""OpenTelemetry as an observer. Nothing of it is imported until a provider is known to be configured."""

import os
import sys
from functools import cached_property
from typing import TYPE_CHECKING

from quoral.app.observers import Observer
from quoral.results.stream import StreamEvent

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from quoral.app.spans import Spans

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Telemetry(Observer):
    """Turns events into spans. An app adds one by itself when a global tracer provider is set.

    Give your own in `App(observers=)` to use another provider, or to record prompts and answers.

    Args:
        tracer_provider: Where the spans go. By default, the global provider.
        include_content: Whether spans hold prompts, answers, arbiters' reasons and error messages. By default they
            do only if `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT` is `true`.
    """

    def __init__(self, *, tracer_provider: "TracerProvider | None" = None, include_content: bool | None = None) -> None:
        self._provider = tracer_provider
        is_asked = os.environ.get(_CONTENT_VARIABLE, "").lower() == "true"
        self._include_content = is_asked if include_content is None else include_content

    def nest_under_current_span(self, execution_id: str) -> None:
        """Put the spans of `execution_id` under the current span. The app calls this as an execution starts."""
        self._spans.nest_under_current_span(execution_id)

    def on_event(self, event: StreamEvent) -> None:
        """Start or end the spans that `event` marks."""
        self._spans.record(event)

    @cached_property
    def _spans(self) -> "Spans":
        from quoral.app.spans import Spans

        return Spans(self._provider, include_content=self._include_content)


def is_tracing_configured(*, reads_environment: bool) -> bool:
    """OpenTelemetry is imported here only if the environment names a provider, and stays imported from then on."""
    is_named = reads_environment and "OTEL_PYTHON_TRACER_PROVIDER" in os.environ
    if not is_named and "opentelemetry.trace" not in sys.modules:
        return False
    from opentelemetry import trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
