"""Markers that say which producer a parameter means."""

from dataclasses import dataclass
from typing import Any

from quoral.flow.steps import Step, is_step

START = Step("START")
"""The execution's input, as the producer in `From(START)`."""


@dataclass(frozen=True, eq=False)
class From:
    """In `Annotated[T, From(step)]`: bind the `T` that `step` gave, whatever came after it."""

    step: Any

    def __post_init__(self) -> None:
        if not is_step(self.step):
            raise TypeError(f"From takes a step or START, not {self.step!r}")
