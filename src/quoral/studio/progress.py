"""How far a batch has come."""

from msgspec import Struct

from quoral.stores.contract import BatchInputs, BatchSummary


class BatchProgress(Struct, frozen=True):
    batch: BatchSummary
    inputs: BatchInputs

    @property
    def seen(self) -> int:
        """The rows that have started or were invalid."""
        return self.batch.size + self.inputs.invalid_count

    @property
    def total(self) -> int | None:
        """`None` while it is not known. An earlier run may have had rows that the latest has not."""
        return None if self.inputs.size is None else max(self.inputs.size, self.seen)

    @property
    def unstarted(self) -> int:
        return 0 if self.total is None else self.total - self.seen

    @property
    def ended(self) -> int:
        return self.inputs.invalid_count + sum(n for status, n in self.batch.statuses.items() if status.has_ended)
