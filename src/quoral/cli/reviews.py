"""A review file: a table with a row for each open pause, and empty columns for a person's answers.

An answer that is an object has a column for each field. Any other goes in the column `answer`.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from quoral.cli.asking import hint
from quoral.core.errors import InputError, UsageError
from quoral.core.json_schema import Schema, fields_of, is_decimal, options_of
from quoral.results.pauses import Pause, make_pause
from quoral.stores.contract import Store
from quoral.tables.cells import CellError, CellReader, CellType, DecimalMark
from quoral.tables.files import OutputFile, version_of
from quoral.tables.names import fold, free_name, take_name
from quoral.tables.notations import parse_number
from quoral.tables.reading import read_table
from quoral.tables.sheet import Sheet
from quoral.tables.table import VALUE_COLUMN, Row
from quoral.tables.writing import Dialect, as_number, is_sheet_name, unguarded

_ANSWER = "answer"
_ABOUT = ("pause", "execution_id", "question")
_REFUSAL = ("refused_answer", "refusal")
_RESERVED = frozenset(map(fold, (*_ABOUT, *_REFUSAL, "accepts")))
_ROW = {"type": "object", "properties": {"pause": {"type": "string"}}, "required": ["pause"]}


async def write_review(path: Path, pauses: Sequence[Pause], store: Store, decimal: DecimalMark | None) -> None:
    """Raises `UsageError` rather than replace answers that are not yet recorded, or a file of another kind."""
    if not is_sheet_name(path):
        raise UsageError(f"--output takes a name that ends in .csv or .tsv, not {path}; for JSON, use --json")
    if version_of(path) is not None:
        await _check_is_replaceable(path, store)
    answers = list({column: None for pause in pauses for column in _columns(pause.schema)} or [_ANSWER])
    taken = {*_RESERVED, *map(fold, (*answers, _ANSWER))}
    names = {name: None for pause in pauses for name in _question(pause)}
    inputs = {name: take_name(name, taken, "input_") for name in names}
    refusal = _REFUSAL if any(pause.refusal for pause in pauses) else ()
    dialect = (Dialect(";", has_decimal_comma=True) if decimal == "comma" else Dialect()).for_file(path)
    with closing(OutputFile(path)) as file, file.replacing() as content:
        content.write(dialect.header([*_ABOUT, *inputs.values(), *refusal, "accepts", *answers]))
        for pause in pauses:
            about = pause.id, pause.execution_id, pause.name, *map(as_number, map(_question(pause).get, inputs))
            refused = (pause.refused_answer, pause.refusal) if refusal else ()
            content.write(dialect.record([*about, *refused, _accepts(pause.schema), *[""] * len(answers)]))


class Review:
    """A review file as it came back. JSON rows, such as `{"pause": id, "answer": value}`, serve too."""

    def __init__(self, path: Path, decimal: DecimalMark | None = None) -> None:
        self.table = read_table(path, _ROW, synonyms={"pause_id": "pause", "id": "pause"})
        self.rows = list(self.table.rows())
        self._decimal = decimal

    def pause_id(self, row: Row) -> str:
        """Raises `InputError` for a row that names none."""
        id = row.value.get("pause", row.value.get("id")) if isinstance(row.value, dict) else None
        if not isinstance(id, str):
            raise InputError(row.problem or 'it needs a "pause" id and an "answer"')
        return id

    def given(self, row: Row, schema: Schema) -> dict[str, Any]:
        """The cells that are filled in, by column. If there are none, the question stays open."""
        found = {}
        for column in dict.fromkeys((*_columns(schema), _ANSWER)):
            at = self.table.find(column)
            cell = None if at is None else self.table.cells(row)[at]
            if cell is not None and not (isinstance(cell, str) and not cell.strip()):
                found[column] = cell
        return found

    def check_has_columns(self, schemas: Sequence[Schema]) -> None:
        """Raises `InputError` if the file has no place for an answer to any of these questions."""
        wanted = list({column: None for schema in schemas for column in (*_columns(schema), _ANSWER)})
        if wanted and all(self.table.find(column) is None for column in wanted):
            raise InputError(f"{self.table.path} has no column for the answers; it needs {' or '.join(wanted)}")

    def reader(self, asked: Sequence[tuple[Row, Schema]]) -> CellReader | None:
        """What converts the cells of these rows; `None` for JSON, which has its types."""

        def cells() -> Iterator[tuple[str, CellType]]:
            for row, schema in asked:
                options = _options(schema)
                yield from ((cell, CellType(options[column])) for column, cell in self.given(row, schema).items())

        return CellReader(cells, self.table.separator, self._decimal) if isinstance(self.table, Sheet) else None

    def answer(self, row: Row, schema: Schema, reader: CellReader | None) -> Any:
        """The answer in a row that has one. Raises `CellError`."""
        columns, options, values = _columns(schema), _options(schema), self.given(row, schema)
        for column, cell in values.items():
            try:
                values[column] = cell if reader is None else reader.value(unguarded(cell), CellType(options[column]))
                if is_decimal(options[column]) and isinstance(values[column], str) and not parse_number(values[column]):
                    raise CellError(f"{cell[:40]!r} is not a number")
            except CellError as error:
                raise type(error)(f"column {column!r}: {error}") from None
        if _ANSWER in values and columns.get(_ANSWER) is None:
            if len(values) > 1:
                raise CellError(f"fill in either {_ANSWER!r} or the columns of its fields, not both")
            return values[_ANSWER]
        fields = fields_of(schema)
        blank = {name: None for name in fields.required if CellType(fields.options[name]).is_nullable}
        return blank | {columns[column]: value for column, value in values.items()}


def _columns(schema: Schema) -> dict[str, Any]:
    """The field of each column for an answer. That of the column for a whole answer is `None`."""
    fields = fields_of(schema)
    columns: dict[str, Any] = {free_name(name, _RESERVED, "answer_"): name for name in fields.options}
    return columns if columns and not fields.has_values else {**columns, _ANSWER: None}


def _options(schema: Schema) -> dict[str, list[Schema]]:
    """What each column for an answer takes."""
    fields = fields_of(schema).options
    by_field = {column: fields[name] for column, name in _columns(schema).items() if name is not None}
    return {_ANSWER: options_of(schema), **by_field}


def _accepts(schema: Schema) -> str:
    options = _options(schema)
    hints = {column: hint({"anyOf": options[column]}) for column in _columns(schema)}
    return hints[_ANSWER] if list(hints) == [_ANSWER] else "; ".join(f"{name}: {text}" for name, text in hints.items())


def _question(pause: Pause) -> dict[str, Any]:
    return pause.input if isinstance(pause.input, dict) else {VALUE_COLUMN: pause.input}


async def _check_is_replaceable(path: Path, store: Store) -> None:
    try:
        review = Review(path)
        review.table.position("accepts")
    except InputError:
        raise UsageError(f"{path} exists and is not a review file; choose another --output") from None
    for row in review.rows:
        pause = None
        with suppress(InputError):
            pause = await store.pause(review.pause_id(row))
        if pause is not None and pause.state == "open" and review.given(row, make_pause(pause).schema):
            raise UsageError(
                f"{review.table.where(row.number)} has an answer that is not recorded; "
                f"give it with `quoral answer --each {path}`, or choose another --output"
            )
