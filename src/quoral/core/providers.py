"""What a user can say about a model's price and a provider's limits."""

from datetime import timedelta
from decimal import Decimal

from msgspec import Struct

from quoral.core.checks import check_count
from quoral.core.durations import check_duration
from quoral.core.money import dollars

MILLION = 1_000_000
Dollars = Decimal | float | str


class Price:
    """Dollars for a million tokens.

    Args:
        input: The rate for input.
        output: The rate for output, reasoning included.
        cached_input: The rate for input read from the prompt cache. By default `input`.
        cache_write: The rate for input written to the prompt cache. By default `input`.
        per_call: Dollars for each call, on top of its tokens.

    Raises:
        ValueError: A rate is negative or not a number.
    """

    __slots__ = ("cache_write", "cached_input", "input", "output", "per_call")

    def __init__(
        self,
        *,
        input: Dollars,
        output: Dollars,
        cached_input: Dollars | None = None,
        cache_write: Dollars | None = None,
        per_call: Dollars = 0,
    ) -> None:
        self.input = dollars("Price(input=)", input)
        self.output = dollars("Price(output=)", output)
        self.cached_input = self.input if cached_input is None else dollars("Price(cached_input=)", cached_input)
        self.cache_write = self.input if cache_write is None else dollars("Price(cache_write=)", cache_write)
        self.per_call = dollars("Price(per_call=)", per_call)

    def cost(self, input_tokens: int, output_tokens: int, *, cached: int = 0, written: int = 0) -> Decimal:
        """The cost of one call, in dollars.

        Args:
            input_tokens: All the input, including `cached` and `written`.
            output_tokens: All the output.
            cached: The input that was read from the prompt cache.
            written: The input that was written to it.
        """
        fresh = max(input_tokens - cached - written, 0)
        reading = fresh * self.input + cached * self.cached_input + written * self.cache_write
        return (reading + output_tokens * self.output) / MILLION + self.per_call

    def most(self, input_tokens: int, output_tokens: int) -> Decimal:
        """The most that a call of `input_tokens` and `output_tokens` can cost, whatever the cache does."""
        dearest = max(self.input, self.cached_input, self.cache_write)
        return (input_tokens * dearest + output_tokens * self.output) / MILLION + self.per_call

    def __repr__(self) -> str:
        return f"Price(input={self.input}, output={self.output})"


class ProviderLimits(Struct, frozen=True, kw_only=True):
    """How hard one provider may be driven. The first three hold across every process that shares the store."""

    max_concurrent_calls: int | None = None
    """Without it, each app keeps at most 100 calls open to the provider."""
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    attempts: int = 6
    """For a request that meets server or transport errors, including the first."""
    timeout: timedelta = timedelta(minutes=10)
    """For each attempt."""
    stall_timeout: timedelta | None = None
    """The longest silence in a stream; half of `timeout` if unset. A model may think for longer before it answers."""
    max_retry_after: timedelta = timedelta(minutes=2)
    """The longest `Retry-After` that is honoured in full."""
    bills_cancelled_calls: bool | None = None
    """Whether the provider finishes and bills a call whose stream was closed. Unset, its address decides."""

    def __post_init__(self) -> None:
        for count in ("max_concurrent_calls", "requests_per_minute", "tokens_per_minute", "attempts"):
            check_count(f"ProviderLimits({count}=)", getattr(self, count))
        check_duration("ProviderLimits(timeout=)", self.timeout)
        check_duration("ProviderLimits(stall_timeout=)", self.stall_timeout)
        check_duration("ProviderLimits(max_retry_after=)", self.max_retry_after)
