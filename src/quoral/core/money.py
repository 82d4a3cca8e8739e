"""What a model call uses, and the budgets it counts against."""

from datetime import date
from decimal import Decimal, InvalidOperation

from msgspec import Struct

from quoral.core.checks import check_count, check_identifier
from quoral.core.periods import PERIODS, Period

KEYED_POOL_PREFIX = "key\t"
MAX_CHARGED_TOKENS = 10**9
MAX_CHARGED_USD = 100_000
"""Far above any one call, and far enough below what a store can add up."""


class Amount(Struct, frozen=True):
    """A quantity in the three units of a limit."""

    usd: Decimal = Decimal(0)
    tokens: int = 0
    calls: int = 0


class Usage(Struct, frozen=True, omit_defaults=True):
    """What one request used."""

    input_tokens: int = 0
    """Including the cached ones."""
    output_tokens: int = 0
    cached_tokens: int = 0
    usd: Decimal | None = None
    """`None` when the model has no known price."""
    is_estimated: bool = False
    most: Amount | None = None
    """For an estimate under a budget: the most that the request can have used. The budget is charged this."""


class Limit(Struct, frozen=True, omit_defaults=True):
    """An upper bound in up to three units. `None` leaves a unit unbounded."""

    usd: Decimal | None = None
    tokens: int | None = None
    calls: int | None = None


class Budget:
    """The most that one tree of executions, or one `map`, may spend, across restarts.

    With a `key`, it is instead the most that all executions which name that key may spend together, in any process.

    Args:
        usd: Dollars. Every model must then have a known price.
        tokens: Input and output tokens together.
        calls: Model calls. An attempt that the provider turns away is not one.
        key: Whose budget it is, such as a customer's id.
        per: With `key`: the budget renews at the start of each `"day"`, `"week"` (Monday) or `"month"`, in UTC.

    Raises:
        ValueError: No limit is given, one is negative, or `per` is unknown or has no `key`.
    """

    __slots__ = ("calls", "key", "per", "tokens", "usd")

    def __init__(
        self,
        *,
        usd: Decimal | float | str | None = None,
        tokens: int | None = None,
        calls: int | None = None,
        key: str | None = None,
        per: Period | None = None,
    ) -> None:
        check_count("Budget(tokens=)", tokens, least=0)
        check_count("Budget(calls=)", calls, least=0)
        if usd is None and tokens is None and calls is None:
            raise ValueError("a Budget needs at least one of usd=, tokens= and calls=")
        if key is not None:
            check_identifier("Budget(key=)", key)
        if per is not None and per not in PERIODS:
            raise ValueError(f'Budget(per=) takes "day", "week" or "month", not {per!r}')
        if per is not None and key is None:
            raise ValueError('Budget(per=) needs a key that says whose budget renews, such as key="acme"')
        self.key = key
        self.per = per
        self.usd = None if usd is None else dollars("Budget(usd=)", usd)
        self.tokens = tokens
        self.calls = calls

    @property
    def limit(self) -> Limit:
        return Limit(self.usd, self.tokens, self.calls)

    def in_pool(self, own_pool: str) -> "PoolLimit":
        """This budget as a limit on the pool of its key, or on `own_pool` if it has none."""
        pool = own_pool if self.key is None else KEYED_POOL_PREFIX + self.key
        return PoolLimit(pool, self.limit, key=self.key, per=self.per)

    def __repr__(self) -> str:
        units = (f"{unit}={value}" for unit in ("usd", "tokens", "calls") if (value := getattr(self, unit)) is not None)
        sharing = (f"{name}={value!r}" for name in ("key", "per") if (value := getattr(self, name)) is not None)
        return f"Budget({', '.join([*units, *sharing])})"


class PoolLimit(Struct, frozen=True, omit_defaults=True):
    """A limit on a pool that every process shares.

    A budget's pool is an execution's id (for it and its descendants), a map's or a key's. Slots are a pool
    in which nothing is ever spent.
    """

    pool: str
    limit: Limit
    lapses: bool = False
    """Whether the holds of a dead owner stop counting, as slots do. A dead owner's money may be gone."""
    key: str | None = None
    per: Period | None = None
    day: date | None = None
    """Set for one call, together with a `pool` that is that of the day's period."""

    @property
    def budget(self) -> Budget:
        limit = self.limit
        return Budget(usd=limit.usd, tokens=limit.tokens, calls=limit.calls, key=self.key, per=self.per)


class Booking(Struct, frozen=True):
    """The keyed budgets that pay for a call, and the day on which they do: the one on which it was asked for."""

    keys: tuple[str, ...]
    day: date


class Refusal(Struct, frozen=True):
    """Why a reservation was not granted: the first limit that it does not fit."""

    exceeded: PoolLimit
    left: Limit
    """The limit less what is spent and what dead owners hold: what is free once live holds end unspent."""
    may_free: bool
    """Whether a live owner has a hold on this pool, so that waiting could help."""


NO_USAGE = Usage(usd=Decimal(0))


def dollars(option: str, value: Decimal | float | str) -> Decimal:
    """`value` as an exact amount of money."""
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        amount = Decimal("NaN")
    if not amount.is_finite() or amount < 0:
        raise ValueError(f"{option} takes an amount of zero or more, such as 0.25, not {value!r}")
    return amount


def checked_usage(model: str, input_tokens: int, output_tokens: int, usd: Decimal | float | str | None) -> Usage:
    """The arguments of `Context.charge`. Raises `TypeError` or `ValueError`."""
    check_identifier("charge(model=)", model)
    for option, tokens in (("input_tokens", input_tokens), ("output_tokens", output_tokens)):
        if tokens is None:
            raise TypeError(f"charge({option}=) takes a whole number, not None")
        check_count(f"charge({option}=)", tokens, least=0)
    cost = None if usd is None else dollars("charge(usd=)", usd)
    if input_tokens + output_tokens > MAX_CHARGED_TOKENS or (cost or 0) > MAX_CHARGED_USD:
        raise ValueError(f"one charge is for at most {MAX_CHARGED_TOKENS:,} tokens and ${MAX_CHARGED_USD:,}")
    return Usage(input_tokens, output_tokens, usd=cost)
