"""Reads the values that reach an execution from outside, whose writer may have had another version of the flow."""

from functools import lru_cache
from typing import Any

from quoral.analysis.plan import Plan
from quoral.core.encoding.codec import Codec, CodecError, type_name
from quoral.core.runtime import Input
from quoral.journal.events import ExecutionStopped


@lru_cache(maxsize=4096)
def variant_names(codec: Codec) -> tuple[str, ...]:
    return tuple(map(type_name, codec.variants))


def read_variant(codec: Codec, data: bytes, variant: int, name: str) -> Any:
    """The value as the variant called `name`. Format 1 has no names. Raises `CodecError`."""
    names = variant_names(codec)
    if variant < len(names) and name in ("", names[variant]):
        return codec.decode(data, variant)
    if name in names:
        return codec.decode(data, names.index(name))
    if name and (variant or len(names) > 1):  # Another member may have the same fields and the opposite meaning.
        raise CodecError(f"{codec.name} has no {name}")
    return codec.recall(data)


def finish_codec(plan: Plan, stop: ExecutionStopped) -> Codec:
    """The type of the finish that `stop` reached. It is found by name, as another flow numbers them differently."""
    return next((finish.codec for finish in plan.finishes if finish.name == stop.finish), plan.output)


def finished_output(plan: Plan, stop: ExecutionStopped) -> Input:
    """The output of a finished execution, as `plan` types it. Raises `CodecError`."""
    codec, data = finish_codec(plan, stop), bytes(stop.output)
    if not stop.variant_name and all(finish.name != stop.finish for finish in plan.finishes):
        return Input(codec, codec.recall(data))
    return Input(codec, read_variant(codec, data, stop.variant, stop.variant_name))
