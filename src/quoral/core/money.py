"""What a model call uses, and the budgets it counts against."""

from decimal import Decimal, InvalidOperation

from msgspec import Struct

from quoral.core.checks import check_count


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

    Args:
        usd: Dollars. Every model must then have a known price.
        tokens: Input and output tokens together.
        calls: Model calls. An attempt that the provider turns away is not one.

    Raises:
        ValueError: No limit is given, or one is negative.
    """

    __slots__ = ("calls", "tokens", "usd")

    def __init__(
        self, *, usd: Decimal | float | str | None = None, tokens: int | None = None, calls: int | None = None
    ) -> None:
        check_count("Budget(tokens=)", tokens, least=0)
        check_count("Budget(calls=)", calls, least=0)
        if usd is None and tokens is None and calls is None:
            raise ValueError("a Budget needs at least one of usd=, tokens= and calls=")
        self.usd = None if usd is None else dollars("Budget(usd=)", usd)
        self.tokens = tokens
        self.calls = calls

    @property
    def limit(self) -> Limit:
        return Limit(self.usd, self.tokens, self.calls)

    def __repr__(self) -> str:
        units = (f"{unit}={value}" for unit in ("usd", "tokens", "calls") if (value := getattr(self, unit)) is not None)
        return f"Budget({', '.join(units)})"


class PoolLimit(Struct, frozen=True, omit_defaults=True):
    """A limit on a pool that every process shares.

    A budget's pool is an execution's id (for it and its descendants) or a map's. Slots are a pool
    in which nothing is ever spent.
    """

    pool: str
    limit: Limit
    lapses: bool = False
    """Whether the holds of a dead owner stop counting, as slots do. A dead owner's money may be gone."""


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
