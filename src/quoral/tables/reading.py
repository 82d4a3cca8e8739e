"""Opens a file of rows, whichever kind it is."""

from pathlib import Path

from quoral.core.errors import InputError, UsageError
from quoral.core.json_schema import Schema, fields_of, options_of
from quoral.tables.cells import DecimalMark
from quoral.tables.files import check_is_text, file_errors, lines_of
from quoral.tables.json_rows import JsonTable, is_json
from quoral.tables.sheet import Sheet, Synonyms
from quoral.tables.table import Table
from quoral.tables.writing import is_sheet_name

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_table(
    path: Path, *schemas: Schema, key: str | None = None, decimal: DecimalMark | None = None, synonyms: Synonyms = None
) -> Table:
    """Open a CSV, TSV, JSON Lines or JSON array file. Its name says which, or else its first line.

    Args:
        path: A regular file in UTF-8.
        schemas: The JSON schemas of what a row may be. They find the header and convert the cells; checking a row
            against them is left to the caller.
        key: A column that names the rows.
        decimal: The decimal mark, for a file that does not show it.
        synonyms: For other names that a column may have, the name of its field.

    Raises:
        UsageError: The file cannot be read.
        InputError: It is of another kind, lacks a column, or is ambiguous.
    """
    with file_errors(path, "read"):
        path.stat()
    if not path.is_file():
        raise UsageError(f"cannot read {path} as a table, since it is not a regular file; save the rows in one")
    check_is_text(path)
    first = next(filter(None, map(str.strip, lines_of(path))), "")
    if first.startswith(("```", "~~~")):
        raise InputError(f"{path} starts with a Markdown code fence; remove that line and the closing one")
    starts_as_json = first in ("[", "{") or first.startswith(('{"', '[{"', '{ "'))
    if is_sheet_name(path):
        if starts_as_json:
            raise InputError(f"{path} holds JSON, not a table with a header; rename it to {path.stem}.jsonl")
    elif path.suffix.lower() in _JSON_SUFFIXES or starts_as_json or is_json(first) or not fields_of(*schemas).options:
        kinds = {option.get("type", "array") for schema in schemas for option in options_of(schema)}
        is_no_table = kinds == {"object"} and "{" not in first and first not in ("[", "[]")
        return JsonTable(path, fields_of(*schemas), may_be_list="array" in kinds or is_no_table)
    return Sheet(path, schemas, key, decimal, synonyms)
