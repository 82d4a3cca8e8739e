"""Checks that a new flow can still take back the effects that an execution has left standing."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import json

from quoral.analysis.plan import Plan
from quoral.analysis.planned_undo import undo_key
from quoral.analysis.shape import fingerprint
from quoral.core.encoding.codec import Codec, CodecError
from quoral.core.encoding.ropes import Shared
from quoral.engine.fit.records import FlowMismatchError
from quoral.engine.fit.values import read_strictly
from quoral.journal.effects import Effect


def check_undos(plan: Plan, shape: bytes, effects: Iterable[Effect]) -> None:
    """Raises `FlowMismatchError`."""
    for effect in effects:
        started, finished = effect.started, effect.finished
        if not started.step:
            continue
        if (undo := plan.undos.get(undo_key(started.workflow, started.step))) is None:
            raise FlowMismatchError(f"{started.step} had an undo when it ran, and has none now")
        for param in undo.params:
            if param.source == "output":
                is_read = not (finished and undo.output) or _reads(
                    undo.output, finished.variant, finished.output, shape
                )
            else:
                stored = started.arguments.get(param.name)
                is_read = param.codec is None or (stored is not None and _reads(param.codec, *stored, shape))
            if not is_read:
                raise FlowMismatchError(
                    f"the undo of {started.step} takes a {param.name} that was not stored in that form"
                )


def _reads(codec: Codec, variant: int, data: Shared, shape: bytes) -> bool:
    """These values have no variant's name. So unless a union is one that the flow had, only their own may take them."""
    takers = []
    for index in range(len(codec.variants)):
        with suppress(CodecError):
            read_strictly(codec, bytes(data), index)
            takers.append(index)
    return takers == [variant] or (variant in takers and json.encode(fingerprint(codec)) in shape)
