"""Choosing what a request reserves under a budget, and its output cap. Nothing here does I/O.

A cap that is too low cuts an answer, which is then paid for twice. One that is too high keeps other calls waiting,
because the whole cap is reserved. So the calls that are about to be sent divide between them the part of the budget
that may be reserved. If a call's share holds all that the model can write, it is sent with no cap at all.

Each call gets at least a floor, and waits if that does not fit. The floor is high while nothing is known of a step's
answers, and falls towards a multiple of the longest one as they arrive. A call that races others or a deadline must not
wait, so its floor is lower.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from math import inf

from quoral.core.money import Amount, Limit
from quoral.core.providers import MILLION, Price
from quoral.core.runtime import CallConditions
from quoral.models.exchange import RequestTraits

OPEN_PART = 0.5
"""Of what a budget has left, the most that calls divide between them. A crash costs the budget no more."""
HURRIED_PART = 0.9
"""The most that is reserved so that a race, or a handful of first calls, can run side by side."""
CHARGED_WHOLE_PART = 0.1
"""Replaces `OPEN_PART` where an interruption costs the budget every open cap."""
SMALLEST_CAP = 16
"""OpenAI's Responses API refuses a lower one."""
LEAST_FIRST_CAP = 256
LEAST_LEARNED_CAP = 512
LEAST_THINKING_CAP = 4_096
STEADY_CAP = 8_192
"""The floor stays here, however short the answers, while the budget lets eight such calls be open."""
FIRST_CAP = 16_384
LARGEST_CAP = 128_000
THINKING_FACTOR = 4
HEADROOM = 4
"""A cap is at least this many times the longest answer so far."""
GROWTH = 8
"""An answer that was cut is asked for again with at least this many times the room."""
FIRST_SHARES = 16
"""However many calls there are, one whose answer is of unknown length may reserve this fraction of what is left."""
MOST_SHARES = 200
"""With this fraction each, 100 open calls fill `OPEN_PART`."""
LOSER_SHARES = 2_000
"""For a call that may lose a race, and then costs the budget its whole cap."""
SHORT_ANSWER_TOKENS = 512
TOOL_FEE = Decimal("0.05")
"""More than providers charge for one use of a built-in tool."""


