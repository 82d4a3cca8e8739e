"""From a model's name, or a Pydantic AI model, to a backend, or to one clear message about what is missing."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from typing import Any, cast
from urllib.parse import urlsplit

import httpx2
from msgspec import json
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.decision import DecisionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers import infer_provider_class

from quoral.core.errors import ConfigurationError
from quoral.core.providers import Price
from quoral.core.redaction import keep_secret, redact
from quoral.models.fingerprints import plain_settings
from quoral.models.providers.candidates import candidates_of
from quoral.models.providers.decisions import DecisionBackend
from quoral.models.providers.http_client import new_client
from quoral.models.providers.prepared import preparing_once
from quoral.models.providers.provider import ProviderBackend

KEY_VARIABLE = "QUORAL_MODEL_API_KEY"
_AT_ADDRESS = re.compile(r"(?P<name>.+?)@(?P<address>https?://.*)")
_NAME_HINT = (
    "Write PROVIDER:NAME, such as openai:gpt-6.1-terra, or NAME@http://HOST:PORT/v1 for an OpenAI-compatible server"
)
_TAKES_CLIENT = (
    *("alibaba", "anthropic", "azure", "cerebras", "deepseek", "fireworks", "litellm", "moonshotai", "nebius"),
    *("ollama", "openai", "openai-chat", "openai-responses", "openrouter", "together", "vercel", "vllm", "zai"),
)
"""Providers on OpenAI's or Anthropic's SDK, which can use Quoral's HTTP client."""
_BOTOCORE_RETRY_EVENT = "needs-retry.bedrock-runtime"
_EXTRA = re.compile(r"pydantic-ai-slim\[[\w,-]+\]")


def connect(given: str | Model, prices: Mapping[str, Price], cleanup: AsyncExitStack) -> ProviderBackend:
    """`cleanup` undoes what was changed on the client of a model that the user built."""
    clients: list[httpx2.AsyncClient] = []

    def own_client(*, uses_tls: bool = True) -> httpx2.AsyncClient:
        clients.append(new_client(uses_tls=uses_tls))
        return clients[-1]

    model = _build(given, own_client) if isinstance(given, str) else given
    if not isinstance(model, Model):
        raise ConfigurationError(f"a {type(model).__name__} is not a model that can answer requests")
    for candidate in candidates_of(model):
        client = getattr(candidate.provider, "client", None)
        for attribute in ("api_key", "auth_token"):
            if isinstance(secret := getattr(client, attribute, None), str):
                keep_secret(secret)
        if isinstance(given, str) and hasattr(client, "max_retries"):
            client.max_retries = 0  # type: ignore[union-attr]
        if type(client).__module__ == "botocore.client":
            _stop_botocore_retries(client, cleanup)
    kind = DecisionBackend if isinstance(model, DecisionModel) else ProviderBackend
    backend = kind(model, redact(given if isinstance(given, str) else model.model_id), prices, clients)
    if not isinstance(given, str):  # A name says all by itself, which lets it be compared without a key.
        backend.options = json.encode(_options_of(model))
    return backend


def _options_of(model: Model) -> list[Any]:
    """The name, address and settings of `model`, and of each model that it wraps or falls back on."""
    inner = [model.wrapped] if isinstance(model, WrapperModel) else getattr(model, "models", [])
    own = [redact(model.model_id), redact(model.base_url or ""), plain_settings(model.settings or {})]
    return [*own, *(_options_of(each) for each in inner if isinstance(each, Model))]


def _stop_botocore_retries(client: Any, cleanup: AsyncExitStack) -> None:
    """It has no setting for one request, but obeys the first handler that answers whether to retry."""

    def never(**_: object) -> bool:
        return False

    client.meta.events.register_first(_BOTOCORE_RETRY_EVENT, never)
    cleanup.callback(client.meta.events.unregister, _BOTOCORE_RETRY_EVENT, never)


def _build(name: str, own_client: Callable[..., httpx2.AsyncClient]) -> Model:
    shown = redact(name)
    if name.startswith(("http://", "https://")):
        raise ConfigurationError(f"the model's name is missing before its address. Write NAME@{shown}")
    try:
        if served := _AT_ADDRESS.fullmatch(name):
            address = served["address"]
            return _served(served["name"], address, own_client(uses_tls=address.startswith("https:")))
        if name.partition(":")[0] in _TAKES_CLIENT and ":" in name:
            model = infer_model(name, lambda kind: cast(Any, infer_provider_class(kind))(http_client=own_client()))
            return preparing_once(type(model))(model.model_name, provider=model.provider)
        return infer_model(name)
    except ImportError as error:
        extra = _EXTRA.search(str(error))
        remedy = f'Run: pip install "{extra[0]}"' if extra else str(error)
        raise ConfigurationError(f"the model {shown} needs a package that is not installed. {remedy}") from None
    except UserError as error:
        raise ConfigurationError(_explain(shown, redact(str(error)))) from None
    except Exception as error:  # Each provider's SDK has its own errors for missing credentials and bad addresses.
        raise ConfigurationError(f"the model {shown} cannot be set up: {redact(str(error))}") from None


def _explain(name: str, problem: str) -> str:
    if problem.startswith("Unknown model"):
        suggestion = re.search(r"Did you mean .*\?", problem)
        return f"unknown model {name!r}. {suggestion[0] if suggestion else _NAME_HINT}"
    if variable := re.search(r"Set the `(\w+)` environment variable", problem):
        return f"the model {name} needs the environment variable {variable[1]}, which is not set"
    return f"the model {name} cannot be set up: {problem}"


def _served(name: str, address: str, client: httpx2.AsyncClient) -> Model:
    """A model on a server that speaks OpenAI's Chat Completions. No other provider's key is sent to it."""
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

    parts = urlsplit(address)
    if not parts.hostname or parts.username or parts.password:
        raise ValueError(f"its address needs a host and no password; a key goes in {KEY_VARIABLE}")
    profile = OpenAIModelProfile(
        supports_json_schema_output=True,
        # Local servers hold the model to the schema without showing it, and many know only `max_tokens`.
        native_output_requires_schema_in_instructions=True,
        openai_chat_supports_max_completion_tokens=False,
    )
    key = os.environ.get(KEY_VARIABLE, "").strip()
    host = f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    return preparing_once(OpenAIChatModel)(
        name,
        provider=OpenAICompatibleProvider(host, base_url=address, api_key=key, profile=profile, http_client=client),
    )
