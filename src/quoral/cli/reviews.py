"""A review file: a table with a row for each open pause, and empty columns for a person's answers.

An answer that is an object has a column for each field. Any other goes in the column `answer`.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from quoral.cli.asking import hint
from quoral.core.errors import InputError, UsageError
from quoral.results.pauses import Pause, make_pause
from quoral.stores.contract import Store
from quoral.tables.cells import CellError, CellReader, CellType, DecimalMark
from quoral.tables.files import OutputFile, version_of
from quoral.tables.reading import read_table
from quoral.tables.schemas import Schema, fields_of, fold, options_of
from quoral.tables.sheet import Sheet
from quoral.tables.table import VALUE_COLUMN, Row
from quoral.tables.writing import Dialect, free_name, is_sheet_name

_ANSWER = "answer"
_ABOUT = ("pause", "execution_id", "question")
_REFUSAL = ("refused_answer", "refusal")
_RESERVED = frozenset(map(fold, (*_ABOUT, *_REFUSAL, "accepts")))
_ROW = {"type": "object", "properties": {"pause": {"type": "string"}}, "required": ["pause"]}


async def write_review(path: Path, pauses: Sequence[Pause], store: Store) -> None:
    """Raises `UsageError` rather than replace answers that are not yet recorded, or a file of another kind."""
    if not is_sheet_name(path):
        raise UsageError(f"--output takes a name that ends in .csv or .tsv, not {path}; for JSON, use --json")
    if version_of(path) is not None:
        await _check_is_spent(path, store)
    answers = list({column: None for pause in pauses for column in _columns(pause.schema)} or [_ANSWER])
    taken, inputs = {*_RESERVED, *map(fold, (*answers, _ANSWER))}, {}
    for name in {name: None for pause in pauses for name in _question(pause)}:
        inputs[name] = free_name(name, taken, "input_")
        taken.add(fold(inputs[name]))
    refusal = _REFUSAL if any(pause.refusal for pause in pauses) else ()
    dialect = Dialect().for_file(path)
    with closing(OutputFile(path)) as file, file.replacing() as content:
        content.write(dialect.header([*_ABOUT, *inputs.values(), *refusal, "accepts", *answers]))
        for pause in pauses:
            about = pause.id, pause.execution_id, pause.name, *map(_question(pause).get, inputs)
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
        """What is filled in, by column. Nothing leaves the question open."""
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
                yield from ((cell, _type(column, schema)) for column, cell in self.given(row, schema).items())

        return CellReader(cells, self.table.separator, self._decimal) if isinstance(self.table, Sheet) else None

    def answer(self, row: Row, schema: Schema, reader: CellReader | None) -> Any:
        """The answer in a row that has one. Raises `CellError`."""
        columns, values = _columns(schema), self.given(row, schema)
        for column, cell in values.items():
            try:
                values[column] = cell if reader is None else reader.value(cell, _type(column, schema))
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
    columns: dict[str, Any] = {free_name(name, _RESERVED, "answer_"): name for name in fields_of(schema).options}
    is_object = columns and all(option.get("type") in ("object", "null") for option in options_of(schema))
    return columns if is_object else {**columns, _ANSWER: None}


def _options(column: str, schema: Schema) -> list[Schema]:
    field = _columns(schema).get(column)
    return options_of(schema) if field is None else fields_of(schema).options[field]


def _type(column: str, schema: Schema) -> CellType:
    return CellType(_options(column, schema))


def _accepts(schema: Schema) -> str:
    hints = {column: hint({"anyOf": _options(column, schema)}) for column in _columns(schema)}
    return hints[_ANSWER] if list(hints) == [_ANSWER] else "; ".join(f"{name}: {text}" for name, text in hints.items())


def _question(pause: Pause) -> dict[str, Any]:
    return pause.input if isinstance(pause.input, dict) else {VALUE_COLUMN: pause.input}


async def _check_is_spent(path: Path, store: Store) -> None:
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
