"""What providers bill, or count towards a rate limit, beyond the messages of a request and the answer received."""

from collections.abc import Mapping, Sequence
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

_AZURE = (".azure.com", ".azure.us", ".azure.cn")
_STOPS_ON_CLOSE = {
    "openai": (".openai.com",),
    "azure": _AZURE,
    "anthropic": (".anthropic.com",),
    "cohere": (".cohere.com",),
    "deepseek": (".deepseek.com",),
    "fireworks": (".fireworks.ai",),
    "together": (".together.xyz", ".together.ai"),
    "xai": (".x.ai",),
}
"""Providers and their domains, from https://openrouter.ai/docs/api-reference/streaming ("Stream cancellation")."""
_SELF_HOSTED = ("ollama", "vllm")
_UNSEEN_INPUT = (
    *("native_tools", "builtin_tools", "plugins", "preset", "mcp_servers", "data_sources"),
    *("web_search_options", "search_parameters", "enable_search"),
    *("previous_response_id", "previous_message_id", "conversation_id", "conversation", "cached_content"),
)
"""The endings of settings by which a provider runs tools of its own, or adds content that it has stored."""
_SEARCHING_MODELS = ("-search", "deep-research", ":online", "sonar", "compound")
_REPEATING_MODELS = ("deep-research", "compound")
"""They run tools of their own again and again, without being given any."""
_TOOL_SETTINGS = ("native_tools", "builtin_tools", "mcp_servers")
UNSTATED_TOOL_USES = 10
"""Anthropic pauses a response after this many rounds of its own tools."""
_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "n", "best_of")
"""What a provider would obey in place of the output cap, or multiply it by."""
_THINKING_BUDGETS = ("budget_tokens", "thinking_budget")


def stops_on_close(provider: str, address: str | None) -> bool:
    """Whether closing a stream ends its bill. A hosted provider that is not known to stop is taken not to."""
    parts = urlsplit(address or "")
    host = parts.hostname or ""
    if address is None or _is_private(host):
        is_named_by_address = provider in (host, parts.netloc)
        return is_named_by_address or provider in _STOPS_ON_CLOSE or provider in _SELF_HOSTED
    return any(host.endswith(domains) for domains in _STOPS_ON_CLOSE.values())


def counts_cap(provider: str, address: str | None) -> bool:
    """Whether the output cap counts towards tokens per minute, however short the answer is."""
    return provider == "azure" or (urlsplit(address or "").hostname or "").endswith(_AZURE)


def adds_input(model_name: str, settings: Mapping[str, Any], extra_body: Mapping[str, Any]) -> bool:
    """Whether the provider may bill input that is not in the request, such as search results."""
    # An empty `web_search_options` turns search on.
    given = (name for name, value in (*settings.items(), *extra_body.items()) if value not in (None, False, [], ()))
    is_asked = any(name == "tools" or name.endswith(_UNSEEN_INPUT) for name in given)
    return is_asked or any(word in model_name for word in _SEARCHING_MODELS)


def tool_uses(settings: Mapping[str, Any], extra_body: Mapping[str, Any], tools: Sequence[Any]) -> int:
    """How often the provider may run `tools` and those in the settings. It reads the conversation again each time."""
    for name, value in (*settings.items(), *extra_body.items()):
        if (name == "tools" or name.endswith(_TOOL_SETTINGS)) and isinstance(value, Sequence):
            tools = [*tools, *value]
    stated = [tool.get("max_uses") if isinstance(tool, Mapping) else getattr(tool, "max_uses", None) for tool in tools]
    uses = sum(filter(None, stated)) + (0 if all(stated) else UNSTATED_TOOL_USES)
    return uses and int(extra_body.get("max_tool_calls") or max(uses, settings.get("xai_max_turns") or 0))


def own_tool_uses(model_name: str) -> int:
    """How often a model that is given no tools may run some."""
    return UNSTATED_TOOL_USES if any(word in model_name for word in _REPEATING_MODELS) else 0


def budget_problem(extra_body: Mapping[str, Any], *, has_endless_tools: bool) -> str | None:
    """Why a call could pass its budget whatever it reserved. `has_endless_tools` is for OpenAI's Responses API."""
    for field in _CAP_FIELDS:
        if extra_body.get(field, 1) != 1:
            return (
                f"extra_body sets {field!r}, which would let a call pass its budget. "
                'Remove it; the output cap is settings={"max_tokens": ...}'
            )
    if has_endless_tools and not extra_body.get("max_tool_calls"):
        return (
            "nothing limits the uses of a built-in tool, each of which may read the whole context window, so a call "
            'could pass its budget. Add settings={"extra_body": {"max_tool_calls": ...}}'
        )
    return None


def thinking_budget(settings: Mapping[str, Any], within: str = "") -> int:
    """The tokens that settings, at any depth, set aside for thinking. They count towards the output cap."""
    most = 0
    for name, value in settings.items():
        if isinstance(value, Mapping):
            most = max(most, thinking_budget(value, str(name)))
        elif name in _THINKING_BUDGETS or (name == "max_tokens" and within.endswith("reasoning")):
            most = max(most, value if isinstance(value, int) else 0)
    return most


def _is_private(host: str) -> bool:
    try:
        return ip_address(host).is_private
    except ValueError:
        return "." not in host or host.endswith((".local", ".internal", ".localhost"))
