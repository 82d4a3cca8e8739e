"""Finds the JSON answer in a reply that also has prose.

A model that declines may show an example of the answer, and what its words mean cannot be known here. But it takes two
clauses to decline and to show an example, and one to hand over an answer. So JSON is read beside one short clause,
and beside English with no word of refusal or doubt. Anything else is sent back to the model. Clauses are told by
punctuation, of any script.
"""

import re
import unicodedata
from typing import Any

from msgspec import DecodeError, Raw, json

read_object = json.Decoder(dict[str, Raw]).decode

_FENCE = re.compile(r"```\w*")
_OPENER = re.compile(r"\A(?:\w+!|[A-Z][a-z]+,(?= ))")
"""As in "Sure!"."""
_DASH = re.compile(r"\s-+\s|[\n\u2013\u2014(\uff08]")
_CLAUSE_MARKS = re.compile(r"FULL STOP|COMMA|COLON|QUESTION|EXCLAMATION|DANDA|ELLIPSIS")
"""Found in the Unicode names of the marks that end a clause."""
_MAX_CLAUSE_CHARS = 72
_ENGLISH = re.compile(r"(?i)\b(?:the|here|this|that|your?|below|following|with)\b")
_DOUBT = re.compile(
    r"(?i)n\Wt\b|\be\.g\.|\b(?:not?|never|cannot|without|would|could|might|if(?! you (?:need|have any|want))|once|"
    r"but|like|please|such|formats?|(?:unable|impossib|declin|refus|sorry|apolog|unfortun|lack|missing|instead|"
    r"example|sample|template|placeholder|dummy|illustrat|hypothetic|schema)\w*)\b"
)
_STRING = re.compile(r'"((?:[^"\\]|\\.)*+)"(\s*+:)?')
"""A JSON string, with the colon that makes it a key."""
_FILLED = re.compile(r"[1-9]|true|false")


def find_json(text: str, schema: dict[str, Any]) -> str | None:
    """The one JSON object that `text` gives as its answer, if there is one."""
    start, end = text.find("{"), text.rfind("}") + 1
    before, block, after = text[:start], text[start:end], text[end:]
    if start < 0 or not is_json_object(block):
        pieces = _FENCE.split(text, 3)
        if len(pieces) != 3 or not is_json_object(pieces[1]):
            return None
        before, block, after = pieces
    before, after = (_FENCE.sub("", side).strip().strip("`").strip() for side in (before, after))
    if not before and not after:
        return block.strip()
    is_one_clause = _signs_off(after) if not before else _introduces(before) and after in ("", ".")
    if not is_one_clause and not _is_plain_english(before, after):
        return None
    fields = schema.get("properties")
    is_of_schema = not fields or not fields.keys().isdisjoint(read_object(block))
    return block.strip() if is_of_schema and not _is_template(block) else None


def is_json_object(text: str) -> bool:
    try:
        read_object(text)
    except (DecodeError, RecursionError, UnicodeError):
        return False
    return True


def _introduces(prose: str) -> bool:
    clause = _OPENER.sub("", prose.strip("*")).strip()
    return not clause or (clause[-1] in ":\uff1a" and clause[-2:] != '":' and _is_one_clause(clause[:-1]))


def _signs_off(prose: str) -> bool:
    goes_on = prose[0].islower()
    return not goes_on and (prose[0].isalpha() or prose == ".") and _is_one_clause(prose[:-1])


def _is_plain_english(before: str, after: str) -> bool:
    """Whether whole English sentences stand around the JSON, and none casts doubt on it."""
    before, after = _OPENER.sub("", before.strip("*")), after.removeprefix(".").lstrip()
    is_set_apart = before[-1:] in ".!:" and not before.endswith('":') and (not after or after[0].isupper())
    return is_set_apart and all(_ENGLISH.search(side) and not _DOUBT.search(side) for side in (before, after) if side)


def _is_one_clause(words: str) -> bool:
    if len(words) > _MAX_CLAUSE_CHARS or _DASH.search(words):
        return False
    marks = (unicodedata.name(mark) for mark in words if unicodedata.category(mark) == "Po")
    return not any(map(_CLAUSE_MARKS.search, marks))


def _is_template(block: str) -> bool:
    """Whether it holds only zeros, nulls and empty text."""
    values = _STRING.sub(lambda found: "" if found[2] or not found[1] else "1", block)
    return not _FILLED.search(values)
