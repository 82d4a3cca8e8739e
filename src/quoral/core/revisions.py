"""What an agent is told of its earlier answers when arbiters send them back."""

from msgspec import Struct

from quoral.core.runtime import Input, StepRuntime


class RejectedAnswer(Struct, frozen=True):
    """One earlier run of an agent in its branch."""

    runtime: StepRuntime
    """Holds the records of that run's conversation."""
    answer: Input
    reason: str | None

    @property
    def feedback(self) -> str:
        """The message that follows the answer in the agent's conversation."""
        because = f": {self.reason}" if self.reason else "."
        return f"That answer was rejected{because}\n\nGive the whole answer again, revised."
