"""Holding the most that a request can cost before it is sent."""

import asyncio
from collections.abc import Sequence
from decimal import Decimal
from weakref import WeakValueDictionary

from quoral.core.errors import BudgetExceededError
from quoral.core.money import Amount, Limit, Line, Refusal
from quoral.core.providers import MILLION, Price
from quoral.core.runtime import StepRuntime

SMALLEST_CAP = 16
"""OpenAI's Responses API refuses a lower one."""
LEAST_FIRST_CAP = 256
MOST_FIRST_CAP = 4_096
SECOND_CAP = 16_000
"""Four times this is the most that many of Anthropic's models accept."""
THINKING_FACTOR = 4
SHARES = 8
"""A first cap takes this fraction of the budget at most, so that a panel's calls fit side by side."""


class Bid:
    """The input that a request may be billed for, and its output cap, which shrinks to what a budget has left."""

    def __init__(self, model: str, input_tokens: int, price: Price | None, cap: int | None) -> None:
        self.least_cap = SMALLEST_CAP
        self.remark = ""
        """For an error: why the bid is as large as it is."""
        self.model = model
        self.input_tokens = input_tokens
        self.price = price
        self.cap = cap
        self.is_shrunk = False

    @property
    def amount(self) -> Amount:
        output = self.cap or 0
        usd = self.price.most(self.input_tokens, output) if self.price else Decimal(0)
        return Amount(usd, self.input_tokens + output, 1)

    def choose_cap(self, budgets: Sequence[Line], *, thinks: bool, cut_at: int | None) -> None:
        """Set a cap where the user set none: a modest one, or a large one after the modest one cut the answer."""
        factor = THINKING_FACTOR if thinks else 1
        if cut_at is not None:
            # Asking again with no more room than before would only pay for the same cut answer.
            self.cap, self.least_cap = SECOND_CAP * factor, cut_at + 1
            self.remark = f" Its answer was cut short at {cut_at:,} tokens."
            return
        share = min(self._output_within(line.limit, MOST_FIRST_CAP * factor * SHARES) for line in budgets) // SHARES
        self.cap = max(share, LEAST_FIRST_CAP * factor)

    def shrink_to(self, left: Limit) -> bool:
        """Lower the cap so that the bid fits in `left`. Gives whether that changed anything."""
        if self.cap is None or (left.calls is not None and left.calls < 1):
            return False
        affordable = self._output_within(left, self.cap)
        if not self.least_cap <= affordable < self.cap:
            return False
        self.cap, self.is_shrunk = affordable, True
        return True

    def _output_within(self, limit: Limit, most: int) -> int:
        if limit.tokens is not None:
            most = min(most, limit.tokens - self.input_tokens)
        if limit.usd is not None and self.price and self.price.output:
            most = min(most, int((limit.usd - self.price.most(self.input_tokens, 0)) * MILLION // self.price.output))
        return most


class Reservations:
    """Requests that must wait line up for each pool, and only the first of them asks the store again."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def hold(self, key: str, bid: Bid, lines: Sequence[Line], runtime: StepRuntime) -> None:
        """Hold the bid on all `lines`, waiting while other holds are open. Raises `BudgetExceededError`."""
        refusal = await _attempt(key, bid, lines, runtime)
        while refusal is not None:
            pool = refusal.line.pool
            async with self._queues.setdefault(pool, asyncio.Lock()):
                while (refusal := await _attempt(key, bid, lines, runtime)) and refusal.line.pool == pool:
                    await runtime.hold_freed()


async def _attempt(key: str, bid: Bid, lines: Sequence[Line], runtime: StepRuntime) -> Refusal | None:
    """A refusal that waiting may cure, or `None` once the bid is held."""
    while (refusal := await runtime.reserve(key, bid.amount, lines)) is not None:
        if bid.shrink_to(refusal.left):
            continue
        if refusal.may_free or refusal.line.lapses:
            return refusal
        raise BudgetExceededError(_shortfall(bid, refusal))
    return None


def _shortfall(bid: Bid, refusal: Refusal) -> str:
    limit, left = refusal.line.limit, refusal.left
    if left.calls is not None and left.calls < 1:
        found = f"the budget of {limit.calls:,} calls is used up"
    elif left.tokens is not None and left.tokens < (tokens := bid.input_tokens + bid.least_cap):
        found = f"it must reserve {tokens:,} tokens, and {max(left.tokens, 0):,} of {limit.tokens:,} are left"
    else:
        usd = bid.price.most(bid.input_tokens, bid.least_cap) if bid.price else Decimal(0)
        found = f"it must reserve ${usd:.6f}, and ${max(left.usd or 0, 0):.6f} of ${limit.usd} is left"
    return (
        f"a call to {bid.model} does not fit in the budget: {found}.{bid.remark} Retry with a larger budget to continue"
    )
