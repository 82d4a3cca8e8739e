"""The effects that an execution takes over from its ended children."""

from collections.abc import Sequence

from msgspec.structs import replace

from quoral.core.statuses import ExecutionStatus
from quoral.journal import events as ev
from quoral.journal.effects import Effect, Effects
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
    """The effects whose undo failed in the finished descendants that stand, and that no ancestor has taken over."""
    own = ReplayState(events).effects
    known, children = set(own.keys), [effect for effect in own.open.values() if not effect.started.step]
    failed: list[Effect] = []
    for child in children:
        replay = ReplayState(await store.read(child.started.key))
        if replay.stop is None or replay.stop.status is not ExecutionStatus.FINISHED:
            continue  # It tries its undos again itself if it is retried.
        effects = replay.effects
        failed += (taken_over(child, effect) for key, effect in effects.failed.items() if key not in known)
        children += (taken_over(child, effect) for effect in effects.open.values() if not effect.started.step)
        known |= effects.keys
    return failed


async def left_by(store: Store, child_id: str, taker: Effects) -> list[Effect]:
    """What an ended descendant leaves to undo, less the failed undos that one of its ancestors has taken over."""
    events = await store.read(child_id)
    effects = ReplayState(events).effects
    failed = {key: effect for key, effect in effects.failed.items() if key not in taker.keys}
    if failed and isinstance(started := events[0], ev.ExecutionStarted):
        for above in (await store.read_many([link.execution_id for link in started.ancestors])).values():
            for event in above:
                if type(event) is ev.EffectStarted:
                    failed.pop(event.key, None)
    return [*effects.open.values(), *failed.values()]
