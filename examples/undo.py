"""Three hotels are asked at once. The first booking is used, and the other two are taken back."""

import asyncio

from pydantic import BaseModel

from quoral import App, Context, Workflow, action, start

DELAYS = {"Seaview": 0.01, "Harbour": 30, "Old Mill": 30}
held: dict[str, str] = {}
"""What the hotels know: the hotel that holds a room, by the key of the request."""


class Booking(BaseModel):
    hotel: str


@action
def list_hotels(city: str) -> list[str]:
    return list(DELAYS)


async def release(hotel: str, booking: Booking | None, context: Context) -> None:
    held.pop(context.idempotency_key.removesuffix("-undo"), None)
    print(f"released {hotel}, which {'had' if booking else 'had not'} answered")


@action(undo=release)
async def book(hotel: str, context: Context) -> Booking:
    held[context.idempotency_key] = hotel
    await asyncio.sleep(DELAYS[hotel])
    return Booking(hotel=hotel)


@action
def confirm(bookings: list[Booking]) -> str:
    return bookings[0].hotel


trip = Workflow("trip", start(str).to(list_hotels).for_each(book).join_quorum(min=1).to(confirm).finish(str))

if __name__ == "__main__":
    result = App().execute_sync(trip, "Porto")
    print(f"booked {result.output}; rooms held: {list(held.values())}; undo errors: {result.undo_errors}")
