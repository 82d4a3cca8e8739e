"""What `tune` found."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from quoral.tuning.answers import Unit
from quoral.tuning.panels import Panel

Role = Literal["reference", "rule", "single", "frontier", "recommended"]

FEWEST_QUESTIONS = 30
"""Fewer cannot show that one panel is as good as another."""


class Score(Struct, frozen=True, kw_only=True):
    """The means for a question, on questions that had no part in choosing the panel."""

    name: str
    role: Role
    rule: str
    """The option of `.join_vote` that sets the threshold."""
    panel: Panel
    """Calls, cost and latency are its own. If it was chosen, accuracy and loss are those of the choice, made again
    without each fold."""
    calls: float
    cost: float
    latency: float | None
    decided: float
    """The percentage of questions that get an answer."""
    accuracy: float
    """In percent; agreement with the reference, without labels. Without `or_plurality`, of the decided questions."""
    interval: tuple[float, float]
    """The accuracy's 95% interval."""
    loss: float
    """Points of accuracy below the reference."""
    margin: float | None
    """Half the width of the loss's 95% interval."""


class Tuning(Struct, frozen=True, kw_only=True):
    """The recommended panel, and the figures behind it."""

    questions: int
    width: int
    """The answers to a question that a panel could use."""
    draws: int
    has_gold: bool
    cost_unit: Unit
    latency_unit: Unit | None
    scores: tuple[Score, ...]
    """The reference first: the best single step's full vote, or without labels the full panel."""
    panel: Panel | None
    """`None` if the labels cannot support `max_error`, or are only a few hard cases."""
    held_out: Score | None
    """What to expect of the recommendation on new questions."""
    scored_questions: int
    """How many questions the figures come from."""
    unmatched_labels: int = 0
    """How many labels are not an answer to any question. Every panel is wrong on those."""
    loss: float | None = None
    max_cost: float | None = None
    max_error: float | None = None
    """The goal: one of these three is set."""
    more_labels: int | None = None
    """Without a panel, about how many more labels would give one, if any number is likely to."""

    @property
    def measure(self) -> str:
        return "accuracy" if self.has_gold else "agreement"

    def to_json(self) -> dict[str, Any]:
        """What `quoral tune --json` prints."""
        data: dict[str, Any] = msgspec.to_builtins(self)
        for entry, source in zip(
            [data, data["held_out"], *data["scores"]], [self, self.held_out, *self.scores], strict=True
        ):
            if source and source.panel:
                entry["panel"] = source.panel.to_json()
        return {**data, "recommended": self.panel and self.panel.join_line}
