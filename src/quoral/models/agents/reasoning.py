"""Separates reasoning that a model wrote into its text from the answer.

Only reasoning that comes before the answer is removed. It has one of two forms: a `<think>...</think>` pair that opens
the text, or text up to a lone `</think>`, where the chat template put the opening tag in the prompt. An answer may also
mention these tags, so a lone one counts only outside code blocks and before any `<think>`. It counts if the JSON that
was asked for follows it. Otherwise the model must be one that may write such tags, and the tag must stand as a chat
template puts it:

- alone on its line, as for Qwen and DeepSeek-R1, or at the end of a sentence and its line,
- unquoted, with the answer right behind it, as for GLM, but not in the middle of a sentence,
- after a sentence or a line, with a space on one side, if the model's name says that it reasons in tags, or
- between two spaces, which vLLM adds for Kimi. It also adds one before the reply, which tells a renamed model.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pydantic_ai import ModelResponse, ModelResponsePart, TextPart, ThinkingPart
from pydantic_ai.models import Model
from pydantic_ai.profiles import DEFAULT_THINKING_TAGS

from quoral.models.agents.json_text import find_json, is_json_object

_OPEN, _CLOSE = DEFAULT_THINKING_TAGS
_CODE_BLOCK = re.compile(r"^[ \t]*+```[^\n`]*+\n(?:(?![ \t]*+```).*+\n)*+[ \t]*+```[ \t\r]*+$", re.MULTILINE)
_ON_ITS_OWN_LINE = re.compile(r"^[ \t]*+</think>[ \t\r]*+$", re.MULTILINE)
_SENTENCE_END = r"""\w["')]?[.!?\u3002\uff01\uff1f\u061f\u0964]["')]?"""
_ENDS_LINE = re.compile(rf"""(?:{_SENTENCE_END} ?|\w["')])</think>(?=\s*\n)""")
_ANSWER = r"(?=[^\s,.;:!?')\]}<])"
_JOINS_ANSWER = re.compile(rf"""(?:{_SENTENCE_END}|\n)</think>{_ANSWER}|\w["')]?</think>(?![a-z]+ ){_ANSWER}""")
_HAS_ONE_SPACE = re.compile(rf"(?:{_SENTENCE_END}|\n)</think>(?= )|{_SENTENCE_END} </think>{_ANSWER}")
_PADDED = re.compile(r" </think>(?= )")
_GAP = re.compile(r"\A(?:\s*\n| (?=\S))")
_WRITES_NO_TAGS = re.compile(r"(?:\A|[/.])(?:claude|gemini|gpt-\d)")
_WRITES_TAGS = re.compile(r"(?i)qwen3|qwq|\br1\b|glm|kimi|think|reason")
_SPLIT_AT_EVERY_TAG = frozenset({"OpenAIChatModel", "GroqModel", "HuggingFaceModel"})
"""Given by name, since their SDKs are optional or slow to import."""


def restore_tags(response: ModelResponse, candidates: Sequence[Model]) -> ModelResponse:
    """Put back the thinking tags that Pydantic AI takes from the middle of a text that was not streamed."""
    if len(response.parts) < 2:
        return response
    model = next((each for each in candidates if each.system == response.provider_name), candidates[0])
    parts = list(response.parts)
    first = next((at for at, part in enumerate(parts) if isinstance(part, TextPart) and part.content.strip()), None)
    if first is None or _SPLIT_AT_EVERY_TAG.isdisjoint(kind.__name__ for kind in type(model).__mro__):
        return response
    opening, closing = model.profile.get("thinking_tags", DEFAULT_THINKING_TAGS)
    pieces: list[str] = []
    for previous, part in pairwise([None, *parts[first:]]):
        if isinstance(part, ThinkingPart) and (part.id == "content" or part.provider_name is None):
            pieces.append(opening + part.content + closing)
        elif isinstance(part, TextPart):
            # A text is split in two only at a tag that is never closed.
            pieces.append(opening + part.content if isinstance(previous, TextPart) else part.content)
        else:
            break
    if len(pieces) > 1:
        parts[first : first + len(pieces)] = [TextPart("".join(pieces))]
    return replace(response, parts=parts)


def without_reasoning(response: ModelResponse, schema: dict[str, Any] | None) -> list[ModelResponsePart]:
    """The parts of `response`, with the reasoning and the gap after it taken off its first text."""
    kept: list[ModelResponsePart] = []
    has_thought = False
    for index, part in enumerate(response.parts):
        if not isinstance(part, TextPart):
            has_thought |= isinstance(part, ThinkingPart)
            kept.append(part)
            continue
        start = 0 if has_thought else _start_of_answer(part.content, schema, response.model_name or "")
        has_thought |= start > 0
        if text := _GAP.sub("", part.content[start:]) if has_thought else part.content:
            answer = part if text is part.content else replace(part, content=text)
            return [*kept, answer, *response.parts[index + 1 :]]
    return kept


def _start_of_answer(text: str, schema: dict[str, Any] | None, model_name: str) -> int:
    if _CLOSE not in text or is_json_object(text):
        return 0
    if text.lstrip().startswith(_OPEN):
        return text.index(_CLOSE) + len(_CLOSE)
    prose = _CODE_BLOCK.sub(lambda block: "-" * len(block[0]), text).partition(_OPEN)[0]
    before, tag, _ = prose.partition(_CLOSE)
    first = len(before) + len(tag)
    on_own_lines = [found.end() for found in _ON_ITS_OWN_LINE.finditer(prose)]
    end = on_own_lines[-1] if on_own_lines else first
    if tag and schema and find_json(text[end:], schema):
        return end
    if not tag or _WRITES_NO_TAGS.search(model_name):
        return 0
    if on_own_lines:
        return end
    line = before.rpartition("\n")[2]
    if line.count('"') % 2 or line.count("`") % 2:
        return 0
    forms = [_ENDS_LINE, _JOINS_ANSWER]
    if _WRITES_TAGS.search(model_name):
        forms.append(_HAS_ONE_SPACE)
    if text.startswith(" ") or "kimi" in model_name.lower():
        forms.append(_PADDED)
    return end if any(found.end() == end for form in forms for found in form.finditer(text)) else 0
