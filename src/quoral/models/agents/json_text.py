"""Finds the JSON answer in a reply that also has prose.

A model that declines may show an example of the answer. So JSON is never read beside a negation, or a word for a
refusal or an example. Those words are known for a few languages only, and least is taken on trust where they may be
missed: JSON is read beside one short clause in any language, beside one English sentence, and beside longer English
with no word of doubt. Anything else is sent back to the model. Clauses are told by punctuation, of any script.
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
_ENGLISH = re.compile(r"(?i)\b(?:the|here|this|that|your?|below|following|with|any|found|have)\b")
_HEADING = re.compile(r"\A#{1,6} .*+\s*+")
_SIGN_OFF = re.compile(r"(?:(?:Please l|L)et me know|Feel free to|(?:I h|H)ope (?:this|that|it) helps)[^.!?\n]*+[.!]?")
_SENTENCE = re.compile(r"[A-Z](?:[^.!?:\n]|\.(?=\d))*+[.!]")
_DECLINES = re.compile(
    r"(?i)\b(?:can ?not|(?:can|couldn|won)\Wt|could not|can only|unable|not able|(?:do not|don\Wt) have|"
    r"impossible|declin(?:e|ing) to|refus(?:e|ing) to|sorry|apologi[sz]e|once you|expected format|made up|"
    r"here is the (?:format|schema|structure|shape)|missing,? so|"
    r"(?:would|might|should|could) look|(?:format|reply|response) would|"
    r"example|sample|template|placeholder|dummy|illustration|illustrative|hypothetical|"
    r"ne peux|no puedo|não posso|non posso|kann ich nicht|не могу|"
    r"exempl[eo]|ejemplo|esempio|beispiel|voorbeeld|przykład|(?:на)?пример)\b"
    r"|\be\.g\.|无法|示例|例如|できません|例えば|예시|مثال|उदाहरण"
)
_NEGATION = re.compile(r"(?i)n\Wt\b|\b(?:not?|never|without)\b")
_DOUBT = re.compile(
    r"(?i)\b(?:would|could|might|if|once|but|like|please|such|formats?|"
    r"(?:declin|refus|apolog|unfortun|lack|missing|instead|example|sample|template|placeholder|illustrat|schema)\w*)\b"
)
_HARMLESS = re.compile(
    r"(?i)\b(?:no|(?:can ?not|(?:could|did) not|\w+n\Wt) (?:find|see) an?y?) (?:fault|issue|problem|error|bug)s?\b"
    r"|\bno concerns?\b|\bnot bad\b"
    r"|\bJSON format\b|\bfor (?:the|this|your) (?:\w+ )?(?:sample|template)\b"
    r"|\b(?:sorry|apologi[sz]e|apologies)(?: for (?:the|my) (?:mistake|error|confusion)\b|(?=, here is the correct))"
    r"|\bsorry about that\b|\bin the (?:requested|required) format\b"
)
"""Phrases of an ordinary answer that hold one of the words above."""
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
    lead, rest = _HEADING.sub("", before), _SIGN_OFF.sub("", after).strip()
    if _has(_DECLINES, before, after) or _has(_NEGATION, before, rest):
        return None
    has_doubt = _has(_DOUBT, before, rest)
    if not (_is_brief(lead, rest) or (not has_doubt and _is_english(lead, rest))):
        return None
    fields = schema.get("properties")
    is_of_schema = not fields or not fields.keys().isdisjoint(read_object(block))
    return block.strip() if is_of_schema and not (has_doubt and _is_template(block)) else None


def is_json_object(text: str) -> bool:
    try:
        read_object(text)
    except (DecodeError, RecursionError, UnicodeError):
        return False
    return True


def _has(words: re.Pattern[str], *sides: str) -> bool:
    return any(words.search(_HARMLESS.sub("", side)) for side in sides)


def _is_brief(before: str, after: str) -> bool:
    """Whether the prose is at most one clause, or one English sentence."""
    if before and after not in ("", "."):
        return False
    prose = before or after
    if not prose or (_SENTENCE.fullmatch(prose) and _ENGLISH.search(prose)):
        return True
    return _introduces(before) if before else _signs_off(after)


def _introduces(prose: str) -> bool:
    """Whether it is a clause with a colon, or a label of one word."""
    clause = _OPENER.sub("", prose.strip("*")).strip()
    if not clause or (clause.isalpha() and clause.istitle()):
        return True
    return clause[-1] in ":\uff1a" and clause[-2:] != '":' and _is_one_clause(clause[:-1])


def _signs_off(prose: str) -> bool:
    goes_on = prose[0].islower()
    return not goes_on and (prose[0].isalpha() or prose == ".") and _is_one_clause(prose[:-1])


def _is_english(before: str, after: str) -> bool:
    """Whether whole English sentences stand around the JSON."""
    before, after = _OPENER.sub("", before.strip("*")), after.removeprefix(".").lstrip()
    is_set_apart = before[-1:] in ".!:" and not before.endswith('":') and (not after or after[0].isupper())
    return is_set_apart and all(_ENGLISH.search(side) for side in (before, after) if side)


def _is_one_clause(words: str) -> bool:
    if len(words) > _MAX_CLAUSE_CHARS or _DASH.search(words):
        return False
    marks = (unicodedata.name(mark) for mark in words if unicodedata.category(mark) == "Po")
    return not any(map(_CLAUSE_MARKS.search, marks))


def _is_template(block: str) -> bool:
    """Whether it holds only zeros, nulls and empty text."""
    values = _STRING.sub(lambda found: "" if found[2] or not found[1] else "1", block)
    return not _FILLED.search(values)
