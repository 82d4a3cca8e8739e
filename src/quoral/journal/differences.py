"""Finds which parts of a value stand in an earlier one."""

from quoral.core.encoding.ropes import Piece

_ANCHOR = 48
"""How many bytes must match before a match is followed."""
_MAX_SEARCHES = 48


def pieces_of(base: bytes, value: bytes) -> list[Piece]:
    """Each miss doubles the stride, so two unrelated values cost only a few searches."""
    pieces: list[Piece] = []
    done = at = expected = 0
    stride = _ANCHOR
    for _ in range(_MAX_SEARCHES):
        anchor = value[at : at + _ANCHOR]
        if len(anchor) < _ANCHOR:
            break
        if (found := base.find(anchor, expected)) < 0 and (found := base.find(anchor, 0, expected + _ANCHOR)) < 0:
            at, stride = at + stride, stride * 2
            continue
        before = _common_length(base[max(found - (at - done), 0) : found][::-1], 0, value[done:at][::-1], 0)
        after = _common_length(base, found, value, at)
        pieces += (value[done : at - before], (found - before, before + after))
        done = at = at + after
        expected, stride = found + after, _ANCHOR
    return [piece for piece in (*pieces, value[done:]) if piece]


def _common_length(one: bytes, one_start: int, other: bytes, other_start: int) -> int:
    view, length = memoryview(other)[other_start:], 0
    most = min(len(one) - one_start, len(view))
    while length < most:
        middle = (length + most + 1) // 2
        if one.startswith(view[length:middle], one_start + length):
            length = middle
        else:
            most = middle - 1
    return length
