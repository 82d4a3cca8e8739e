"""Events for readers that lack the workflow's types."""

from collections.abc import Iterator, Sequence

from msgspec import Raw, json
from msgspec.structs import replace

from quoral.core.encoding.ropes import Rope, bytes_between
from quoral.core.encoding.stored import has_hidden, plain_json
from quoral.journal import events
from quoral.journal.repeats import SHARING, Repeats, has_large_value, large_values, whole, with_value

_REPEATS_SHOWN = 3
_VALUE_FIELDS: dict[type[events.Event], tuple[str, ...]] = {
    events.ExecutionStarted: ("input",),
    events.ExecutionStopped: ("output", "state"),
    events.StepFinished: ("output", "state"),
    events.StateSaved: ("state",),
    events.PauseOpened: ("input", "refused_answer"),
    events.EffectStarted: ("state",),
    events.EffectFinished: ("output",),
    events.PauseAnswered: ("answer",),
}


def plain_event(event: events.Event) -> events.Event:
    """`event` with each of its values as plain JSON."""
    if type(event) in SHARING and has_large_value(event):
        event = whole(event)
    if type(event) is events.ChildReported or type(event) is events.UndoAllRequested:
        return replace(event, stop=plain_event(event.stop))
    if type(event) is events.ExecutionContinued and event.migration is not None:
        values = {path: Raw(plain_json(data)) for path, data in event.migration.values.items()}
        return replace(event, migration=replace(event.migration, values=values))
    if type(event) is events.EffectStarted:
        plain_arguments = {name: (at, Raw(plain_json(bytes(data)))) for name, (at, data) in event.arguments.items()}
        event = replace(event, arguments=plain_arguments)
    for name in _VALUE_FIELDS.get(type(event), ()):
        if (plain := plain_json(data := bytes(getattr(event, name)))) != data:
            event = replace(event, **{name: Raw(plain)})
    return event


def shown_events(journal: Sequence[events.Event]) -> Iterator[events.Event]:
    """Each `plain_event`. A large value that has been passed on a few times shows only what is new in it."""
    repeats = Repeats(journal)
    for position, event in enumerate(journal):
        shown = event
        for key, value in large_values(event):
            is_long_chain = isinstance(value, Rope) and value.depth > _REPEATS_SHOWN
            if is_long_chain and (rope := repeats.find(value, event, position)) and rope.source:
                summary = {"$repeats": rope.source[0], "new": None if has_hidden(value) else list(_new_texts(rope))}
                shown = with_value(shown, key, Raw(json.encode(summary)))
        yield plain_event(shown)


def _new_texts(rope: Rope) -> Iterator[str]:
    """Its new pieces, each widened to whole characters."""
    stop = 0
    for piece in rope.pieces:
        start, stop = stop, stop + (len(piece) if isinstance(piece, bytes) else piece[1])
        if isinstance(piece, bytes):
            yield bytes_between(rope, _boundary(rope, start, -1), _boundary(rope, stop, 1)).decode(errors="replace")


def _boundary(rope: Rope, offset: int, step: int) -> int:
    """The nearest offset in that direction that is not inside a character. One has up to four bytes in UTF-8."""
    nearby = range(offset, offset + 4 * step, step)
    return next((at for at in nearby if not b"\x80" <= bytes_between(rope, at, at + 1) < b"\xc0"), offset)
