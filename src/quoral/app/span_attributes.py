"""A model call's attributes in OpenTelemetry's terms."""

from urllib.parse import urlsplit

from quoral.journal.events import CallStarted

_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "bedrock-mantle": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
"""Where Pydantic AI's name is not the semantic conventions' own."""
_PORTS = {"http": 80, "https": 443}


def call_attributes(event: CallStarted) -> dict[str, str | int | None]:
    """`event.model` is `PROVIDER:NAME`, `NAME@ADDRESS` or a bare name. A name may hold a colon, as in `qwen3:8b`."""
    model, is_served, _ = event.model.partition("@http")
    prefix, has_prefix, rest = model.partition(":")
    # The conventions name the API that the client speaks, and `server.address` tells which server speaks it.
    provider = "openai" if is_served else event.provider or (prefix if has_prefix else None)
    address = urlsplit(event.address)
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider and _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": rest if has_prefix and not is_served else model,
        "server.address": address.hostname,
        "server.port": address.port or _PORTS.get(address.scheme),
        "quoral.call.account": event.account,
    }