@dataclass(slots=True)
class AnswerSizes:
    """The output tokens of the answers that one step has had from one model."""

    count: int = 0
    longest: int = 0
    shortest: int = 0
    has_lost: bool = False
    """Whether one was cancelled, and cost the budget its whole cap."""
    short_in_a_row: int = 0
    """How many short answers there have been since a long one, or a cancelled call."""
    most_hidden: int = 0
    """The most tokens of one answer that its stream did not show."""

    def note_cancelled(self) -> None:
        self.short_in_a_row = 0

    def note_hidden(self, tokens: int) -> None:
        self.most_hidden = max(self.most_hidden, tokens)

    def add(self, output_tokens: int, *, is_lost: bool = False) -> None:
        self.short_in_a_row = 0 if is_lost or output_tokens > SHORT_ANSWER_TOKENS else self.short_in_a_row + 1
        self.has_lost |= is_lost
        self.shortest = min(self.shortest, output_tokens) if self.count else output_tokens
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
class Reservation:
    """What one attempt reserves. `fit` sets the fields from `input_tokens` on."""

    model: str
    price_at: Callable[[int], Price | None]
    answers: AnswerSizes
    traits: RequestTraits
    conditions: CallConditions
    most_input: int = 0
    estimated_input: Callable[[], int]
    ceiling: int | None = None
    """The largest cap that the model accepts."""
    longest_output: int | None = None
    """The most that the model writes when it is sent no cap."""
    largest: int = LARGEST_CAP
    """The most to ask for until an answer needs more."""
    cut_at: int = 0
    """The cap that cut the answer of an earlier attempt."""
    is_charged_whole: bool
    """Whether the budget is charged the whole cap if the call is cancelled."""
    counts_towards_rate: bool
    candidate_count: int = 1
    """Each member of a `FallbackModel` may give an answer that is billed and passed over."""
    remark: str = ""
    """For an error: why the reservation is as large as it is."""
    input_tokens: int = 0
    output_tokens: int = 0
    cap: int | None = None
    """What the request is sent with."""
    open_part: float = 1
    """The part of what is left that may be reserved, with this call, while others are open."""

    @property
    def amount(self) -> Amount:
        return self.amount_for(self.input_tokens, self.output_tokens)

    def amount_for(self, input_tokens: int, output_tokens: int) -> Amount:
        """The most that the attempt costs if it uses so many tokens."""
        times = self.candidate_count
        return Amount(self._cost(input_tokens, output_tokens) * times, (input_tokens + output_tokens) * times, 1)

    def fit(self, budgets: Sequence[Headroom]) -> bool:
        """Size the reservation, and give whether it fits in what is left."""
        lefts, own_cap = [budget.left for budget in budgets], self.traits.max_tokens
        self.input_tokens = self.most_input
        if any(self._output_within(left, HURRIED_PART) < 0 for left in lefts):
            self.input_tokens = self.estimated_input()
        affordable = min((self._output_within(left) for left in lefts), default=inf)
        if affordable == inf:
            return True
        wanted, offered = (own_cap, 0) if own_cap else self._choose(budgets)
        if self.longest_output and self.longest_output <= min(offered, affordable):
            self.cap, self.output_tokens = None, self.longest_output
            return True
        # A lower cap would be refused by the provider, or would be all but sure to cut the answer.
        least = max(SMALLEST_CAP, self.cut_at + 1, self.traits.thinking_budget + 1, self.answers.shortest // 2)
        limit = own_cap or self.ceiling or inf
        self.cap = self.output_tokens = int(min(max(min(wanted, affordable), least), limit))
        return self.cap <= affordable

    def _choose(self, budgets: Sequence[Headroom]) -> tuple[float, float]:
        """The cap to send if one is needed, and the most output that the budgets offer."""
        answers, is_racing = self.answers, self.conditions.is_racing
        factor = THINKING_FACTOR if self.traits.thinks else 1

        def share(part: float) -> float:
            return min(self._share(budget.left, part) for budget in budgets)

        spare = min(self._spare(budget) for budget in budgets)
        first = min(FIRST_CAP * factor, spare if is_racing else share(1 / FIRST_SHARES))
        self.open_part = HURRIED_PART if is_racing else OPEN_PART
        calls = max(budget.asking + budget.held.calls for budget in budgets)
        may_lose = answers.has_lost or (is_racing and self.is_charged_whole)
        if may_lose:
            spare = share(1 / LOSER_SHARES)
        elif not answers.count and calls < FIRST_SHARES and not (is_racing and self.conditions.is_in_batch):
            # If every answer were longer than this even share, the budget would be too small whatever the caps.
            self.open_part = OPEN_PART if self.is_charged_whole else HURRIED_PART
            first = max(first, min(FIRST_CAP, share(self.open_part / max(calls, 3 if is_racing else 2))))
        least = LEAST_LEARNED_CAP if answers.count else LEAST_FIRST_CAP
        floor = max(first / (1 + answers.count), HEADROOM * answers.longest, least * factor)
        if not (is_racing or may_lose):
            floor = max(floor, STEADY_CAP * (first >= STEADY_CAP), LEAST_THINKING_CAP * self.traits.thinks)
        cap = max(
            min(max(floor, 0 if self.counts_towards_rate else spare), self.largest),
            min(floor, answers.longest * 2),
            GROWTH * self.cut_at,
            self.traits.thinking_budget + min(floor / factor, self.largest),
        )
        return cap, max(cap, spare)

    def _spare(self, budget: Headroom) -> float:
        """The cap that this budget can give without keeping other calls waiting."""
        left, held, is_racing = budget.left, budget.held, self.conditions.is_racing
        part = CHARGED_WHOLE_PART if self.is_charged_whole and not is_racing else OPEN_PART
        free = Limit(
            None if left.usd is None else left.usd * Decimal(part) - held.usd,
            None if left.tokens is None else int(left.tokens * part) - held.tokens,
        )
        # Some is kept for calls that come later, and more in a race, where they must not wait.
        expected = (FIRST_SHARES * 2 if self.conditions.is_in_batch else FIRST_SHARES / 2) if is_racing else 0
        even = self._share(free, 1 / max(budget.asking + 0.5, expected))
        return max(even, self._share(left, part / OPEN_PART / MOST_SHARES))

    def _cost(self, input_tokens: int, output_tokens: int) -> Decimal:
        price = self.price_at(self.input_tokens)
        return price.most(input_tokens, output_tokens) + TOOL_FEE * self.traits.tool_uses if price else Decimal(0)

    def _share(self, limit: Limit, part: float) -> float:
        """The cap with which the call takes `part` of `limit`. A long input takes at most half of that room away."""
        return max(self._output_within(limit, part), self._output_within(limit, part / 2, with_input=False))

    def _output_within(self, limit: Limit, part: float = 1, *, with_input: bool = True) -> float:
        """The most output that fits in `part` of `limit`, which is negative if the input alone does not."""
        part /= self.candidate_count
        most, price, used = inf, self.price_at(self.input_tokens), self.input_tokens if with_input else 0
        if limit.tokens is not None:
            most = int(limit.tokens * part) - used
        if limit.usd is not None and price:
            rest = limit.usd * Decimal(part) - self._cost(used, 0)
            if rest < 0:
                return -1
            if price.output:
                most = min(most, int(rest * MILLION / price.output))
        return most
