"""What a server's refusals say about the largest output cap, the cap's name and streaming."""

import re

from quoral.models.metering.retries import Fault

USUAL_CAP = 4_096
"""Nearly every model accepts this much."""
_CAP = r"max_?(?:completion_|output_?|new_)?tokens"
_NAMES_CAP = re.compile(rf"{_CAP}|maximum tokens|output tokens|completion tokens", re.IGNORECASE)
_PER_MINUTE = re.compile(r"tokens per min|\bTPM\b|token rate limit", re.IGNORECASE)
_WINDOW = re.compile(
    r"(?:context (?:length|window|size|limit)(?: is| of)?(?: only)?|max_model_len=|must be <=|\+ \d+ >) ?\(?(\d+)"
)
_INPUT = re.compile(r"(\d+) (?:input tokens|in the messages|tokens from the input|`inputs` tokens|of text input|\+ \d)")
_LIMIT = re.compile(
    r"(?:at most|less than or equal to|<=|\d >|limit of|only afford|\[1,|range is from 1 \(inclusive\) to) `?(\d+)"
    r"`?( \(exclusive\))?"
)
_WRONG_FIELD = re.compile(
    r"unsupported|not supported|unrecognized|unknown|not permitted|extra_forbidden", re.IGNORECASE
)
_FIELD = re.compile(r"max_(?:completion_)?tokens")

_NO_STREAM = re.compile(r"verified to stream|treaming is not supported|not support streaming|'stream' does not")


class OutputLimits:
    """What is known of one model."""

    def __init__(self, limit: int | None, window: int | None, *, counts_cap: bool) -> None:
        self.counts_cap = counts_cap
        """Whether the cap counts towards the provider's tokens per minute."""
        self._limit = limit
        self._window = window

    def ceiling(self, input_tokens: int) -> int | None:
        """The most output that the model can give after this much input, as far as is known."""
        if self._window is None:
            return self._limit
        # An estimate of the input may be far too high, and only the server can say that a request does not fit.
        room = max(self._window - input_tokens, min(self._window // 16, USUAL_CAP))
        return min(room, self._limit or room)

    def learn(self, fault: Fault, cap: int) -> int | None:
        """A lower cap to try, if `fault` may be a refusal of `cap`."""
        said = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(fault))
        if fault.is_billed:
            return None
        if _PER_MINUTE.search(said):
            self.counts_cap = True
            return _guess_below(cap) if fault.kind == "overflow" else None
        if fault.kind not in ("rejected", "overflow", "barred"):
            return None
        if (window := _WINDOW.search(said)) and (used := _INPUT.search(said)):
            self._window = int(window[1])
            room = self._window - int(used[1])
            return room if 0 < room < cap else _guess_below(cap) if room > 0 else None
        if not _NAMES_CAP.search(said):
            return None
        stated = _LIMIT.search(said)
        limit = int(stated[1]) - bool(stated[2]) if stated else 0
        lower = limit if 0 < limit < cap else _guess_below(cap)
        # A guess is remembered only while it is large: the refusal may have had another cause.
        if lower == limit or (lower and lower >= USUAL_CAP and fault.kind == "rejected"):
            self._limit = lower
        return lower


def other_field(fault: Fault) -> str | None:
    """The name that the server wants for the cap, if `fault` refuses the one that was used."""
    said = str(fault)
    if fault.kind != "rejected" or not _WRONG_FIELD.search(said) or not (refused := _FIELD.search(said)):
        return None
    return "max_completion_tokens" if refused[0] == "max_tokens" else "max_tokens"


def refuses_stream(fault: Fault) -> bool:
    return fault.kind == "rejected" and _NO_STREAM.search(str(fault)) is not None


def _guess_below(cap: int) -> int | None:
    """The next power of two, which is what most limits are."""
    return 1 << (cap - 1).bit_length() - 1 if cap > USUAL_CAP // 4 else None
