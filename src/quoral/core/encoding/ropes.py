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


class _Pair(Struct, frozen=True, gc=False):
    left: "_Tree"
    right: "_Tree"
    size: int
    height: int

    def __len__(self) -> int:
        return self.size


_Tree = _Pair | bytes | memoryview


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
        self._tree: _Tree | None = None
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


def _bytes_of(tree: _Tree) -> bytes:
    leaves, pending = [], [tree]
    while pending:
        tree = pending.pop()
        while type(tree) is _Pair:
            pending.append(tree.right)
            tree = tree.left
        leaves.append(tree)
    return b"".join(leaves)  # type: ignore[arg-type]


def _tree_of(data: Data) -> _Tree:
    unread = []
    while isinstance(data, Rope) and data._tree is None:
        unread.append(data)
        data = data.base
    tree = data._tree if isinstance(data, Rope) else memoryview(data)
    assert tree is not None
    for rope in reversed(unread):
        base, tree = tree, b""
        for piece in rope.pieces:
            tree = _join(tree, piece if isinstance(piece, bytes) else _slice(base, piece[0], piece[0] + piece[1]))
        rope._tree = tree
    return tree


def _slice(tree: _Tree, start: int, stop: int) -> _Tree:
    if start <= 0 and stop >= len(tree):
        return tree
    if stop <= 0 or start >= len(tree):
        return b""
    if not isinstance(tree, _Pair):
        view = memoryview(tree)[max(start, 0) : stop]
        return view if len(view) > _SMALL_LEAF else bytes(view)
    middle = len(tree.left)
    return _join(_slice(tree.left, start, stop), _slice(tree.right, start - middle, stop - middle))


def _join(left: _Tree, right: _Tree) -> _Tree:
    """As in an AVL tree, the lower one goes down the side of the higher. Small leaves that meet become one."""
    if not left or not right:
        return left or right
    if len(left) + len(right) <= _SMALL_LEAF and not isinstance(left, _Pair) and not isinstance(right, _Pair):
        return b"".join((left, right))
    if isinstance(left, _Pair) and (left.height > _height(right) + 1 or not isinstance(right, _Pair)):
        return _balanced(left.left, _join(left.right, right))
    if isinstance(right, _Pair) and right.height > _height(left) + 1:
        return _balanced(_join(left, right.left), right.right)
    return _pair(left, right)


def _balanced(left: _Tree, right: _Tree) -> _Pair:
    if isinstance(right, _Pair) and right.height > _height(left) + 1:
        if isinstance(inner := right.left, _Pair) and inner.height > _height(right.right):
            return _pair(_pair(left, inner.left), _pair(inner.right, right.right))
        return _pair(_pair(left, inner), right.right)
    if isinstance(left, _Pair) and left.height > _height(right) + 1:
        if isinstance(inner := left.right, _Pair) and inner.height > _height(left.left):
            return _pair(_pair(left.left, inner.left), _pair(inner.right, right))
        return _pair(left.left, _pair(inner, right))
    return _pair(left, right)


def _pair(left: _Tree, right: _Tree) -> _Pair:
    return _Pair(left, right, len(left) + len(right), max(_height(left), _height(right)) + 1)


def _height(tree: _Tree) -> int:
    return tree.height if isinstance(tree, _Pair) else 0
