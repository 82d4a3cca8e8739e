"""A file of right answers, and which execution each one is for."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from quoral.core.errors import InputError, UsageError
from quoral.core.json_schema import Schema
from quoral.tables.names import fold
from quoral.tables.reading import read_table
from quoral.tables.sheet import Sheet
from quoral.tables.table import VALUE_COLUMN
from quoral.tables.writing import unguarded
from quoral.tuning.answer_files import key_of, parsed_rows
from quoral.tuning.answers import Warn

_TEXT = {"type": "string"}
_GOLD: Schema = {"type": "object", "properties": {"execution_id": _TEXT, "id": _TEXT, "gold": _TEXT}}
_NOT_INPUT = {fold(name) for name in ("execution_id", "gold", "gold_answer")}


class _Label(Struct, frozen=True):
    gold: str
    cells: dict[str, str]
    """The columns that may hold the input, by their folded names."""


class GoldFile:
    """Each row has `gold`, and names an execution by its id, by its input, or by its key in a batch."""

    def __init__(self, file: Path, warn: Warn) -> None:
        """A row of a sheet whose `gold` is empty is not labelled yet. Raises `InputError` for a bad row."""
        table = read_table(file, _GOLD, synonyms={"gold_answer": "gold"})
        is_sheet = isinstance(table, Sheet)
        if is_sheet and table.find("gold_answer") is None:
            table.position("gold")
        self._labels: list[_Label] = []
        self._by_id: dict[str, str] = {}
        self._indexes: dict[tuple[str, ...], dict[tuple[str | None, ...], set[str]]] = {}
        for row, (id, gold) in parsed_rows(table, lambda value: _id_and_gold(value, is_sheet=is_sheet)):
            if gold is None:
                continue
            if id is None and is_sheet and table.find("execution_id") is not None:
                warn(f"{table.where(row.number)} is left out: it has a gold answer, but no execution id.")
                continue
            if id is not None and self._by_id.setdefault(id, gold) != gold:
                raise InputError(f"{table.where(row.number)}: an earlier row gives {id!r} another gold answer")
            cells = dict(zip(table.columns, map(unguarded, row.cells), strict=False)) if is_sheet else row.value
            self._labels.append(_Label(gold, _texts(cells)))
        self._columns = {name for label in self._labels for name in label.cells}

    def __len__(self) -> int:
        return len(self._labels)

    def labels(self, inputs: Mapping[str, Any], *, by_key: bool = True) -> dict[str, str]:
        """The right key of each of these executions that has one. `inputs` has their inputs, by id.

        Raises `UsageError` if a row's key is that of several executions with different inputs.
        """
        labels: dict[str, str] = {}
        keyed: dict[str, str] = {}
        for id, input in inputs.items():
            key = id.partition(":")[2]
            if gold := self._by_id.get(id):
                labels[id] = gold
            elif len(found := self._by_input(input)) == 1:
                [labels[id]] = found
            elif by_key and key in self._by_id and (found or not self._fields(input)):
                if inputs[other := keyed.setdefault(key, id)] != input:
                    raise UsageError(f"the id {key!r} in the --gold file may mean {other!r} or {id!r}; give it in full")
                labels[id] = self._by_id[key]
        return labels

    def _fields(self, input: Any) -> tuple[str, ...]:
        """The columns that identify `input`, if the file has them."""
        if not isinstance(input, dict) or (VALUE_COLUMN in self._columns and VALUE_COLUMN not in _texts(input)):
            return (VALUE_COLUMN,) if VALUE_COLUMN in self._columns else ()
        names = tuple(_texts(input))
        return ("id",) if "id" in names and "id" in self._columns else names if set(names) <= self._columns else ()

    def _by_input(self, input: Any) -> Collection[str]:
        cells = {VALUE_COLUMN: _text(input), **(_texts(input) if isinstance(input, dict) else {})}
        if fields := self._fields(input):
            return self._index(fields).get(tuple(map(cells.get, fields)), ())
        columns = self._columns - {"id"} if isinstance(input, str) else ()
        return {gold for name in columns for gold in self._index((name,)).get((_text(input),), ())}

    def _index(self, fields: tuple[str, ...]) -> Mapping[tuple[str | None, ...], set[str]]:
        if fields not in self._indexes:
            index = self._indexes[fields] = defaultdict(set)
            for label in self._labels:
                index[tuple(map(label.cells.get, fields))].add(label.gold)
        return self._indexes[fields]


def _id_and_gold(row: dict[str, Any], *, is_sheet: bool) -> tuple[str | None, str | None]:
    id, gold = row.get("execution_id", row.get("id")), key_of(row.get("gold", row.get("gold_answer")))
    if not is_sheet and (gold is None or len(row) < 2):
        raise ValueError('it needs an execution id or the input, and "gold", as in {"id": "batch:0", "gold": "yes"}')
    return None if id is None else unguarded(str(id)), gold


def _texts(fields: Mapping[str, Any]) -> dict[str, str]:
    return {fold(name): _text(value) for name, value in fields.items() if fold(name) not in _NOT_INPUT}


def _text(value: Any) -> str:
    """The same for a value and for the cell that spells it."""
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, sort_keys=True)
