"""A `Say` in the wire formats of OpenAI Chat Completions, OpenAI Responses and Anthropic Messages."""

import json
from itertools import count

_ids = count(1)


def _pieces(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)]


def _calls(say, prefix):
    """(id, name, arguments) for each tool call."""
    ids = say.call_ids or [f"{prefix}_{next(_ids)}" for _ in say.calls]
    return [(id, *call) for id, call in zip(ids, say.calls, strict=True)]


_OPENAI_CODES = {429: "rate_limit_exceeded", 503: "server_is_overloaded", 529: "server_is_overloaded"}

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Chat:
    def error_event(self, status):
        return {"error": {"message": "Overloaded", "code": _OPENAI_CODES.get(status, "server_error")}}

    def holds_text(self, event):
        return event != "[DONE]" and any(choice["delta"].get("content") for choice in event["choices"])

    def error(self, say):
        return {"error": {"message": say.text, "type": say.error_code or "error", "code": say.error_code}}

    def whole(self, say, model):
        message = {"role": "assistant", self._field(say): say.text or None, "tool_calls": self._calls(say) or None}
        choice = {"index": 0, "message": message, "finish_reason": self._finish(say)}
        return self._envelope("chat.completion", model, [choice], self._usage(say))

    def events(self, say, model):
        deltas = [{"role": "assistant"}, *({self._field(say): piece} for piece in _pieces(say.text))]
        for at, call in enumerate(self._calls(say)):
            deltas.append({"tool_calls": [{"index": at if say.call_index is None else say.call_index, **call}]})
        for delta in deltas:
            yield self._envelope("chat.completion.chunk", model, [{"index": 0, "delta": delta}])
        last = {"index": 0, "delta": {}, "finish_reason": self._finish(say)}
        yield self._envelope("chat.completion.chunk", model, [last])
        if say.has_usage:
            yield self._envelope("chat.completion.chunk", model, [], self._usage(say))
        yield "[DONE]"

    def _envelope(self, kind, model, choices, usage=None):
        return {"id": "chat", "object": kind, "created": 1, "model": model, "choices": choices, "usage": usage}

    def _field(self, say):
        return "refusal" if say.stop == "refused" else "content"

    def _finish(self, say):
        return say.finish or ("length" if say.stop == "length" else "tool_calls" if say.calls else "stop")

    def _calls(self, say):
        return [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
            for id, name, args in _calls(say, "call")
        ]

    def _usage(self, say):
        usage = {
            "prompt_tokens": say.input_tokens,
            "completion_tokens": say.output_tokens,
            "total_tokens": say.input_tokens + say.output_tokens + say.reasoning_tokens,
            "prompt_tokens_details": {"cached_tokens": say.cached_tokens},
        }
        return usage if say.has_usage else None


class Responses:
    error = Chat.error

    def error_event(self, status):
        return {"type": "error", **Chat().error_event(status)["error"]}

    def holds_text(self, event):
        return event["type"] == "response.output_text.delta"

    def whole(self, say, model):
        usage = {
            "input_tokens": say.input_tokens,
            "output_tokens": say.output_tokens,
            "total_tokens": say.input_tokens + say.output_tokens,
            "input_tokens_details": {"cached_tokens": say.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        reason = say.finish or ("max_output_tokens" if say.stop == "length" else None)
        return {
            "id": f"resp_{next(_ids)}",
            "object": "response",
            "created_at": 1,
            "model": model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "output": list(self._items(say)),
            "usage": usage if say.has_usage else None,
        }

    def events(self, say, model):
        whole = self.whole(say, model)
        begun = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        yield {"type": "response.created", "response": whole | begun}
        for at, item in enumerate(whole["output"]):
            where = {"output_index": at, "item_id": item["id"], "content_index": 0}
            if item["type"] == "message":
                kind, text, empty = "refusal" if say.stop == "refused" else "output_text", say.text, {"content": []}
            else:
                kind, text, empty = "function_call_arguments", item["arguments"], {"arguments": ""}
            yield {"type": "response.output_item.added", "output_index": at, "item": item | empty}
            for piece in _pieces(text):
                yield {"type": f"response.{kind}.delta", "delta": piece, **where}
            yield {"type": "response.output_item.done", "output_index": at, "item": item}
        yield {"type": f"response.{whole['status']}", "response": whole}

    def _items(self, say):
        if say.text:
            part = {"type": "output_text", "text": say.text, "annotations": []}
            content = [{"type": "refusal", "refusal": say.text} if say.stop == "refused" else part]
            message = {"type": "message", "role": "assistant", "status": "completed", "content": content}
            yield {"id": f"msg_{next(_ids)}", **message}
        for id, name, args in _calls(say, "call"):
            ids = {"id": f"fc_{next(_ids)}", "call_id": id}
            yield {"type": "function_call", "name": name, "arguments": json.dumps(args), **ids}


class Anthropic:
    def error(self, say):
        return self.error_event(say.status, say.text)

    def error_event(self, status, message="Overloaded"):
        other = "api_error" if status >= 500 else "invalid_request_error"
        return {"type": "error", "error": {"type": _ANTHROPIC_ERRORS.get(status, other), "message": message}}

    def holds_text(self, event):
        return event["type"] == "content_block_delta"

    def whole(self, say, model):
        blocks = [{"type": "thinking", "thinking": "Hmm.", "signature": say.signature}] if say.signature else []
        blocks += [{"type": "text", "text": say.text}] if say.text else []
        blocks += (
            {"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in _calls(say, "toolu")
        )
        stop = {"length": "max_tokens", "refused": "refusal"}.get(say.stop, "tool_use" if say.calls else "end_turn")
        usage = {
            "input_tokens": say.input_tokens - say.cached_tokens,
            "cache_read_input_tokens": say.cached_tokens,
            "output_tokens": say.output_tokens,
        }
        message = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": model}
        return message | {"content": blocks, "stop_reason": say.finish or stop, "usage": usage}

    def events(self, say, model):
        whole = self.whole(say, model)
        begun = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
        yield {"type": "message_start", "message": whole | begun}
        for at, block in enumerate(whole["content"]):
            if block["type"] == "thinking":
                empty, deltas = {"signature": ""}, [{"type": "signature_delta", "signature": say.signature}]
            elif block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": piece} for piece in _pieces(say.text)]
            else:
                pieces = _pieces(json.dumps(block["input"]))
                empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            yield {"type": "content_block_start", "index": at, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": at, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": at}
        ended = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": ended, "usage": {"output_tokens": say.output_tokens}}
        yield {"type": "message_stop"}


class Bedrock:
    """Errors only."""

    def error(self, say):
        return {"message": say.text}


WIRES = {"chat": Chat(), "responses": Responses(), "anthropic": Anthropic(), "bedrock": Bedrock()}
