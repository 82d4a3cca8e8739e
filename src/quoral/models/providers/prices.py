"""A model's prices: the user's own, or those that `genai-prices` ships with. Nothing is downloaded."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Tier, TieredPrices
from pydantic_ai import ModelResponse
from pydantic_ai.models import Model

from quoral.core.providers import Price

_TEXT_OUTPUT = ("output_mtok", "output_reasoning_mtok")


class PriceList:
    """The rates of one model, for each size of request at which they change."""

    def __init__(self, model: Model, own: Price | None) -> None:
        self._own = own
        self._source = model.system, model.base_url
        self._listing = listing = None if own else _look_up(model.model_name, *self._source)
        standard = _standard_tables(listing) if listing else []
        premium = [*standard, *(variant.prices for variant in listing.price_variants or ())] if listing else []
        self._starts = sorted({tier.start for table in premium for tier in _tiers(table)})
        sizes = [0, *(start + 1 for start in self._starts)]
        self._standard = [own or _dearest(standard, size, any_kind=False) for size in sizes]
        self._premium = [own or _dearest(premium, size, any_kind=True) for size in sizes]

    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price | None:
        return (self._premium if is_premium else self._standard)[bisect_left(self._starts, input_tokens)]

    def cost(self, response: ModelResponse) -> Decimal | None:
        """By the user's price, else as the provider says, else by the published price."""
        used = response.usage
        if self._own is None and used.cost is not None:
            return used.cost
        price = self._own
        # The response may name a version that is not listed yet.
        if price is None and (listing := _look_up(response.model_name, *self._source) or self._listing):
            table = listing.get_prices(response.timestamp, response.provider_details)
            with suppress(ValueError):  # Counts that contradict each other.
                return table.calc_price(used)["total_price"]
            price = _dearest([table], used.input_tokens, any_kind=False)
        if price is None:
            return None
        cached, written = used.cache_read_tokens, used.cache_write_tokens
        return price.cost(used.input_tokens, used.output_tokens, cached=cached, written=written)


def own_price(prices: Mapping[str, Price], *names: str) -> Price | None:
    return next((prices[name] for name in names if name in prices), None)


def published_price(name: str, input_tokens: int) -> Price | None:
    """The standard price of a model that is known only by its name, `PROVIDER:MODEL` or `MODEL`."""
    provider, model = name.split(":", 1) if ":" in name else (None, name)
    try:
        listing = get_snapshot().find_provider_model(model, None, provider, None)[1]
    except LookupError:
        return None
    return _dearest(_standard_tables(listing), input_tokens, any_kind=False)


def dearest_of(prices: Sequence[Price | None]) -> Price | None:
    """A price at least as high as each of `prices`, or `None` if one of them is unknown."""
    known = [price for price in prices if price]
    if len(known) < len(prices):
        return None
    return Price(**{rate: max(getattr(price, rate) for price in known) for rate in Price.__slots__})


@lru_cache(maxsize=256)
def _look_up(name: str | None, provider: str, address: str | None) -> ModelInfo | None:
    for source in ((None, address), (provider, None)):
        if name and any(source):
            with suppress(LookupError):
                return get_snapshot().find_provider_model(name, None, *source)[1]
    return None


def _standard_tables(listing: ModelInfo) -> list[ModelPrice]:
    """Some providers charge by the hour of the day, so this is each table of the day ahead."""
    now = datetime.now(UTC)
    tables = (listing.get_prices(now + timedelta(hours=hour)) for hour in range(24))
    return list({id(table): table for table in tables}.values())


def _tiers(table: ModelPrice) -> Iterator[Tier]:
    for rate in vars(table).values():
        if isinstance(rate, TieredPrices):
            yield from rate.tiers


def _dearest(tables: Sequence[ModelPrice], input_tokens: int, *, any_kind: bool) -> Price | None:
    """The highest rates in `tables`: for text tokens, or for any kind, such as audio and long-lived cache entries."""
    rates: dict[str, Decimal] = {}
    for table in tables:
        for unit, listed in vars(table).items():
            if listed is not None:
                rates[unit] = max(rates.get(unit, Decimal(0)), _rate(listed, input_tokens))
    if "input_mtok" not in rates:
        # An empty table is a free model. One in other units, such as hours of audio, says nothing about tokens.
        return Price(input=0, output=0) if tables and not rates else None
    by_token = {unit: rate for unit, rate in rates.items() if unit.endswith("_mtok")}
    outputs = [rate for unit, rate in by_token.items() if unit in _TEXT_OUTPUT or (any_kind and "output" in unit)]
    inputs = [rate for unit, rate in by_token.items() if "output" not in unit]
    return Price(
        input=rates["input_mtok"],
        output=max(outputs, default=0),
        cached_input=rates.get("cache_read_mtok"),
        cache_write=max(inputs) if any_kind else rates.get("cache_write_mtok"),
        per_call=rates.get("requests_kcount", Decimal(0)) / 1000,
    )


def _rate(listed: Decimal | TieredPrices, input_tokens: int) -> Decimal:
    if not isinstance(listed, TieredPrices):
        return listed
    return next((tier.price for tier in reversed(listed.tiers) if input_tokens > tier.start), listed.base)
