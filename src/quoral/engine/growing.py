"""Picks the earlier value that a step's output may have grown from."""

from collections.abc import Sequence

from quoral.analysis.plan import Param
from quoral.core.encoding.codec import Codec
from quoral.core.encoding.growth import Growth
from quoral.core.encoding.ropes import LARGE
from quoral.engine.scope import Scope, Value


def growth_of(codec: Codec, params: Sequence[Param], scope: Scope) -> Growth | None:
    """What writes the output of a step that was given a large value of the type that it returns."""
    for param in params:
        held = scope.get(param.slot)
        if type(held) is Value and held.codec is codec and len(held.data) >= LARGE:
            is_latest = held.growth is not None and held.growth.data is held.data
            return held.growth if is_latest else Growth(codec, held.data)
    return None
