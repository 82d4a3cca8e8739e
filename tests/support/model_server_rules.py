"""The requests that OpenAI, Anthropic and servers like them document that they refuse with a 400."""

import re
from collections import Counter

CAP_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
OUTPUT_LIMITS = {"gpt-4o": 16_384, "gpt-4o-mini": 16_384, "claude-haiku-4-5": 64_000}
_OPENAI_REASONER = re.compile(r"o\d|gpt-[5-9]")


class Refusal(Exception):
    def __init__(self, message, code=None):
        super().__init__(message)
        self.code = code


def check(server, seen):
    """Raise `Refusal` if the real server would."""
    if seen.wire == "bedrock":
        return
    _require(seen.body.get("model"), "you must provide a model parameter")
    _check_size(server, seen)
    {"chat": _check_chat, "responses": _check_responses, "anthropic": _check_anthropic}[seen.wire](seen.body)


def _require(condition, message, code=None):
    if not condition:
        raise Refusal(message, code)


def _check_size(server, seen):
    model, cap = seen.body["model"], seen.cap
    accepted = server.cap_field or (_OPENAI_REASONER.match(model) and "max_completion_tokens")
    if accepted and seen.wire == "chat":
        for name in seen.body.keys() & CAP_FIELDS:
            problem = f"Unsupported parameter: '{name}' is not supported with this model. Use '{accepted}' instead."
            _require(name == accepted, problem, "unsupported_parameter")
    if cap is not None:
        least = 16 if seen.wire == "responses" else 1
        _require(cap >= least, f"Expected a value >= {least}, but got {cap} instead.", "integer_below_min_value")
        limit = server.output_limit or OUTPUT_LIMITS.get(model, cap)
        problem = (
            f"max_tokens: {cap} > {limit}, which is the maximum allowed number of output tokens for {model}"
            if seen.wire == "anthropic"
            else f"max_tokens is too large: {cap}. This model supports at most {limit} completion tokens."
        )
        _require(cap <= limit, problem, "invalid_value")
    if window := server.context_window:
        prompt, output = len(seen.text) // 4, cap or 0
        if seen.wire == "anthropic":
            _require(prompt <= window, f"prompt is too long: {prompt} tokens > {window} maximum")
        else:
            problem = (
                f"This model's maximum context length is {window} tokens. However, you requested {prompt + output} "
                f"tokens ({prompt} in the messages, {output} in the completion)."
            )
            _require(prompt + output <= window, problem, "context_length_exceeded")


def _check_chat(body):
    _require(body.get("messages"), "'messages' must not be empty")
    _require(body.get("stream") or "stream_options" not in body, "'stream_options' needs 'stream'")
    _require(body.get("tools") != [], "'tools' must not be empty")
    _require(body.get("tools") or "tool_choice" not in body, "'tool_choice' is only allowed with 'tools'")
    output = (body.get("response_format") or {}).get("json_schema")
    _check_openai_schemas([tool["function"] for tool in body.get("tools") or ()], output)
    waiting = set()
    for message in body["messages"]:
        if message["role"] == "tool":
            _require(message["tool_call_id"] in waiting, "a 'tool' message must answer one of the last 'tool_calls'")
            waiting.remove(message["tool_call_id"])
        else:
            _require(not waiting, f"'tool_calls' must be followed by a 'tool' message for each of {sorted(waiting)}")
            _require(message.get("content") is not None or message.get("tool_calls"), "'content' must not be null")
            waiting = _distinct([call["id"] for call in message.get("tool_calls") or ()], "tool call ids")
    _require(not waiting, f"'tool_calls' must be followed by a 'tool' message for each of {sorted(waiting)}")


def _check_responses(body):
    output = (body.get("text") or {}).get("format") or {}
    functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
    _check_openai_schemas(functions, output if output.get("type") == "json_schema" else None)
    items = body["input"] if isinstance(body.get("input"), list) else ()
    calls, results = (
        Counter(item["call_id"] for item in items if item.get("type") == kind)
        for kind in ("function_call", "function_call_output")
    )
    _require(not calls - results, f"No tool output found for function call {sorted(calls - results)}")
    if not (body.get("previous_response_id") or body.get("conversation")):
        _require(not results - calls, f"No tool call found for function call output {sorted(results - calls)}")


