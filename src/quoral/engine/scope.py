"""The values on a path.

A value is kept as the JSON that the journal has, and each reader gets a copy of its own. So a step that
changes its argument disturbs nobody, and a replayed path sees exactly what the live one saw.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from msgspec import Struct

from quoral.analysis.plan import Output, Param
from quoral.core.encoding.codec import Codec, Validated, codec_for
from quoral.core.encoding.equality import is_same
from quoral.core.encoding.growth import UNREAD, Growth
from quoral.core.encoding.ropes import Data
from quoral.core.paths import ROOT, StepPath, split
from quoral.core.values import Answer


class Value(Struct, eq=False, gc=False):
    """What one step produced. Nothing in it leads back to it, so the garbage collector need not look at it."""

    codec: Codec
    variant: int
    data: Data
    _spare: Any = UNREAD
    """The copy that was read back on writing, which the first reader gets."""
    producer: str = "start"
    path: StepPath = ROOT
    copy_number: int = 1
    item_index: int | None = None
    growth: Growth | None = None

    @property
    def codecs(self) -> tuple[Codec, ...]:
        return (self.codec,)

    def take(self) -> Any:
        spare = self._spare
        if spare is UNREAD:
            if self.growth is not None:
                return self.growth.decode(self.data, self.variant)
            return self.codec.decode(bytes(self.data), self.variant)
        self._spare = UNREAD
        return spare

    def answer(self) -> Answer[Any]:
        return Answer(self.take(), self.producer, self.copy_number, self.item_index)

    def answers(self) -> list[Answer[Any]]:
        return [Answer(item, self.producer, self.copy_number, self.item_index) for item in self.take()]

    def split(self) -> "list[Value]":
        """Each item of this list as a value of its own."""
        codec = codec_for(get_args(self.codec.variants[self.variant])[0])
        items = (codec.encode(codec.validated(item)) for item in self.take())
        return [Value(codec, *item, self.producer, self.path, self.copy_number, self.item_index) for item in items]


class JoinedList:
    """The list that a join made of its branches' values."""

    __slots__ = ("_codecs", "items", "path")

    def __init__(self, path: StepPath) -> None:
        self.path = path
        self.items: list[Held] = []
        self._codecs: tuple[Codec, ...] | None = None

    @property
    def codecs(self) -> tuple[Codec, ...]:
        """Those of its items, which are all there before anything reads it."""
        if self._codecs is None:
            self._codecs = tuple({codec for item in self.items for codec in item.codecs})
        return self._codecs

    @property
    def producer(self) -> str:
        return split(self.path)[1]

    def take(self) -> list[Any]:
        return [item.take() for item in self.items]

    def answer(self) -> Answer[Any]:
        return Answer(self.take(), self.producer)

    def answers(self) -> list[Answer[Any]]:
        return [item.answer() for item in self.items]


class Made(JoinedList):
    """A value that the engine itself puts in the scope, made anew for each reader: an error, failures or a vote."""

    __slots__ = ("take",)

    def __init__(self, path: StepPath, make: Callable[[], Any]) -> None:
        super().__init__(path)
        self.take = make  # type: ignore[method-assign]


Held = Value | JoinedList
Scope = dict[int, Held]


def put(scope: Scope, output: Output, value: Value) -> None:
    if output.clears:
        for slot in output.clears:
            scope.pop(slot, None)
    for slot in output.writes[value.variant]:
        scope[slot] = value


def encoded(held: Held | None, codec: Codec) -> tuple[int, bytes]:
    """`held` as a value of `codec`, reusing its JSON when that is what it already is."""
    if type(held) is Value and held.codec is codec:
        return held.variant, bytes(held.data)
    return codec.encode(None if held is None else validated(held, held.take()))[:2]


def returned(output: Any, codec: Codec, params: Sequence[Param], scope: Scope) -> Any:
    """What an action returned, marked so that a validator that converted its arguments does not convert it too."""
    if type(output) is Validated:
        return output
    arguments = [scope[param.slot] for param in params if param.slot in scope]
    if not codec.shares_validators([each for held in arguments for each in held.codecs]):
        return output
    is_passed_on = any(codec.shares_validators(held.codecs) and is_same(held.take(), output) for held in arguments)
    return codec.validated(output) if is_passed_on else codec.derived(output, _values_in(arguments))


def _values_in(several: Sequence[Held]) -> Iterator[tuple[Codec, Any]]:
    for held in several:
        yield from [(held.codec, held.take())] if isinstance(held, Value) else _values_in(held.items)


def validated(held: Held, value: Any) -> Validated:
    """`value`, which is what `held` holds or a part of it, marked with the types that have validated it."""
    return Validated(value, held.codecs)
