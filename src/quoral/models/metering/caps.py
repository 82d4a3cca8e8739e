"""Choosing what a request reserves under a budget, and its output cap. Nothing here does I/O.

A cap that is too low cuts an answer, which is then paid for twice. One that is too high keeps other calls waiting,
because the whole cap is reserved. So the calls that are about to be sent divide between them the part of the budget
that may be reserved, and each gets at least a floor. The floor is high while nothing is known of a step's answers, and
falls towards a multiple of the longest one as they arrive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from quoral.core.money import Amount, Limit
from quoral.core.providers import MILLION, Price

OPEN_PART = Decimal("0.5")
"""Of what a budget has left, the most that is reserved at once for caps that Quoral chose. A crash costs no more."""
FIRST_OPEN_PART = Decimal("0.9")
"""For the first answers of a few calls, which could not all be given their share and run side by side in less."""
SMALLEST_CAP = 16
"""OpenAI's Responses API refuses a lower one."""
LEAST_FIRST_CAP = 256
LEAST_LEARNED_CAP = 512
FIRST_CAP = 16_384
LARGEST_CAP = 128_000
LARGEST_CAP_WITH_FALLBACKS = 8_192
"""A model that refused a larger one would be passed over for the next, unseen."""
THINKING_FACTOR = 4
HEADROOM = 4
"""A cap is at least this many times the longest answer so far."""
GROWTH = 8
"""An answer that was cut is asked for again with at least this many times the room."""
FIRST_SHARES = 16
"""However many calls there are, one whose answer is of unknown length may reserve this fraction of what is left."""
MOST_SHARES = 200
"""With this fraction each, 100 open calls fill `OPEN_PART`."""
MOST_SHARES_IF_CHARGED_WHOLE = 2_000


@dataclass(slots=True)
class Answers:
    """What one step has had from one model."""

    count: int = 0
    longest: int = 0

    def add(self, output_tokens: int) -> None:
        self.count += 1
        self.longest = max(self.longest, output_tokens)


@dataclass(slots=True)
class Headroom:
    """One budget, as this process last saw it."""

    left: Limit
    held: Amount = field(default_factory=Amount)
    """What open calls have reserved of `left`."""
    asking: int = 0
    """How many calls are about to reserve."""