def _check_openai_schemas(functions, output):
    _require(len(functions) <= 128, "'tools' may hold at most 128 functions")
    for each in [*functions, output] if output else functions:
        _require(re.fullmatch(r"[\w-]{1,64}", each["name"], re.ASCII), f"Invalid name {each['name']!r}")
        if each.get("strict"):
            schema = each.get("parameters") or each.get("schema") or {}
            _require(schema.get("type") == "object" and "anyOf" not in schema, "the schema must be of type 'object'")
            for node in _nodes(schema):
                _check_strict(node, ("oneOf", "allOf", "not", "if", "patternProperties"))
                _require(set(node.get("required", ())) == set(node.get("properties", ())), "'required' must list all")


def _check_anthropic(body):
    _require("max_tokens" in body, "max_tokens: Field required")
    _require(body.get("messages"), "messages: at least one message is required")
    thinking = body.get("thinking") or {}
    if thinking.get("type") == "enabled":
        _require(thinking["budget_tokens"] >= 1024, "`thinking.budget_tokens` must be at least 1024")
        problem = "`max_tokens` must be greater than `thinking.budget_tokens`"
        _require(body["max_tokens"] > thinking["budget_tokens"], problem)
        _require(body.get("temperature", 1) == 1, "`temperature` may only be 1 when thinking is enabled")
        is_forced = (body.get("tool_choice") or {}).get("type") in ("any", "tool")
        _require(not is_forced, "Thinking may not be enabled when tool_choice forces tool use")
    tools = [tool for tool in body.get("tools") or () if "input_schema" in tool]
    for name in _distinct([tool["name"] for tool in tools], "tool names"):
        _require(re.fullmatch(r"[\w-]{1,128}", name, re.ASCII), f"Invalid tool name {name!r}")
    strict = [tool["input_schema"] for tool in tools if tool.get("strict")]
    _require(len(strict) <= 20, "at most 20 tools may be strict")
    output = (body.get("output_config") or {}).get("format")
    _check_anthropic_schemas([*strict, output["schema"]] if output else strict)
    _check_anthropic_messages(body["messages"])


def _check_anthropic_schemas(schemas):
    optional = unions = 0
    for schema in schemas:
        definitions = schema.get("$defs", {})
        _require(not any(_reaches(name, name, definitions, set()) for name in definitions), "the schema is recursive")
        for node in _nodes(schema):
            _check_strict(node, ("minimum", "maximum", "multipleOf", "minLength", "maxLength"))
        for node in _nodes(schema | {"$defs": {}}):
            fields = node.get("properties", {})
            optional += len(fields.keys() - set(node.get("required", ())))
            unions += sum("anyOf" in each or isinstance(each.get("type"), list) for each in fields.values())
    _require(optional <= 24, f"the schemas have {optional} optional parameters, and the limit is 24")
    _require(unions <= 16, f"the schemas have {unions} parameters with union types, and the limit is 16")


def _check_anthropic_messages(messages):
    used, waiting = [], set()
    for message in messages:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        _require(blocks, "all messages must have non-empty content")
        _require(all(b["text"].strip() for b in blocks if b["type"] == "text"), "text blocks must not be blank")
        results = _distinct([b["tool_use_id"] for b in blocks if b["type"] == "tool_result"], "tool_result ids")
        _require(results == waiting, "each `tool_use` must have its `tool_result` in the next message")
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        _require(all(re.fullmatch(r"[\w-]+", each, re.ASCII) for each in calls), "Invalid `tool_use` id")
        used, waiting = used + calls, set(calls)
    _distinct(used, "`tool_use` ids")
    _require(not waiting, "each `tool_use` must have its `tool_result` in the next message")


def _check_strict(node, unsupported):
    _require(not node.keys() & unsupported, f"a strict schema does not permit {sorted(node.keys() & unsupported)}")
    _require(node.keys() & {"type", "$ref", "anyOf", "allOf", "enum", "const"}, "a schema must have a 'type'")
    if node.get("type") == "object":
        _require(node.get("additionalProperties") is False, "'additionalProperties' must be supplied and be false")


def _distinct(values, what):
    _require(len(set(values)) == len(values), f"{what} must be unique")
    return set(values)


def _nodes(schema):
    """A schema and all those inside it."""
    if isinstance(schema, dict):
        yield schema
        inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), schema.get("items")]
        for each in inner + [each for key in ("anyOf", "allOf", "prefixItems") for each in schema.get(key, ())]:
            yield from _nodes(each)


def _reaches(start, goal, definitions, seen):
    names = {node["$ref"].rpartition("/")[2] for node in _nodes(definitions.get(start)) if "$ref" in node} - seen
    seen |= names
    return goal in names or any(_reaches(name, goal, definitions, seen) for name in names)
