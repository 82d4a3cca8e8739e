"""Holding the most that a call can cost before it is sent.

The store grants or refuses each hold, for all processes. This module keeps the process's own view of each pool, from
which a reservation is sized, and queues the calls that were refused. While other calls are open, a call may reserve
only a part of what is left, which it does by asking the store with a lowered limit.
"""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from decimal import Decimal
from weakref import WeakValueDictionary

from msgspec.structs import replace

from quoral.core.budgets import budget_exceeded
from quoral.core.money import Amount, Limit, PoolLimit, Refusal
from quoral.core.runtime import ModelCall
from quoral.models.metering.caps import Headroom, Reservation
from quoral.models.metering.rate_limiter import RateLimiter


class _Pool(Headroom):
    """One pool as this process sees it. Only the store's answer to a reservation is binding."""

    def __init__(self, limit: PoolLimit) -> None:
        super().__init__(limit.limit)
        self.name = limit.pool
        self.whole = limit
        self.queue = asyncio.Lock()

    @property
    def is_money(self) -> bool:
        return self.whole.limit.usd is not None or self.whole.limit.tokens is not None

    def lowered(self, open_part: float) -> PoolLimit:
        """A limit under which only `open_part` of what is left can be reserved."""
        limit, left, closed = self.whole.limit, self.left, Decimal(str(round(1 - open_part, 2)))
        usd = None if limit.usd is None else limit.usd - (left.usd or 0) * closed
        tokens = None if limit.tokens is None else limit.tokens - int((left.tokens or 0) * closed)
        return replace(self.whole, limit=Limit(usd, tokens, limit.calls))

    def add(self, amount: Amount, sign: int) -> None:
        held = self.held
        self.held = Amount(held.usd + sign * amount.usd, held.tokens + sign * amount.tokens, held.calls + sign)
        self.asking -= sign

    def note_asking(self, calls: int) -> None:
        self.asking += calls

    def note_refusal(self, refusal: Refusal) -> None:
        self.left = refusal.left

    async def read(self, call: ModelCall) -> None:
        """A store says what is left when it refuses, so this asks for more than the limit."""
        limit = self.whole.limit
        too_much = Amount((limit.usd or Decimal(0)) + 1, (limit.tokens or 0) + 1)
        if refusal := await call.reserve(too_much, (self.whole,)):
            self.note_refusal(refusal)


class Pools:
    """The pools that one app's calls reserve from."""

    def __init__(self) -> None:
        self._pools: WeakValueDictionary[PoolLimit, _Pool] = WeakValueDictionary()

    def hold(
        self, call: ModelCall, reservation: Reservation, limits: Sequence[PoolLimit], limiter: RateLimiter
    ) -> "_BudgetHold":
        """Entering sizes `reservation` and holds it within `limits`, or raises `BudgetExceededError`.

        The call has a slot of `limiter`, which others may use while it waits.
        """
        pools = [self._pools.setdefault(limit, _Pool(limit)) for limit in limits]
        return _BudgetHold(call, reservation, pools, limiter)


class _BudgetHold:
    def __init__(self, call: ModelCall, reservation: Reservation, pools: Sequence[_Pool], limiter: RateLimiter) -> None:
        self._limiter = limiter
        self._call = call
        self._reservation = reservation
        self._pools = {pool.name: pool for pool in pools}
        self._budgets = [pool for pool in pools if pool.is_money]
        self._counted: Amount | None = None
        """What is counted as held in the budgets. Until then the call is counted as asking."""

    async def __aenter__(self) -> None:
        for pool in self._budgets:
            pool.note_asking(1)
        try:
            if self._budgets:
                await asyncio.sleep(0)  # Branches that started together all ask before the first takes its share.
                self._reservation.fit(self._budgets)
            refusal = await self._reserve(self._reservation.open_part) if self._pools else None
            while refusal is not None:
                refusal = await self._wait_for(self._pools[refusal.exceeded.pool])
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._count(None)
        for pool in self._budgets:
            pool.note_asking(-1)

    async def _wait_for(self, pool: _Pool) -> Refusal | None:
        """Gives the refusal of another pool, or `None` once the reservation is held."""
        async with self._limiter.stepping_aside():
            with nullcontext() if pool.whole.lapses else self._call.note_budget_wait(pool.whole):  # Only slots lapse.
                async with pool.queue:  # Only the first of those that wait asks the store again.
                    while (refusal := await self._try_again()) and refusal.exceeded.pool == pool.name:
                        await self._call.wait_for_release()
        return refusal

    async def _try_again(self) -> Refusal | None:
        """A refusal that waiting may cure, or `None` once the reservation is held."""
        for pool in self._budgets:
            await pool.read(self._call)
        while True:
            fits = self._reservation.fit(self._budgets)
            for part in (self._reservation.open_part, 1):  # When no other call is open, one may take all that is left.
                refusal = await self._reserve(part)
                if refusal is None or refusal.may_free or refusal.exceeded.lapses:
                    return refusal
            assert refusal is not None
            pool = self._pools[refusal.exceeded.pool]
            if not fits or refusal.left.calls == 0 or refusal.left == pool.left:
                raise budget_exceeded(_shortfall(self._reservation, refusal), pool.whole)
            pool.note_refusal(refusal)

    async def _reserve(self, part: float) -> Refusal | None:
        amount = self._reservation.amount
        self._count(amount)
        refusal = await self._call.reserve(amount, [pool.lowered(part) for pool in self._pools.values()])
        if refusal is not None:
            self._count(None)
        return refusal

    def _count(self, amount: Amount | None) -> None:
        for pool in self._budgets:
            if self._counted is not None:
                pool.add(self._counted, -1)
            if amount is not None:
                pool.add(amount, 1)
        self._counted = amount


def _shortfall(reservation: Reservation, refusal: Refusal) -> str:
    limit, left, least = refusal.exceeded.limit, refusal.left, reservation.amount
    if left.calls is not None and left.calls < 1:
        found = f"the budget of {limit.calls:,} calls is used up"
    elif left.tokens is not None and left.tokens < least.tokens:
        found = f"it must reserve {least.tokens:,} tokens, and {max(left.tokens, 0):,} of {limit.tokens:,} are left"
    else:
        found = f"it must reserve ${least.usd:.6f}, and ${max(left.usd or 0, 0):.6f} of ${limit.usd} is left"
    return f"a call to {reservation.model} does not fit in the budget: {found}.{reservation.remark}"
