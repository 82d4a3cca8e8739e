"""A model that is known by its name alone, so that reused answers need neither its key nor its library."""

from collections.abc import Callable

from quoral.core.money import Usage
from quoral.core.providers import Price
from quoral.models.exchange import Backend, ModelTurn, Progress, Request, RequestTemplate


class UnconnectedBackend(Backend):
    provider = ""

    def __init__(self, name: str, connect: Callable[[], Backend]) -> None:
        self.model_id = name
        self._connect = connect

    def connected(self) -> Backend:
        return self._connect()

    def price(self, input_tokens: int, *, is_premium: bool = False) -> Price | None:
        return self._connect().price(input_tokens, is_premium=is_premium)

    def added_tokens(self, template: RequestTemplate) -> int:
        return self._connect().added_tokens(template)

    async def send(self, request: Request, cap: int | None, progress: Progress) -> tuple[ModelTurn, Usage | None]:
        return await self._connect().send(request, cap, progress)
