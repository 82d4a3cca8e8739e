"""The most tokens that a text takes, without loading a tokenizer.

A token is at least one byte, so the bytes of a text bound its tokens. Digits, code, base64, emoji and rare characters
are counted so. Only ordinary writing counts for less, by what every tokenizer in use has learned of it.
"""

import re
from collections import Counter
from contextlib import suppress

_WORD = re.compile(r" [A-Za-z][a-z]*(?![^\W_])")
_COMMON_WORDS = frozenset(
    f" {word}"
    for group in (
        "the and that this with from for but not are was were been have has had will would can all any one more",
        "you your they their them she her his him its our who what when which there about into than then also",
    )
    for word in group.split()
) | {" of", " to", " in", " is", " it", " on", " as", " at", " be", " by", " or", " an", " we", " he", " if"}
"""Each is one token."""
_SHARED_TOKEN = re.compile(r"[ a-ik-pr-wy][a-ik-pr-wy]{1,2}")
"""Two common letters in a row never stay two tokens, so a word saves a token for each match."""
_NON_ASCII = re.compile(r"[^\x00-\x7f]{1,16}")
_COMMON_CHARACTERS = ("gb2312", "cp1251", "cp1252", "shift_jis", "iso2022_kr", "cp1253", "cp1255", "cp1256", "cp874")
"""National character sets, which hold what a language uses often."""
_SAVED_PART = 5
"""A passage in such characters takes at most four tokens for five bytes."""


def most_tokens(data: bytes) -> int:
    """For English prose, this is about three times what common tokenizers make of it."""
    text = data.decode(errors="replace")
    in_words = sum(_saved_in(word) * count for word, count in Counter(_WORD.findall(text)).items())
    common = sum(_common_bytes(passage) * count for passage, count in Counter(_NON_ASCII.findall(text)).items())
    return len(data) - in_words - common // _SAVED_PART


def _saved_in(word: str) -> int:
    return len(word) - 1 if word in _COMMON_WORDS else len(_SHARED_TOKEN.findall(word))


def _common_bytes(passage: str) -> int:
    """Its size in UTF-8 if all of its characters are common, and otherwise 0."""
    for characters in _COMMON_CHARACTERS:
        with suppress(UnicodeEncodeError):
            passage.encode(characters)
            return len(passage.encode())
    return 0
