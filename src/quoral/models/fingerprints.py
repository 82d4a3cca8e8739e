"""A request as the records that the journal keeps of it. Their digests decide whether an answer can be reused.

So whatever a provider is sent must be in one of them. When in doubt, a value is kept: that can only cause a miss.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Raw, json, to_builtins
from pydantic_core import to_jsonable_python

from quoral.core.files import File
from quoral.core.redaction import redact_json
from quoral.core.runtime import RequestRecord
from quoral.journal.requests import FileRecord, MessageRecord, SetupRecord, ToolCallRecord, content_digest
from quoral.models.agents.forms import Repair
from quoral.models.exchange import NOTHING, Backend, Message, ModelTurn, Prompt, Request, RequestTemplate

_NOT_SENT = ("timeout", "request_timeout", "first_event_timeout", "max_retries")
_setups: WeakKeyDictionary[RequestTemplate, tuple[str, bytes]] = WeakKeyDictionary()


class Fingerprints:
    """Describes the requests of one conversation. A message is encoded once, however many requests repeat it."""

    def __init__(self) -> None:
        self._messages: list[tuple[Message, str, bytes]] = []

    def of(self, backend: Backend, request: Request) -> RequestRecord:
        history, known = request.history, self._messages
        own, previous = request.messages[history.length :], history.digest
        for position, message in enumerate(own):
            if position == len(known) or known[position][0] is not message:
                data = json.encode(_message_record(message, previous, has_native=request.native is None))
                known[position:] = [(message, content_digest(data), data)]
            previous = known[position][1]
        setup, options = _setup_of(request.template), backend.options
        contents = dict([setup, *(each[1:] for each in known[: len(own)])])
        if options_digest := content_digest(options) if options else "":
            contents[options_digest] = options
        native = ""
        if request.native is not None:
            from quoral.models.providers.native_digest import native_digest

            native = native_digest(*request.native)
        model = "" if backend.stands_for_any_model else backend.model_id
        return RequestRecord(model, options_digest, setup[0], previous, native, contents, history.latest_records)


def records_of(messages: Iterable[Message]) -> dict[str, Raw]:
    """By digest, the records of a conversation that begins with `messages`."""
    return {digest: Raw(data) for digest, data in chained_records(messages, "")}


def chained_records(messages: Iterable[Message], previous: str) -> Iterator[tuple[str, bytes]]:
    """The digest and record of each of `messages`, which follow the one whose digest is `previous`."""
    for message in messages:
        data = json.encode(_message_record(message, previous, has_native=True))
        previous = content_digest(data)
        yield previous, data


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that reach a provider, as JSON data in one order, without secrets.

    Any header may be a key, so only a digest of each is kept. One that is known to be a key does not count at all, so
    that it can be replaced. Whatever else is masked counts through the digest `masked`.
    """
    sent = {name: settings[name] for name in sorted(settings) if name not in _NOT_SENT}
    plain = to_jsonable_python(sent, bytes_mode="base64", inf_nan_mode="strings", fallback=repr)
    headers = redact_json(plain.pop("extra_headers", None) or {})
    shown: dict[str, Any] = redact_json(plain)
    if shown != plain:
        shown["masked"] = content_digest(json.encode(plain))
    if headers:
        shown["extra_headers"] = {name: content_digest(json.encode(headers[name])) for name in sorted(headers)}
    return shown


def _setup_of(template: RequestTemplate) -> tuple[str, bytes]:
    if (setup := _setups.get(template)) is None:
        form, settings, tools = template.form, plain_settings(template.settings), to_builtins(list(template.tools))
        name = form.name if form.schema else ""
        data = json.encode(SetupRecord(template.instructions, settings, tools, form.schema, name, form.is_file))
        setup = _setups[template] = content_digest(data), data
    return setup


def _message_record(message: Message, previous: str, *, has_native: bool) -> MessageRecord:
    files = _file_records(message.files)
    if isinstance(message, Prompt):
        is_repair = isinstance(message, Repair)
        return MessageRecord(
            "system" if message.is_system else "user", message.text, files, is_repair=is_repair, previous=previous
        )
    if isinstance(message, ModelTurn):
        calls = tuple(ToolCallRecord(call.id, call.name, call.arguments) for call in message.calls)
        native = _raw_digest(message.native) if has_native else ""
        return MessageRecord("assistant", message.text, files, calls, native=native, previous=previous)
    return MessageRecord(
        "tool",
        message.content,
        files,
        tool=message.name,
        call_id=message.id,
        is_error=message.is_error,
        previous=previous,
    )


def _file_records(files: Iterable[File]) -> tuple[FileRecord, ...]:
    return tuple(FileRecord(file.media_type, len(file.data), content_digest(file.data), file.name) for file in files)


def _raw_digest(raw: Raw) -> str:
    """The same after an export and an import, which may space and escape the JSON differently."""
    return "" if raw == NOTHING else content_digest(json.encode(json.decode(raw)))
