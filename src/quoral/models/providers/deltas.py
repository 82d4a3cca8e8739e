"""Joins the text deltas of a stream that arrive in one read, so that the SDK and Pydantic AI handle one event for them.

Those two spend about 0.1 ms on an event, however little it holds. Deltas arrive together when a server sends in bursts,
and whenever this process is short of CPU, so a stream gets cheaper as the load grows. Nothing waits to be joined.

Only events that differ in nothing but their text, and carry nothing else that adds up, are joined. Any other passes
byte for byte.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec import DecodeError, Struct, json

_EVENT_END = b"\n\n"
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "text", "thinking", "partial_json", "delta")
_VARYING_FIELDS = ("obfuscation", "sequence_number")
"""OpenAI's random padding and its count of events."""
_LABEL_FIELDS = frozenset(
    {"id", "object", "created", "model", "provider", "service_tier", "system_fingerprint", "index", "role", "type"}
    | {"item_id", "output_index", "content_index"}
)
"""These say where a text belongs, and mean the same however often they are repeated."""


class _Delta(Struct):
    head: bytes
    """What comes before the event's data, such as its name."""
    fields: dict[str, Any]
    """The data, with the text emptied and without the fields that vary."""
    varying: dict[str, Any]
    holder: dict[str, Any]
    """The object within `fields` that had the text, under `name`."""
    name: str
    text: str

    def continues(self, last: "_Delta") -> bool:
        # Pydantic AI drops a blank piece at the start of an answer, so white space must stay at the end of its piece.
        is_alike = self.fields == last.fields and self.name == last.name and self.head == last.head
        # A tag such as `</think>` is cut out of the text later, after which the pieces around it would not be found.
        return is_alike and not last.text[-1].isspace() and ">" not in last.text and "<" not in self.text


class DeltaJoiner:
    """Joins the deltas of one request. It keeps their pieces, so that listeners get the tokens as they were sent."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[list[str]]] = {}
        """By text, the pieces of each event that has it and is still to be heard, oldest first."""

    def join(self, chunk: bytes) -> bytes:
        """`chunk`, a part of an event stream, with one event for each run of deltas."""
        if chunk.count(_EVENT_END) < 2:
            return chunk
        *events, rest = chunk.split(_EVENT_END)
        joined: list[bytes] = []
        run: list[_Delta] = []
        for event in events:
            delta = _read_delta(event)
            if delta and run and delta.continues(run[-1]):
                run.append(delta)
                continue
            self._end_run(run, joined)
            joined.append(event)
            run = [delta] if delta else []
            if delta and not _has_only_labels(delta.fields):
                self._end_run(run, joined)
                run = []
        self._end_run(run, joined)
        return _EVENT_END.join([*joined, rest])

    def pieces_of(self, text: str) -> Sequence[str]:
        """The pieces in which the server sent `text`."""
        if (waiting := self._pieces.get(text)) is None:
            return (text,)
        if len(waiting) == 1:
            del self._pieces[text]
        return waiting.pop(0)

    def _end_run(self, run: list[_Delta], joined: list[bytes]) -> None:
        """Put the whole of `run` in place of its first event, which is the last of `joined`."""
        if not run:
            return
        last, pieces = run[-1], [delta.text for delta in run]
        text = "".join(pieces)
        self._pieces.setdefault(text, []).append(pieces)  # A lone one too, or it would take a later run's pieces.
        if len(run) > 1:
            last.holder[last.name] = text
            joined[-1] = b"%bdata: %b" % (last.head, json.encode(last.fields | last.varying))


JOINER: ContextVar[DeltaJoiner | None] = ContextVar("quoral_delta_joiner", default=None)
"""Of the request being sent. The SDKs pass nothing from a request to their HTTP client."""


@contextmanager
def joining_deltas() -> Iterator[DeltaJoiner]:
    token = JOINER.set(joiner := DeltaJoiner())
    try:
        yield joiner
    finally:
        JOINER.reset(token)


def _read_delta(event: bytes) -> _Delta | None:
    head, _, data = event.partition(b"data: ")
    try:
        fields = json.decode(data)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return None
    match fields:
        case {"choices": [{"delta": dict(holder)}]} | {"type": "content_block_delta", "delta": dict(holder)}:
            pass
        case {"type": "response.output_text.delta"}:
            holder = fields
        case _:
            return None
    for name in _TEXT_FIELDS:
        if (text := holder.get(name)) and isinstance(text, str):
            holder[name] = ""
            varying = {field: fields.pop(field) for field in _VARYING_FIELDS if field in fields}
            return _Delta(head, fields, varying, holder, name, text)
    return None


def _has_only_labels(fields: dict[str, Any]) -> bool:
    for name, value in fields.items():
        if name == "choices" and isinstance(value, list) and len(value) == 1:
            [value] = value
        if name in ("choices", "delta") and isinstance(value, dict):
            if not _has_only_labels(value):
                return False
        elif value and name not in _LABEL_FIELDS:
            return False
    return True
