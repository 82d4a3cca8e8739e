"""The states of an execution and of a branch."""

from enum import StrEnum


class ExecutionStatus(StrEnum):
    """Where an execution is in its lifecycle."""

    QUEUED = "queued"
    """No worker has taken it yet."""
    RUNNING = "running"
    WAITING = "waiting"
    """Only children on other workers remain."""
    PAUSED = "paused"
    """Only pauses remain."""
    INTERRUPTED = "interrupted"
    UNDOING = "undoing"
    """It was cancelled or has failed, and ends once its undos have run. That needs the workflow's code."""
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def has_ended(self) -> bool:
        return self in ("finished", "failed", "cancelled")


class BranchStatus(StrEnum):
    """How far one branch of a launch has come."""

    PENDING = "pending"
    """Not started, in a launch that is still open."""
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    SKIPPED = "skipped"
    """Its step failed, and the join went on without it."""
    FAILED = "failed"
    """It failed the whole launch."""
    CANCELLED = "cancelled"


class BranchVerdict(StrEnum):
    """What a quorum or a vote did with a branch's answer."""

    COUNTED = "counted"
    REJECTED = "rejected"
    SURPLUS = "surplus"
    """Accepted after the decision."""
