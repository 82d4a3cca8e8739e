"""A type as the JSON object that a model writes, and back.

Providers want an object at the top of a schema, so any other type is wrapped in one. A union's variant is
named beside its value, which keeps two variants of one shape apart.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import NoneType
from typing import Any, NewType, TypeVar

from msgspec import DecodeError, Raw, Struct, json
from pydantic import TypeAdapter, ValidationError

from quoral.core.encoding.codec import Codec, CodecError, explain, type_name
from quoral.core.files import File
from quoral.flow.tools import ANSWER_TOOL
from quoral.models.agents.json_text import find_json, is_json_object, read_object
from quoral.models.exchange import ModelTurn, Prompt

T = TypeVar("T")

_BEGINS_ANSWER = re.compile(r'\{\s*"answer"\s*:')
_ONLY_JSON = "it must be one JSON object with no text beside it; if you have no answer, say why and write no JSON"


class InvalidReplyError(ValueError):
    """What a model wrote is not valid. The message is for the model to read."""


@contextmanager
def invalid_reply() -> Iterator[None]:
    """Raise a failure to parse or validate as an `InvalidReplyError`."""
    try:
        yield
    except (ValidationError, DecodeError, RecursionError) as error:
        raise InvalidReplyError(explain(error) if isinstance(error, ValidationError) else str(error)) from None


class Repair(Prompt, frozen=True):
    """The user message that asks a model to correct an answer that it gave as text."""


class _Tagged(Struct):
    kind: str
    value: Raw


class JsonForm:
    """The schema of `codec` without its `withheld` variants, with the matching reader and writer."""

    def __init__(self, codec: Codec, wrapper: str, withheld: frozenset[int] = frozenset()) -> None:
        self._codec = codec
        names = [type_name(variant) for variant in codec.variants]
        self._kinds = [name if names.count(name) == 1 else f"{name}{index}" for index, name in enumerate(names)]
        self._offered = {kind: codec.adapters[index] for index, kind in enumerate(self._kinds) if index not in withheld}
        self._only = next(iter(self._offered.values()))
        self._is_union = len(self._offered) > 1
        self._wrapper: str | None = wrapper
        inner = self._union_schema() if self._is_union else self._only.json_schema()
        if inner.get("type") == "object" and "properties" in inner:
            self._wrapper = None
            self.schema = inner
        else:
            definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
            self.schema = object_schema({wrapper: inner}) | definitions

    def read(self, text: str) -> Any:
        """The value in `text`. Call it within `invalid_reply`."""
        if self._wrapper is None:
            return self._only.validate_json(text, by_name=True)
        inner = read_object(text).get(self._wrapper)
        if inner is None:
            raise InvalidReplyError(f'the field "{self._wrapper}" is missing')
        if not self._is_union:
            return self._only.validate_json(bytes(inner), by_name=True)
        tagged = json.decode(inner, type=_Tagged)
        if tagged.kind not in self._offered:
            raise InvalidReplyError(f'"kind" must be one of {", ".join(self._offered)}')
        return self._offered[tagged.kind].validate_json(bytes(tagged.value), by_name=True)

    def dump(self, value: object) -> str:
        """What a model would write for `value`."""
        variant, data = self._codec.as_given(value)
        inner: object = Raw(data)
        if self._is_union:
            inner = _Tagged(self._kinds[variant], Raw(data))
        elif self._kinds[variant] not in self._offered:
            raise CodecError(f"{self._kinds[variant]} is not offered at max_depth")
        return json.encode(inner if self._wrapper is None else {self._wrapper: inner}).decode()

    def _union_schema(self) -> dict[str, Any]:
        schemas, definitions = TypeAdapter.json_schemas(
            [(kind, "validation", adapter) for kind, adapter in self._offered.items()]
        )
        variants = [
            object_schema({"kind": {"type": "string", "enum": [kind]}, "value": schema})
            for (kind, _), schema in schemas.items()
        ]
        return {"anyOf": variants, **definitions}


class OutputForm:
    """An agent's answer: plain text for `str`, an image for `File`, JSON for everything else."""

    def __init__(self, codec: Codec, withheld: frozenset[int] = frozenset()) -> None:
        self._codec = codec
        self.name = re.sub(r"[^A-Za-z0-9_]+", "_", codec.name).strip("_")[:64] or "answer"
        self.is_file = _underlying(codec.annotation) is File
        is_plain = self.is_file or _underlying(codec.annotation) is str
        self._json = None if is_plain else JsonForm(codec, "answer", withheld)
        self.schema = self._json.schema if self._json else None
        self._offered = [variant for index, variant in enumerate(codec.variants) if index not in withheld]

    def read(self, turn: ModelTurn) -> Any:
        """The answer in `turn`. Raises `InvalidReplyError`."""
        if self.is_file:
            if not turn.files:
                raise InvalidReplyError("it holds no image")
            return turn.files[-1]
        if self._json is None:
            _check_calls_no_tool(turn)
            if not turn.text.strip():
                raise InvalidReplyError("it holds no text")
            return turn.text
        if not turn.calls:
            # As in Pydantic AI, prose is the `str` of a union and silence is its `None`.
            text = turn.text.strip()
            if not text and NoneType in self._offered:
                return None
            if text and str in self._offered and not is_json_object(text) and not _BEGINS_ANSWER.search(text):
                return turn.text
        return read_json(turn, self._json.schema, self._json.read)

    def write(self, value: object) -> ModelTurn:
        if self._json:
            return ModelTurn(self._json.dump(value))
        plain = self._codec.validate(value)
        return ModelTurn(files=(plain,)) if self.is_file else ModelTurn(plain)


def read_json(turn: ModelTurn, schema: dict[str, Any], read: Callable[[str], T]) -> T:
    """What `read` makes of the first valid answer in `turn`. Raises `InvalidReplyError`."""
    answers = [call.arguments for call in turn.calls if call.name == ANSWER_TOOL]
    if not answers:
        _check_calls_no_tool(turn)
        found = find_json(turn.text, schema)
        if found is None and "{" in turn.text and not turn.text.lstrip().startswith("{"):
            raise InvalidReplyError(_ONLY_JSON)
        answers = [found or turn.text]
    for answer in answers[:-1]:
        with suppress(InvalidReplyError), invalid_reply():
            return read(answer)
    with invalid_reply():
        return read(answers[-1])


def _check_calls_no_tool(turn: ModelTurn) -> None:
    """Text beside a call announces the call, and is no answer."""
    if turn.calls:
        raise InvalidReplyError(f"there is no tool {turn.calls[0].name!r}")


def object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _underlying(annotation: Any) -> Any:
    """The type that a `NewType` stands for."""
    return _underlying(annotation.__supertype__) if isinstance(annotation, NewType) else annotation
