"""Keeps in the store what a batch's executions cannot tell: how many inputs it has, and which could not start."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from quoral.core.redaction import redact
from quoral.results.render.wording import one_line
from quoral.stores.contract import BatchInputs, InvalidInput, Store

MAX_INVALID_KEPT = 1000
_MOST_CHARS = 400


class InputLog:
    """The inputs of one run of a batch."""

    def __init__(self, size: int | None) -> None:
        self.size = size
        self._invalid: list[InvalidInput] = []
        self._invalid_count = 0
        self._saved: BatchInputs | None = None

    def refuse(self, place: str, input: str, problem: str) -> None:
        self._invalid_count += 1
        if len(self._invalid) < MAX_INVALID_KEPT:
            self._invalid.append(InvalidInput(*map(_storable, (place, input, problem))))

    async def save(self, store: Store, map_id: str, now: float, *, is_last: bool = False) -> None:
        """Until the last time, more invalid inputs are saved only when their number has doubled."""
        saved, count = self._saved, self._invalid_count
        is_behind = saved is not None and count > saved.invalid_count and (is_last or count >= 2 * saved.invalid_count)
        if saved is None or saved.size != self.size or is_behind:
            self._saved = BatchInputs(self.size, count, tuple(self._invalid))
            await store.save_batch_inputs(map_id, self._saved, now=now)


@dataclass(frozen=True)
class LoggedInputs:
    """Inputs from a caller who knows of more than it passes on, and keeps the log for that reason."""

    inputs: Iterable[Any]
    log: InputLog

    def __iter__(self) -> Iterator[Any]:
        return iter(self.inputs)


def _storable(text: str) -> str:
    return one_line(redact(text), _MOST_CHARS).encode(errors="backslashreplace").decode()