@dataclass(slots=True, kw_only=True)
class Bid:
    """What one attempt reserves. `fit` sets `input_tokens`, `cap` and `open_part`."""

    model: str
    price_at: Callable[[int], Price | None]
    answers: Answers
    most_input: int
    close_input: Callable[[], int]
    own_cap: int | None
    ceiling: int | None = None
    """The most output that the model accepts."""
    largest: int = LARGEST_CAP
    """The most to ask for until an answer needs more."""
    cut_at: int = 0
    """The cap that cut the answer of an earlier attempt."""
    thinks: bool = False
    thinking_budget: int = 0
    is_racing: bool = False
    is_charged_whole: bool = False
    """Whether the whole cap is charged if the call is cancelled."""
    counts_towards_rate: bool = False
    remark: str = ""
    """For an error: why the bid is as large as it is."""
    input_tokens: int = 0
    cap: int | None = None
    open_part: Decimal = Decimal(1)
    """The part of what is left that may be reserved, with this bid, while other calls are open."""

    @property
    def price(self) -> Price | None:
        return self.price_at(self.input_tokens)

    @property
    def amount(self) -> Amount:
        output, price = self.cap or 0, self.price
        usd = price.most(self.input_tokens, output) if price else Decimal(0)
        return Amount(usd, self.input_tokens + output, 1)

    @property
    def least_cap(self) -> int:
        """A lower cap would be refused by the provider, or would cut the answer where it was cut before."""
        least = max(SMALLEST_CAP, self.cut_at + 1, self.thinking_budget + 1)
        return min(least, self.own_cap or self.ceiling or least)

    def fit(self, budgets: Sequence[Headroom]) -> bool:
        """Size the bid, and give whether it fits in what is left."""
        lefts = [budget.left for budget in budgets]
        self.input_tokens = self.most_input
        if not all(self._is_small_in(left) for left in lefts):
            self.input_tokens = self.close_input()
        affordable = min((self._output_within(left) for left in lefts), default=float("inf"))
        if affordable == float("inf"):
            self.cap = self.own_cap
            return True
        wanted = self.own_cap or self._chosen_cap(budgets)
        self.cap = max(int(min(wanted, affordable)), self.least_cap)
        return self.cap <= affordable

    def _chosen_cap(self, budgets: Sequence[Headroom]) -> int:
        answers, factor = self.answers, THINKING_FACTOR if self.thinks else 1
        first = min(FIRST_CAP * factor, *(self._share(budget.left, 1 / FIRST_SHARES) for budget in budgets))
        self.open_part = OPEN_PART
        calls = max(budget.asking + budget.held.calls for budget in budgets)
        if not answers.count and calls < FIRST_SHARES and not (self.is_charged_whole and self.is_racing):
            # If every answer were longer than this even share, the budget would be too small whatever the caps.
            even = float(FIRST_OPEN_PART) / max(calls, 3 if self.is_racing else 2)
            first = max(first, min(FIRST_CAP, *(self._share(budget.left, even) for budget in budgets)))
            if self.input_tokens == self.most_input:
                self.open_part = FIRST_OPEN_PART
        if answers.count:
            floor = max(first / (1 + answers.count), HEADROOM * answers.longest, LEAST_LEARNED_CAP * factor)
        else:
            floor = max(first, LEAST_FIRST_CAP * factor)
        spare = 0 if self.counts_towards_rate else min(self._spare(budget) for budget in budgets)
        cap = max(
            min(max(floor, spare), self.largest),
            min(floor, answers.longest * 2),
            GROWTH * self.cut_at,
            self.thinking_budget + min(floor / factor, self.largest),
        )
        return int(min(cap, self.ceiling or cap))

    def _spare(self, budget: Headroom) -> float:
        """The cap that this budget can give without keeping other calls waiting."""
        left, held = budget.left, budget.held
        if self.is_charged_whole and (self.is_racing or self.answers.count):
            return self._share(left, 1 / MOST_SHARES_IF_CHARGED_WHOLE)
        free = Limit(
            None if left.usd is None else left.usd * OPEN_PART - held.usd,
            None if left.tokens is None else int(left.tokens * OPEN_PART) - held.tokens,
        )
        # Some is kept for calls that come later, and more in a race, where they must not wait.
        shares = max(budget.asking + 0.5, FIRST_SHARES * float(OPEN_PART) if self.is_racing else 0)
        return max(self._share(free, 1 / shares), self._share(left, 1 / MOST_SHARES))

    def _is_small_in(self, left: Limit) -> bool:
        """Whether the input can be reserved at its very most without crowding out other calls."""
        # Until an answer has tested the close estimate, safety comes before running side by side.
        shares = min(FIRST_SHARES * self.answers.count, MOST_SHARES) or 2
        return self._output_within(left, 1 / shares) >= 0

    def _share(self, limit: Limit, part: float) -> float:
        """The cap with which the bid takes `part` of `limit`. A long input takes at most half of that room away."""
        return max(self._output_within(limit, part), self._output_within(limit, part / 2, with_input=False))

    def _output_within(self, limit: Limit, part: float = 1, *, with_input: bool = True) -> float:
        """The most output that fits in `part` of `limit`, which is negative if the input alone does not."""
        most, price, used = float("inf"), self.price, self.input_tokens if with_input else 0
        if limit.tokens is not None:
            most = int(limit.tokens * part) - used
        if limit.usd is not None and price:
            rest = limit.usd * Decimal(part) - price.most(used, 0)
            if rest < 0:
                return -1
            if price.output:
                most = min(most, int(rest * MILLION / price.output))
        return most
