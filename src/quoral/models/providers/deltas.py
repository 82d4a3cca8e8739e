"""Joins the text deltas of a stream, so that the SDK and Pydantic AI handle one event for many.

Those two spend about 0.1 ms on an event, however little it holds. Deltas that arrive in one read are joined at once.
Those that arrive one by one are joined too, once Pydantic AI has given the last one back unchanged as the answer's
text: each is heard as it arrives, and is held until an event of another kind comes. So no listener waits, and the
response is still Pydantic AI's reading of all the text.

Only events that differ in nothing but their text, and carry nothing else that adds up, are joined. Any other passes
byte for byte.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec import DecodeError, Struct, json

_EVENT_END = b"\n\n"
_MAX_HELD_CHARACTERS = 4096
_ZERO_WIDTH_JOINER = "\u200d"
"""Pydantic AI may take it out of an answer, having put it into the special tokens of a prompt."""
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

    def event_with(self, text: str) -> bytes:
        self.holder[self.name] = text
        data = json.encode(self.fields | self.varying)
        self.holder[self.name] = ""
        return b"%bdata: %b" % (self.head, data)


class DeltaJoiner:
    """Joins the deltas of one request. It keeps their pieces, so that listeners get the tokens as they were sent."""

    def __init__(self, hear_early: Callable[[str], None] | None = None) -> None:
        """`hear_early` is given the pieces of an answer that Pydantic AI gets later. It must not raise."""
        self._hear_early = hear_early
        self._pieces: dict[str, list[list[str]]] = {}
        """By text, the pieces of each event that has it and is still to be heard, oldest first."""
        self._last: _Delta | None = None
        """The last thing to arrive, if that was a delta which others may be joined to."""
        self._last_pieces: list[str] | None = None
        """Of the last run that was passed on."""
        self._is_in_answer = False
        """Whether all that was passed on has been heard, and the last of it was the answer's text, unchanged."""
        self._held: list[_Delta] = []
        """Heard early, and not passed on yet."""
        self._ahead = 0
        """How many characters of the answer were heard early and have yet to come from Pydantic AI."""

    def join(self, chunk: bytes) -> bytes:
        """`chunk`, a part of an event stream, with one event for each run of deltas, less those that are held."""
        *events, rest = chunk.split(_EVENT_END)
        joined: list[bytes] = []
        run: list[_Delta] = []
        for event in events:
            delta = _read_delta(event)
            if delta and self._holds(delta):
                continue
            if delta and run and delta.continues(run[-1]):
                run.append(delta)
                self._last = delta
                continue
            self._end_run(run, joined)
            self._pass_held(joined)
            joined.append(event)
            run = [delta] if delta else []
            if delta and not _has_only_labels(delta.fields):
                self._end_run(run, joined)
                run = []
            self._last = delta if run else None
        self._end_run(run, joined)
        if rest:
            self._pass_held(joined)
            self._last = None
        return _EVENT_END.join([*joined, rest])

    def flush(self) -> bytes:
        """What is still held when the stream ends."""
        joined: list[bytes] = []
        self._pass_held(joined)
        return _EVENT_END.join([*joined, b""])

    def pieces_of(self, text: str, *, is_answer_text: bool = False) -> Sequence[str]:
        """The pieces in which the server sent `text`, which Pydantic AI has read, less what was heard early."""
        if is_answer_text and self._ahead:
            heard = min(self._ahead, len(text))
            self._ahead -= heard
            return (text[heard:],)
        if (waiting := self._pieces.get(text)) is None:
            return (text,)
        if len(waiting) == 1:
            del self._pieces[text]
        pieces = waiting.pop(0)
        self._is_in_answer = is_answer_text and pieces is self._last_pieces
        return pieces

    def _holds(self, delta: _Delta) -> bool:
        """If `delta` only continues the answer, it is heard now and passed on later."""
        if not (self._is_in_answer and self._hear_early and self._last and delta.continues(self._last)):
            return False
        if self._ahead + len(delta.text) > _MAX_HELD_CHARACTERS or _ZERO_WIDTH_JOINER in delta.text:
            return False
        self._last = delta
        self._held.append(delta)
        self._ahead += len(delta.text)
        self._hear_early(delta.text)
        return True

    def _pass_held(self, joined: list[bytes]) -> None:
        self._is_in_answer = False
        if self._held:
            joined.append(self._held[-1].event_with("".join(delta.text for delta in self._held)))
            self._held = []

    def _end_run(self, run: list[_Delta], joined: list[bytes]) -> None:
        """Put the whole of `run` in place of its first event, which is the last of `joined`."""
        if not run:
            return
        pieces = self._last_pieces = [delta.text for delta in run]
        text = "".join(pieces)
        self._pieces.setdefault(text, []).append(pieces)  # A lone one too, or it would take a later run's pieces.
        if len(run) > 1:
            joined[-1] = run[-1].event_with(text)


JOINER: ContextVar[DeltaJoiner | None] = ContextVar("quoral_delta_joiner", default=None)
"""Of the request being sent. The SDKs pass nothing from a request to their HTTP client."""


@contextmanager
def joining_deltas(hear_early: Callable[[str], None]) -> Iterator[DeltaJoiner]:
    token = JOINER.set(joiner := DeltaJoiner(hear_early))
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
