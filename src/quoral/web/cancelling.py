"""Cancels in the background: a cancellation takes longer than a request if it waits for a frozen owner's lease."""

import asyncio

from quoral.app.app import App
from quoral.core.error_records import message_of
from quoral.core.errors import QuoralError

_WAIT_SECONDS = 1.0


class Cancellations:
    def __init__(self, app: App) -> None:
        self._app = app
        self.pending: dict[str, asyncio.Task[None]] = {}
        self.failures: dict[str, str] = {}
        """Why the latest attempt to cancel an execution failed."""

    async def begin(self, execution_id: str) -> None:
        """Wait a moment for it to end, and leave it running if it has not."""
        if execution_id not in self.pending:
            self.failures.pop(execution_id, None)
            self.pending[execution_id] = asyncio.create_task(self._cancel(execution_id))
        await asyncio.wait([self.pending[execution_id]], timeout=_WAIT_SECONDS)

    async def _cancel(self, execution_id: str) -> None:
        try:
            await self._app.cancel(execution_id)
        except QuoralError as error:
            self.failures[execution_id] = message_of(error)
        finally:
            del self.pending[execution_id]
