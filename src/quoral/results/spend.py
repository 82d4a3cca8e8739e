"""What model calls used and cost. Every call ever made counts, whatever became of its branch."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property

from msgspec import Struct

from quoral.core.money import Usage
from quoral.core.paths import StepPath
from quoral.core.runtime import CallOutcome
from quoral.journal.events import CallEnded, CallStarted
from quoral.journal.index import Units
from quoral.results.render.wording import count_of, format_cost
from quoral.results.times import moment


class Call(Struct, gc=False):
    """One request to a model."""

    execution_id: str
    started: CallStarted
    ended: CallEnded | None = None

    @property
    def path(self) -> StepPath:
        return self.started.path

    @property
    def account(self) -> str:
        """The agent's name, `arbiter:<name>` or `router:<name>`."""
        return self.started.account

    @property
    def model(self) -> str:
        return self.started.model

    @property
    def outcome(self) -> CallOutcome | None:
        """`None` while it is in flight, or if its process died."""
        return None if self.ended is None else self.ended.outcome

    @property
    def usage(self) -> Usage:
        return self.started.estimate if self.ended is None else self.ended.usage

    @property
    def is_void(self) -> bool:
        """Whether it used nothing and no model answered: a 429, or a reused answer. That is not counted as a call."""
        return self.outcome != "answered" and self.ended is not None and not Units.of_call(self.ended).calls

    @property
    def usd(self) -> Decimal | None:
        """`None` when the model has no known price."""
        return Decimal(0) if self.is_void else self.usage.usd

    @property
    def is_estimated(self) -> bool:
        return self.ended is None or self.ended.usage.is_estimated

    @property
    def started_at(self) -> datetime:
        return moment(self.started.at)

    @property
    def ended_at(self) -> datetime | None:
        return None if self.ended is None else moment(self.ended.at)

    def __repr__(self) -> str:
        return f"<Call {self.account} on {self.model}, {self.outcome or 'open'}: {Spend([self])}>"


class Spend:
    """The sum of some calls, and of the spend of some children."""

    def __init__(self, calls: Sequence[Call] = (), children: Mapping[str, "Spend"] | None = None) -> None:
        """Add up `calls`, and `children`: the spend of each child by its id."""
        self._own_calls = calls
        self.by_child: Mapping[str, Spend] = children or {}
        """By the id of each direct child, with its descendants'."""
        self.calls = 0
        self.reused_calls = 0
        """The requests that `reuse=` answered. They cost nothing, and are not among `calls`."""
        self.input_tokens = 0
        """Including the cached ones."""
        self.output_tokens = 0
        self.cached_tokens = 0
        self.known_usd = Decimal(0)
        """The cost of the calls that have a price."""
        self.unpriced_calls = 0
        self.is_estimated = False
        """Whether any call was cut off, lost or is in flight, so that its usage is an estimate."""
        for call in calls:
            if call.outcome == "reused":
                self.reused_calls += 1
            elif not call.is_void:
                usage = call.usage
                self.calls += 1
                self._add(usage, usage.usd or 0, usage.usd is None, call.is_estimated)
        for child in self.by_child.values():
            self.calls += child.calls
            self.reused_calls += child.reused_calls
            self._add(child, child.known_usd, child.unpriced_calls, child.is_estimated)

    def _add(self, used: "Usage | Spend", usd: Decimal | int, unpriced_calls: int, is_estimated: bool) -> None:
        self.input_tokens += used.input_tokens
        self.output_tokens += used.output_tokens
        self.cached_tokens += used.cached_tokens
        self.known_usd += usd
        self.unpriced_calls += unpriced_calls
        self.is_estimated |= is_estimated

    @property
    def usd(self) -> Decimal | None:
        """`None` when any call went to a model with no known price."""
        return None if self.unpriced_calls else self.known_usd

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def held_usd(self) -> Decimal:
        """What budgets were charged beyond `usd`, for calls whose real cost is unknown."""
        usages = (call.usage for call in self.by_call)
        return sum((max(used.most.usd - (used.usd or 0), Decimal(0)) for used in usages if used.most), Decimal(0))

    @cached_property
    def by_call(self) -> list[Call]:
        """Every request, void ones and children's too, in the order in which they started."""
        tree = [self]
        for spend in tree:
            tree += spend.by_child.values()
        return sorted((call for spend in tree for call in spend._own_calls), key=lambda call: call.started.at)

    @cached_property
    def by_account(self) -> dict[str, "Spend"]:
        """By agent, `arbiter:<name>` and `router:<name>`."""
        return self._split(lambda call: call.account)

    @cached_property
    def by_model(self) -> dict[str, "Spend"]:
        return self._split(lambda call: call.model)

    def since(self, time: float) -> "Spend":
        """Only the calls that started at or after `time`, in seconds since the epoch."""
        return Spend([call for call in self.by_call if call.started.at >= time])

    def _split(self, key: Callable[[Call], str]) -> dict[str, "Spend"]:
        groups: dict[str, list[Call]] = {}
        for call in self.by_call:
            groups.setdefault(key(call), []).append(call)
        return {name: Spend(calls) for name, calls in groups.items()}

    @property
    def cost(self) -> str:
        """The money, for people."""
        return format_cost(self.known_usd, is_estimated=self.is_estimated, has_unpriced=self.unpriced_calls > 0)

    def __str__(self) -> str:
        reused = f", {self.reused_calls:,} reused" if self.reused_calls else ""
        if not self.calls:
            return f"no model calls{reused}"
        text = f"{self.cost}, {count_of(self.tokens, 'token')}, {count_of(self.calls, 'call')}{reused}"
        if self.is_estimated and (held := self.held_usd) >= Decimal("0.01"):
            text += f" (the budget holds ${held:.2f} more for calls that were cut off)"
        return text

    def __repr__(self) -> str:
        return f"<Spend {self}>"
