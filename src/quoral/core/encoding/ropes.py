"""Bytes that are mostly other bytes, kept as a reference to those and the difference.

Each round of a loop adds a little to a large value. As ropes, all the rounds together take about as much memory as the
last. A rope that is read gets a balanced tree of its parts, which it shares with its base, so that reading does not
depend on how many bases lie below it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct

LARGE = 2048
"""The size from which sharing a value's bytes is worth the work."""
_SMALL_LEAF = 256

Piece = tuple[int, int] | bytes
"""An offset and a length in the base, or new bytes."""


class _RopeTree(Struct, frozen=True, gc=False):
    """A leaf has the height 0, and its bytes in `left`."""

    size: int
    height: int
    left: Any
    right: Any = None


_EMPTY = _RopeTree(0, 0, b"")


class Rope:
    """Stands in for a `Raw`: it has a length, gives its `bytes`, and equals whatever has the same.

    Raises:
        ValueError: A piece reaches outside the base.
    """

    __slots__ = ("_size", "_tree", "base", "depth", "pieces", "source")

    def __init__(self, base: "Data", pieces: Sequence[Piece], source: tuple[int, str] | None = None) -> None:
        self.base = base
        self.pieces = pieces
        self.source = source
        """Where a journal has the base: the position of an event, and the key of the value in it."""
        self.depth: int = base.depth + 1 if isinstance(base, Rope) else 1
        self._tree: _RopeTree | None = None
        self._size = 0
        for piece in pieces:
            if isinstance(piece, bytes):
                self._size += len(piece)
            elif 0 <= piece[0] <= piece[0] + piece[1] <= len(base):
                self._size += piece[1]
            else:
                raise ValueError("a repeat reaches outside its base")

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return _bytes_of(_tree_of(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rope | Raw | bytes):
            return NotImplemented
        return self is other or (len(self) == len(other) and bytes(self) == bytes(other))

    def __reduce__(self) -> tuple[Any, ...]:
        return Raw, (bytes(self),)

    def __repr__(self) -> str:
        return f"<Rope of {self._size:,} bytes>"


Data = Rope | Raw | bytes
if TYPE_CHECKING:
    Shared = Raw | Rope
else:
    Shared = Raw
    """The type of a field that is decoded as a `Raw`, and that may hold a rope in memory."""


def starts_with(data: Data, prefix: bytes) -> bool:
    return bytes_between(data, 0, len(prefix)) == prefix


def bytes_between(data: Data, start: int, stop: int) -> bytes:
    """Without putting the rest together."""
    return _bytes_of(_slice(_tree_of(data), start, stop))


def _bytes_of(tree: _RopeTree) -> bytes:
    leaves, pending = [], [tree]
    while pending:
        tree = pending.pop()
        while tree.height:
            pending.append(tree.right)
            tree = tree.left
        leaves.append(tree.left)
    return b"".join(leaves)


def _tree_of(data: Data) -> _RopeTree:
    unread = []
    while isinstance(data, Rope) and data._tree is None:
        unread.append(data)
        data = data.base
    tree = data._tree if isinstance(data, Rope) else _leaf(memoryview(data))
    assert tree is not None
    for rope in reversed(unread):
        base, tree = tree, _EMPTY
        for piece in reversed(rope.pieces):  # The short ones are mostly at the end, and are best joined first.
            part = _leaf(piece) if isinstance(piece, bytes) else _slice(base, piece[0], piece[0] + piece[1])
            tree = _join(part, tree)
        rope._tree = tree
    return tree


def _leaf(data: bytes | memoryview) -> _RopeTree:
    return _RopeTree(len(data), 0, data if len(data) > _SMALL_LEAF else bytes(data))


def _slice(tree: _RopeTree, start: int, stop: int) -> _RopeTree:
    if start <= 0 and stop >= tree.size:
        return tree
    if not tree.height:
        return _leaf(memoryview(tree.left)[max(start, 0) : stop])
    middle = tree.left.size
    if stop <= middle:
        return _slice(tree.left, start, stop)
    right = _slice(tree.right, start - middle, stop - middle)
    return right if start >= middle else _join(_slice(tree.left, start, middle), right)


def _join(left: _RopeTree, right: _RopeTree) -> _RopeTree:
    """As in an AVL tree, the lower one goes down the side of the higher. Small leaves that meet become one."""
    if not left.size or not right.size:
        return left if left.size else right
    if left.height > right.height + 1 or (left.height and not right.height and right.size < _SMALL_LEAF):
        return _balanced(left.left, _join(left.right, right))
    if right.height > left.height + 1:
        return _balanced(_join(left, right.left), right.right)
    if left.size + right.size <= _SMALL_LEAF and not left.height and not right.height:
        return _leaf(left.left + right.left)
    return _pair(left, right)


def _balanced(left: _RopeTree, right: _RopeTree) -> _RopeTree:
    if right.height > left.height + 1:
        if (inner := right.left).height > right.right.height:
            return _pair(_pair(left, inner.left), _pair(inner.right, right.right))
        return _pair(_pair(left, inner), right.right)
    if left.height > right.height + 1:
        if (inner := left.right).height > left.left.height:
            return _pair(_pair(left.left, inner.left), _pair(inner.right, right))
        return _pair(left.left, _pair(inner, right))
    return _pair(left, right)


def _pair(left: _RopeTree, right: _RopeTree) -> _RopeTree:
    return _RopeTree(
        left.size + right.size, (left.height if left.height > right.height else right.height) + 1, left, right
    )
