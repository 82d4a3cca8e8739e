"""Events for readers that lack the workflow's types."""

from msgspec import Raw
from msgspec.structs import replace

from quoral.core.encoding.stored import plain_json
from quoral.journal import events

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
