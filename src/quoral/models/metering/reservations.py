"""Holding the most that a request can cost before it is sent."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from decimal import Decimal
from weakref import WeakValueDictionary

from msgspec.structs import replace

from quoral.core.errors import BudgetExceededError
from quoral.core.money import Amount, Limit, PoolLimit, Refusal
from quoral.core.runtime import StepRuntime
from quoral.models.metering.caps import Bid, Headroom


class _Pool(Headroom):
    """One line as this process sees it. Only the store's answer to a reservation is binding."""

    def __init__(self, line: PoolLimit) -> None:
        super().__init__(line.limit)
        self.line = line
        self.queue = asyncio.Lock()

    @property
    def is_money(self) -> bool:
        return self.line.limit.usd is not None or self.line.limit.tokens is not None

    def lowered(self, open_part: Decimal) -> PoolLimit:
        """The line with a limit under which only `open_part` of what is left can be reserved."""
        limit, left, closed = self.line.limit, self.left, 1 - open_part
        usd = None if limit.usd is None else limit.usd - (left.usd or 0) * closed
        tokens = None if limit.tokens is None else limit.tokens - int((left.tokens or 0) * closed)
        return replace(self.line, limit=Limit(usd, tokens, limit.calls))

    def add(self, amount: Amount, sign: int) -> None:
        held = self.held
        self.held = Amount(held.usd + sign * amount.usd, held.tokens + sign * amount.tokens, held.calls + sign)
        self.asking -= sign

    async def read(self, key: str, runtime: StepRuntime) -> None:
        """A store says what is left when it refuses, so this asks for more than the limit."""
        limit = self.line.limit
        too_much = Amount((limit.usd or Decimal(0)) + 1, (limit.tokens or 0) + 1)
        if refusal := await runtime.reserve(key, too_much, (self.line,)):
            self.left = refusal.left


class Reservations:
    """Requests that must wait line up for each pool, and only the first of them asks the store again."""

    def __init__(self) -> None:
        self._pools: WeakValueDictionary[PoolLimit, _Pool] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, key: str, bid: Bid, lines: Sequence[PoolLimit], runtime: StepRuntime) -> AsyncIterator[None]:
        """Size the bid and hold it on all `lines`, waiting while other holds are open.

        The body frees the hold by ending its call. Raises `BudgetExceededError`.
        """
        claim = _Claim(key, bid, [self._pools.setdefault(line, _Pool(line)) for line in lines], runtime)
        try:
            await claim.make()
            yield
        except BaseException:
            runtime.release(key)  # In case the call never began.
            raise
        finally:
            claim.withdraw()


class _Claim:
    def __init__(self, key: str, bid: Bid, pools: Sequence[_Pool], runtime: StepRuntime) -> None:
        self._key = key
        self._bid = bid
        self._pools = pools
        self._budgets = [pool for pool in pools if pool.is_money]
        self._runtime = runtime
        self._counted: Amount | None = None
        """What is counted as held in the pools. Until then the claim is counted as asking."""
        for pool in pools:
            pool.asking += 1

    async def make(self) -> None:
        if self._budgets:
            await asyncio.sleep(0)  # Branches that started together all ask before the first takes its share.
        self._bid.fit(self._budgets)
        refusal = await self._reserve(is_lowered=True)
        while refusal is not None:
            name = refusal.line.pool
            async with next(pool for pool in self._pools if pool.line.pool == name).queue:
                while (refusal := await self._try_again()) and refusal.line.pool == name:
                    await self._runtime.hold_freed()

    def withdraw(self) -> None:
        self._count(None)
        for pool in self._pools:
            pool.asking -= 1

    async def _try_again(self) -> Refusal | None:
        """A refusal that waiting may cure, or `None` once the bid is held."""
        for pool in self._budgets:
            await pool.read(self._key, self._runtime)
        while True:
            fits = self._bid.fit(self._budgets)
            refusal = await self._reserve(is_lowered=True)
            if refusal is None or refusal.may_free or refusal.line.lapses:
                return refusal
            # No other call is open, so this one may take all that is left.
            refusal = await self._reserve(is_lowered=False)
            if refusal is None or refusal.may_free or refusal.line.lapses:
                return refusal
            pool = next(pool for pool in self._pools if pool.line.pool == refusal.line.pool)
            if not fits or refusal.left.calls == 0 or refusal.left == pool.left:
                raise BudgetExceededError(_shortfall(self._bid, refusal), pool=refusal.line.pool)
            pool.left = refusal.left

    async def _reserve(self, *, is_lowered: bool) -> Refusal | None:
        part = self._bid.open_part if is_lowered else 1
        lines = [pool.lowered(Decimal(part)) if part < 1 and pool.is_money else pool.line for pool in self._pools]
        amount = self._bid.amount
        self._count(amount)
        refusal = await self._runtime.reserve(self._key, amount, lines)
        if refusal is not None:
            self._count(None)
        return refusal

    def _count(self, amount: Amount | None) -> None:
        for pool in self._pools:
            if self._counted is not None:
                pool.add(self._counted, -1)
            if amount is not None:
                pool.add(amount, 1)
        self._counted = amount


def _shortfall(bid: Bid, refusal: Refusal) -> str:
    limit, left, least = refusal.line.limit, refusal.left, bid.amount
    if left.calls is not None and left.calls < 1:
        found = f"the budget of {limit.calls:,} calls is used up"
    elif left.tokens is not None and left.tokens < least.tokens:
        found = f"it must reserve {least.tokens:,} tokens, and {max(left.tokens, 0):,} of {limit.tokens:,} are left"
    else:
        found = f"it must reserve ${least.usd:.6f}, and ${max(left.usd or 0, 0):.6f} of ${limit.usd} is left"
    return (
        f"a call to {bid.model} does not fit in the budget: {found}.{bid.remark} Retry with a larger budget to continue"
    )
