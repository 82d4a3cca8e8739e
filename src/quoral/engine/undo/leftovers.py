"""The effects that an execution takes over from its ended children."""

from collections.abc import Sequence

from msgspec.structs import replace

from quoral.journal import events as ev
from quoral.journal.effects import Effect
from quoral.journal.replay import ReplayState
from quoral.stores.contract import Store

LEFTOVERS_KEY = "undo"
"""Of the message that has an ended root undo what it, or a descendant, has no use for."""


def taken_over(child: Effect, effect: Effect) -> Effect:
    """An `effect` of `child`, as its parent would hold it."""
    path, (started_at, positions) = child.started.path, effect.order
    origin = effect.started.origin or ev.EffectOrigin(child.started.key, effect.started.path, started_at, ())
    origin = replace(origin, positions=(*child.order[1], *positions))
    taken = Effect(replace(effect.started, path=path, origin=origin), effect.position)
    taken.finished = None if effect.finished is None else replace(effect.finished, path=path)
    return taken


async def failed_in_children(store: Store, events: Sequence[ev.Event]) -> list[Effect]:
    """The effects whose undo failed in the descendants that stand, and that the journal has not taken over yet."""
    known = {event.key for event in events if type(event) is ev.EffectStarted}
    children = [effect for effect in ReplayState(events).effects.open.values() if not effect.started.step]
    failed: list[Effect] = []
    for child in children:
        effects = ReplayState(await store.read(child.started.key)).effects
        failed += (taken_over(child, effect) for key, effect in effects.failed.items() if key not in known)
        children += (taken_over(child, effect) for effect in effects.open.values() if not effect.started.step)
    return failed
