"""Finding an output cap that a server accepts, from its refusals. A refusal is free, and a cut answer is not.

Servers word their refusals in many ways, so a refusal of a cap that Quoral chose leads to a lower one, unless it
blames the content or the model has answered a request as large. A number in the message is only a shortcut.
"""

import re

from quoral.models.exchange import Fault

USUAL_CAP = 4_096
"""Nearly every model accepts this much."""
_GUESSES = (32_768, 16_384, 8_192, USUAL_CAP, 1_024, 256)
# Few programs meet these errors, so the patterns are compiled at their first use.
_CAP = r"max_?(?:completion_|output_?|new_)?tokens"
_NAMES_CAP = rf"(?i){_CAP}|maximum tokens|output tokens|completion tokens"
_PER_MINUTE = r"(?i)tokens per min|\bTPM\b|token rate limit"
_WINDOW = r"(?:context (?:length|window|size|limit)(?: is| of)?(?: only)?|max_model_len=|must be <=|\+ \d+ >) ?\(?(\d+)"
_INPUT = (  # vLLM's "at least" is worked out from the cap, and says nothing about the prompt.
    r"(?<!at least )\b(\d+) (?:input tokens|in (?:the|your) (?:messages|prompt)"
    r"|tokens from the input|of text input|\+ \d)"
)
_LIMIT = (
    r"(?:at most|less than or equal to|<=|\d >|limit of|only afford|\[1,|range is from 1 \(inclusive\) to) `?(\d+)"
    r"`?( \(exclusive\))?"
)
_CONTENT = r"(?i)\bflagged\b|content[ _](?:filter|policy|management policy|moderation)"
_WRONG_FIELD = r"(?i)unsupported|not supported|unrecognized|unknown|not permitted|extra_forbidden"
_FIELD = r"max_(?:completion_)?tokens"


class OutputLimits:
    """What is known of one model."""

    def __init__(self, limit: int | None, window: int | None, *, counts_cap: bool = False) -> None:
        self.counts_cap = counts_cap
        """Whether the cap counts towards the provider's tokens per minute."""
        self.stated_window: int | None = None
        """The context window, once the server has said that it enforces one."""
        self._window = window
        self._limit = limit
        self._guess: int | None = None
        self._accepted_cap = self._accepted_total = 0

    def ceiling(self, input_tokens: int) -> int | None:
        """The most output that the model can give after this much input, as far as is known."""
        window = self.stated_window or self._window
        # An estimate of the input may be far too high, and only the server can say that a request does not fit.
        room = window and max(window - input_tokens, min(window // 16, USUAL_CAP))
        return min(filter(None, (room, self._limit, self._guess)), default=None)

    def has_accepted(self, input_tokens: int, cap: int) -> bool:
        """Whether the model's answers show that both its output limit and its context window hold this much."""
        return cap <= self._accepted_cap and input_tokens + cap <= self._accepted_total

    def note_accepted(self, input_tokens: int, cap: int) -> None:
        self._accepted_cap = max(self._accepted_cap, cap)
        self._accepted_total = max(self._accepted_total, input_tokens + cap)

    def note_cap_counts(self) -> None:
        self.counts_cap = True

    def note_window(self, tokens: int) -> None:
        self.stated_window = tokens

    def note_limit(self, cap: int | None) -> None:
        """Remember the output limit that the server stated."""
        self._limit = cap

    def note_guess(self, cap: int | None) -> None:
        """Remember a cap that the server accepted, after it refused a higher one without stating its limit."""
        self._guess = cap

    def forget_guess(self) -> None:
        """For when an answer was cut, since the model may accept more."""
        self._guess = None


class CapSearch:
    """The caps that one request tries."""

    def __init__(self, limits: OutputLimits) -> None:
        self.ceiling: int | None = None
        """What the last refusal leaves."""
        self._limits = limits
        self._is_stated = self._is_lasting = False

    def lowers(self, fault: Fault, cap: int, *, is_last_resort: bool = False, is_known_to_fit: bool = False) -> bool:
        """Whether `fault` may be a refusal of `cap`, and there is a lower `ceiling` to try."""
        said, limits = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(fault)), self._limits
        is_per_minute, names_cap = re.search(_PER_MINUTE, said), re.search(_NAMES_CAP, said)
        if is_per_minute:
            limits.note_cap_counts()
        is_unexplained = is_bad_request(fault) or (is_last_resort and fault.status == 500)
        is_suspect = fault.kind == "overflow" or (is_unexplained and (is_per_minute or not is_known_to_fit))
        if fault.is_billed or not (is_suspect or (names_cap and fault.kind != "throttled")):
            return False
        stated = 0
        if window := re.search(_WINDOW, said):
            limits.note_window(int(window[1]))
            if (used := re.search(_INPUT, said)) and (stated := int(window[1]) - int(used[1])) <= 0:
                return False
        elif names_cap and (limit := re.search(_LIMIT, said)):
            stated = int(limit[1]) - bool(limit[2])
        # A stated limit is not used twice in a row: each refusal could state one that is only a token lower.
        self._is_stated = 0 < stated < cap and not self._is_stated
        self._is_lasting = fault.kind in ("rejected", "transient") and not (window or is_per_minute)
        self.ceiling = stated if self._is_stated else next((guess for guess in _GUESSES if guess < cap), None)
        return self.ceiling is not None

    def note_answer(self) -> None:
        """Remember a limit that is the model's own, and does not depend on the prompt or the account's credit."""
        if self._is_lasting and self._is_stated:
            self._limits.note_limit(self.ceiling)
        elif self._is_lasting and (self.ceiling or 0) >= USUAL_CAP:
            self._limits.note_guess(self.ceiling)


def is_bad_request(fault: Fault) -> bool:
    """Whether the server may have refused the form of the request, as opposed to what it says."""
    return fault.kind == "rejected" and fault.status in (400, 422) and not re.search(_CONTENT, str(fault))


def other_field(fault: Fault) -> str | None:
    """The name that the server wants for the cap, if `fault` refuses the one that was used."""
    said = str(fault)
    if fault.kind != "rejected" or not re.search(_WRONG_FIELD, said) or not (refused := re.search(_FIELD, said)):
        return None
    return "max_completion_tokens" if refused[0] == "max_tokens" else "max_tokens"
