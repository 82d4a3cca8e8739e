"""The votes of one launch: who voted for what, and which side won. Keys are told apart by their JSON."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct, json

from quoral.core.statuses import BranchVerdict
from quoral.journal.events import BranchEnded, JoinDecided
from quoral.results.render.wording import distinct_labels

_ABSTENTION = "null"
_LABEL_CHARS = 40


class TallyRow(Struct, frozen=True):
    text: str
    """The whole key."""
    label: str
    votes: int
    weight: float
    has_won: bool


class Ballots:
    def __init__(self, ends: Iterable[BranchEnded], decided: JoinDecided | None) -> None:
        stored = [(bytes(end.key), end.verdict) for end in ends]
        self._keys = {data: _normalise(data) for data in {data for data, _ in stored}}
        votes = Counter(self._keys[data] for data, verdict in stored if verdict is BranchVerdict.COUNTED)
        self.abstentions = votes.pop(_ABSTENTION, 0)
        weights: dict[str, float] = dict(votes.most_common())  # The journal holds weights only in the decision.
        if decided is not None:
            weights = {_normalise(key): weight for key, weight in decided.tally}
        self._winner = next(iter(weights), None) if decided is not None and decided.is_reached else None
        texts = _texts_of({*weights, *self._keys.values()} - {_ABSTENTION})
        self._labels = dict(zip(texts, distinct_labels(list(texts.values()), _LABEL_CHARS), strict=True))
        self.rows = [
            TallyRow(texts[key], self._labels[key], votes[key], weight, key == self._winner)
            for key, weight in weights.items()
        ]
        """The winner first, then the heaviest."""

    def side_of(self, counted: BranchEnded) -> str:
        """`won`, `dissented` or `abstained`; `voted` if no key has won."""
        if (key := self._keys[bytes(counted.key)]) == _ABSTENTION:
            return "abstained"
        return "voted" if self._winner is None else "won" if key == self._winner else "dissented"

    def label_of(self, ended: BranchEnded) -> str:
        return self._labels[self._keys[bytes(ended.key)]]


def _normalise(key: bytes | str) -> str:
    """An export may have spaced and escaped the JSON differently."""
    return json.encode(json.decode(key)).decode()


def _texts_of(keys: set[str]) -> dict[str, str]:
    """A string loses its quotes, unless it would then be blank or read as another key."""
    values = {key: json.decode(key) for key in sorted(keys)}
    return {
        key: value if isinstance(value, str) and value.strip() and value not in keys else key
        for key, value in values.items()
    }
