"""Every error Quoral raises. The family says whose fault it is.

An error's public attributes are plain JSON values, so that a stored error keeps them.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class QuoralError(Exception):
    """The base of all of them."""

    code = "quoral"
    result: Any = None
    """The whole `Result`, when this error ended an execution."""

    def __init__(self, message: str, **details: object) -> None:
        """Make an error with a `message` for people, and each of `details` as an attribute."""
        super().__init__(message)
        self.__dict__.update(details)


class UsageError(QuoralError):
    """The caller asked for something that cannot be done."""

    code = "usage"


class Diagnostic(Struct, frozen=True, kw_only=True):
    """One problem in a flow: where it is, what was found and how to fix it."""

    code: str
    message: str
    fix: str
    path: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: [{self.code}] {self.path}: {self.message}. Fix: {self.fix}"


class FlowError(UsageError):
    """A flow is wrong. Its `diagnostics` list every problem at once."""

    code = "usage.flow"

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = tuple(diagnostics)


class InputError(UsageError):
    """An input, or an answer to a pause, does not fit its type."""

    code = "usage.input"


class ConfigurationError(UsageError):
    """A model, key, store address or option is missing or wrong."""

    code = "usage.configuration"


class NotFoundError(UsageError):
    """No execution or pause has this id."""

    code = "usage.not-found"


class ExecutionConflictError(UsageError):
    """The id belongs to an execution with another workflow or input, or to one that cannot be forked yet."""

    code = "usage.conflict"


class FlowChangedError(UsageError):
    """The workflow no longer matches the one that an execution began with."""

    code = "usage.flow-changed"


class PauseClosedError(UsageError):
    """The pause was already answered, has expired or was withdrawn."""

    code = "usage.pause-closed"


class NotFinishedError(UsageError):
    """The output of an unfinished execution was read."""

    code = "usage.not-finished"


class StepFailedError(QuoralError):
    """A step failed. What it raised is the `__cause__`. A quorum absorbs this family."""

    code = "step.failed"
    step: str = ""
    path: str = ""


class StepTimeoutError(StepFailedError):
    """A step ran past its `timeout`."""

    code = "step.timeout"


class InvalidOutputError(StepFailedError):
    """A step's output does not fit its type, or would not read back equal from the journal."""

    code = "step.output"


class ModelError(StepFailedError):
    """A model gave no usable answer."""

    code = "step.model"


class ContextOverflowError(ModelError):
    """The request is too large for the model's context window, or for the account's rate limit."""

    code = "step.model.overflow"


class ProviderUnreachableError(ModelError):
    """The provider could not be reached, or kept failing, through every retry."""

    code = "step.model.unreachable"


class ProviderAccessError(ProviderUnreachableError):
    """No request to the model can work: the key is bad, the credit is used up, or the model is unknown."""

    code = "step.model.access"


class QuorumNotReachedError(StepFailedError):
    """A quorum, every group, or a vote can no longer be met."""

    code = "step.quorum"
    min: int | None = None
    counted: int = 0


class VetoError(QuorumNotReachedError):
    """An arbiter returned `Veto`."""

    code = "step.veto"
    arbiter: str = ""
    reason: str = ""


class ArbiterError(StepFailedError):
    """An arbiter or a scorer raised, gave no verdict or number, or its model did not answer."""

    code = "step.arbiter"
    arbiter: str = ""


class ChildFailedError(StepFailedError):
    """A child workflow failed or was cancelled. The child's error is the `__cause__`."""

    code = "step.child"
    child_id: str = ""


class QuestionExpiredError(StepFailedError):
    """Nobody answered a question in time."""

    code = "step.expired"


class StateConflictError(StepFailedError):
    """Two branches wrote the same leaf of the state."""

    code = "step.state-conflict"


class LimitError(QuoralError):
    """A limit stopped the work. A quorum does not absorb this family."""

    code = "limit"


class BudgetExceededError(LimitError):
    """A model call does not fit in what is left of a budget."""

    code = "limit.budget"
    pool: str | None = None
    """Whose budget it is: the id of an execution, or the pool of a batch or a key."""
    renews_at: float | None = None
    """For a budget with `per`: when it renews, in seconds since the Unix epoch."""


class DepthLimitExceededError(LimitError):
    """A workflow launched itself at `max_depth`."""

    code = "limit.depth"


class ExecutionCancelledError(QuoralError):
    """The execution was cancelled."""

    code = "cancelled"


class RepeatedCrashError(QuoralError):
    """Several processes in a row died while they ran the execution, so workers leave it until `retry_at`.

    After ten, the execution fails with this error.
    """

    code = "crashed"
    retry_at: float = 0.0


class StoreError(QuoralError):
    """The store could not be opened, read or written."""

    code = "store"


class LeaseLostError(StoreError):
    """Another owner has the execution, so the write was refused."""

    code = "store.lease-lost"


class RecordedError(Exception):
    """Stands in for a stored error whose class this process has not loaded."""
