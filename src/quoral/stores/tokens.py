"""How streamed text reaches a listener in another process.

A listener subscribes to a tree for a few seconds at a time. Owners publish the text of subscribed trees only. Nothing
here waits for the disk or is part of a journal, so a crash may lose any of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from quoral.journal.events import Token

SUBSCRIPTION_SECONDS = 10.0
KEEP_SECONDS = 30.0
"""How long published tokens stay. It outlasts a subscription, so a listener that renews in time loses none."""


class TokenChannel(ABC):
    @abstractmethod
    async def subscribe(self, listener: str, root_id: str) -> None:
        """Begin or renew a subscription, which lasts `SUBSCRIPTION_SECONDS`, and tell other owners through `mail`."""

    @abstractmethod
    async def unsubscribe(self, listener: str) -> None: ...

    @abstractmethod
    async def subscriptions(self) -> dict[str, str]:
        """The id of the root that each current listener follows."""

    @abstractmethod
    async def publish(self, execution_id: str, root_id: str, tokens: Sequence[Token]) -> None: ...

    @abstractmethod
    async def read(self, execution_id: str, after: int) -> tuple[list[Token], int]:
        """The tokens published since `after`, which is 0 at first, and the next `after`. Some may come twice."""

    @abstractmethod
    async def sweep(self) -> None:
        """Delete expired subscriptions, and the tokens that are old or that nobody is subscribed to."""
