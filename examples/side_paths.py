"""A step is retried within a timeout. If it still fails, a side path supplies its value and the flow goes on."""

from typing import NewType

from quoral import App, Context, Retry, Workflow, action, seconds, start

Rate = NewType("Rate", float)


@action(timeout=seconds(5), retry=Retry(attempts=3, backoff=seconds(0.01), on=ConnectionError))
async def live_rate(currency: str, context: Context) -> Rate:
    if currency != "EUR" or context.step.attempt < 2:
        raise ConnectionError(f"no quote for {currency}")
    return Rate(1.08)


@action
def yesterdays_rate(error: ConnectionError) -> Rate:
    print(f"falling back: {error}")
    return Rate(1.25)


@action
def quote(currency: str, rate: Rate) -> str:
    return f"100 {currency} is {100 * rate:.0f} USD"


convert = Workflow("convert", start(str).to(live_rate).on_error(ConnectionError, yesterdays_rate).to(quote).finish(str))

if __name__ == "__main__":
    for currency in ("EUR", "GBP"):
        print(App().execute_sync(convert, currency).output)
