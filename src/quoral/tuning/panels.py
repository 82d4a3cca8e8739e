"""A panel: the branches of a vote, with its threshold and weights."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from quoral.core.joins import JoinVote
from quoral.rules.thresholds import Scale

Threshold = Literal["agree", "lead", "confidence"]
UNNAMED = "step"
"""What the step of a single list of answers is called."""


class Panel(Struct, frozen=True):
    """The steps to list in `.parallel(...)`, by name and in order, and the options of `.join_vote(...)`."""

    branches: tuple[str, ...]
    threshold: tuple[Threshold, float] | None
    """Without one, a majority wins."""
    weights: tuple[tuple[str, float], ...] = ()
    or_plurality: bool = True

    @property
    def join_vote(self) -> dict[str, Any]:
        """The keyword arguments of `.join_vote`."""
        name, value = self.threshold or ("agree", len(self.branches) // 2 + 1)
        options = {name: value, "weights": dict(self.weights), "or_plurality": self.or_plurality}
        return {option: given for option, given in options.items() if given}

    @property
    def join(self) -> JoinVote:
        options: dict[str, Any] = {**self.join_vote, "weights": self.weights}
        return JoinVote(launch="as_needed", **options)

    @property
    def is_one_call(self) -> bool:
        """Whether the first answer always wins."""
        scale = Scale(self.join, self.branches)
        return scale.is_met(scale.weights[0], 0)

    @property
    def rule(self) -> str:
        """The threshold, as it is written."""
        return "{}={:g}".format(*self.threshold) if self.threshold else ""

    @property
    def join_line(self) -> str:
        """The code of the join."""
        variables = _variables(self.branches)
        weights = ", ".join(f"{variables[step]}: {weight:g}" for step, weight in self.weights)
        options = self.rule, weights and f"weights={{{weights}}}", "or_plurality=True" * self.or_plurality
        return f".join_vote({', '.join(filter(None, options))})"

    @property
    def parallel_line(self) -> str:
        """The code of the launch, with a variable for each step."""
        variables = _variables(self.branches)
        runs = [(variables[step], len(list(run))) for step, run in groupby(self.branches)]
        return f".parallel({', '.join(name if count == 1 else f'{name}.times({count})' for name, count in runs)})"

    def to_json(self) -> dict[str, Any]:
        """The step name of each branch and the options of `join_vote`, as a dict that `json.dumps` accepts."""
        return {"branches": [step or UNNAMED for step in self.branches], "join_vote": self.join_vote}

    def __str__(self) -> str:
        counts = Counter(step or UNNAMED for step in self.branches)
        steps = " + ".join(step if count == 1 else f"{step} x{count}" for step, count in counts.items())
        if len(self.branches) == 1:
            return f"one call of {steps}"
        if self == full_vote(self.branches):
            return f"vote of {steps}"
        return f"{steps}, {self.rule or 'majority'}{', weighted' * bool(self.weights)}"


def full_vote(branches: Iterable[str]) -> Panel:
    """The plurality of all these branches."""
    listed = tuple(branches)
    return Panel(listed, ("agree", len(listed)))


def _variables(steps: Iterable[str]) -> dict[str, str]:
    """A different Python name for each step."""
    variables: dict[str, str] = {}
    for step in dict.fromkeys(steps):
        name = step if step.isidentifier() else re.sub(r"\W+", "_", step, flags=re.ASCII).strip("_") or UNNAMED
        name = f"step_{name}" if name[0].isdigit() else name
        while keyword.iskeyword(name) or name in variables.values():
            name += "_"
        variables[step] = name
    return variables
