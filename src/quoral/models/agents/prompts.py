"""Values as text for a model to read. Files travel beside the text, which mentions them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Raw, json
from pydantic_core import to_json

from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.files import Attachments, File
from quoral.core.runtime import Input
from quoral.models.exchange import Prompt


def prompt_of(inputs: Sequence[Input]) -> Prompt:
    """One input as itself, in JSON unless it is text; several as a JSON object keyed by their types."""
    attachments = Attachments()
    if len(inputs) == 1:
        text = _as_text(_dump(inputs[0], attachments))
    else:
        text = json.encode(_by_type(inputs, attachments)).decode()
    return Prompt(text, tuple(attachments.files))


def judged_prompt(answer: Input, inputs: Sequence[Input]) -> Prompt:
    """An answer and what it answers, as one JSON object, so that the answer cannot pose as anything else."""
    attachments = Attachments()
    fields = {"input": _by_type(inputs, attachments), "answer": Raw(_dump(answer, attachments))}
    return Prompt(json.encode(fields).decode(), tuple(attachments.files))


def describe_value(value: object, declared: Codec | None) -> Prompt:
    """A tool's result, converted to its `declared` type as an action's is. One that does not fit is shown as it is."""
    attachments = Attachments()

    def mention(unknown: object) -> str:
        if not isinstance(unknown, File):
            raise TypeError(f"a {type(unknown).__name__} has no JSON form")
        return attachments.mention(unknown)

    if declared is not None:
        with suppress(CodecError):
            value = declared.whole.serializer.to_python(
                declared.validate(value),
                mode="json",
                by_alias=True,
                context=attachments,
                fallback=mention,
                warnings=False,
                polymorphic_serialization=True,
            )
    data = to_json(value, context=attachments, fallback=mention, bytes_mode="base64", inf_nan_mode="strings")
    return Prompt(_as_text(data), tuple(attachments.files))


def _by_type(inputs: Sequence[Input], attachments: Attachments) -> dict[str, Raw]:
    """Inputs that share a type are told apart by the steps that gave them, or else by position."""
    types = [given.codec.name.removesuffix(" | None") for given in inputs]
    of_type = Counter(types)
    from_step = Counter((name, given.producer) for name, given in zip(types, inputs, strict=True))
    fields: dict[str, Raw] = {}
    for position, (name, given) in enumerate(zip(types, inputs, strict=True), 1):
        notes = [f"from {given.producer}"] if given.producer else []
        if not notes or from_step[name, given.producer] > 1:
            notes.append(f"input {position}")
        fields[name if of_type[name] == 1 else f"{name} ({', '.join(notes)})"] = Raw(_dump(given, attachments))
    return fields


def _dump(given: Input, attachments: Attachments) -> bytes:
    if given.value is None:
        return b"null"
    return given.codec.dump(given.value, by_alias=None, context=attachments)


def _as_text(data: bytes) -> str:
    return json.decode(data, type=str) if data.startswith(b'"') else data.decode()
