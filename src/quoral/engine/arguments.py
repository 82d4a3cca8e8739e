"""A digest of what an action is given, by which a redo recognises work that its row has done before."""

from collections.abc import Iterator

from quoral.analysis.plan import StepNode
from quoral.engine.frame import Frame
from quoral.engine.scope import Held, Made, Value
from quoral.journal.requests import content_digest


def arguments_digest(node: StepNode, frame: Frame) -> str:
    """Empty unless the step is code in a batch that can read its idempotency key. The state counts as an argument."""
    if frame.env.started.map_id is None or node.function is None:
        return ""
    if all(param.form != "context" for param in node.params):
        return ""
    parts = [part for param in node.params if param.form != "context" for part in _parts(frame.scope.get(param.slot))]
    return content_digest(b"\n".join(parts if frame.state is None else [*parts, frame.state.stored()]))


def _parts(held: Held | None) -> Iterator[bytes]:
    if held is None:
        yield b"null"
    elif isinstance(held, Value):
        yield bytes(held.data)
    elif isinstance(held, Made):
        yield ascii(held.take()).encode()
    else:
        yield b"[%d" % len(held.items)
        for item in held.items:
            yield from _parts(item)
