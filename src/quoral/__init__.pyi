from .analysis.workflow import Workflow
from .app.app import App
from .app.batch import Keyed
from .app.handle import Handle
from .app.observers import Observer
from .app.telemetry import Telemetry
from .core.clock import Clock
from .core.context import Context, StepInfo
from .core.durations import hours, minutes, seconds
from .core.errors import (
    ArbiterError,
    BudgetExceededError,
    ChildFailedError,
    ConfigurationError,
    ContextOverflowError,
    DepthLimitExceededError,
    Diagnostic,
    ExecutionCancelledError,
    ExecutionConflictError,
    FlowChangedError,
    FlowError,
    InputError,
    InvalidOutputError,
    LimitError,
    ModelError,
    NotFinishedError,
    NotFoundError,
    PauseClosedError,
    ProviderAccessError,
    ProviderUnreachableError,
    QuestionExpiredError,
    QuoralError,
    QuorumNotReachedError,
    RecordedError,
    RepeatedCrashError,
    StateConflictError,
    StepFailedError,
    StepTimeoutError,
    StoreError,
    UsageError,
    VetoError,
)
from .core.files import File
from .core.money import Budget
from .core.providers import Price, ProviderLimits
from .core.reducer import Reducer
from .core.statuses import BranchStatus, BranchVerdict, ExecutionStatus
from .core.values import Answer, Choice, Failure, Ranking, Reject, Veto, Vote
from .flow.agents import Agent, ModelArbiter, ModelRouter, PydanticAgent
from .flow.arbiters import Arbiter, any_of, arbiter, on_answer
from .flow.paths import Flow, Path, case_of, finish, for_each, group, loop, optional, parallel, route, start, switch, to
from .flow.steps import START, Action, From, Question, Retry, Step, ThisWorkflow, action, router
from .flow.tools import Denial, ToolError, ToolRequest, tool
from .journal.events import ForkOrigin, Token
from .launch.standalone import best, quorum, vote
from .results.launches import Branch, Launch
from .results.pauses import Pause
from .results.result import Result
from .results.spend import Call, Spend
from .results.stream import StreamEvent
from .results.trace import TraceEntry

__all__ = [
    "START",
    "Action",
    "Agent",
    "Answer",
    "App",
    "Arbiter",
    "ArbiterError",
    "Branch",
    "BranchStatus",
    "BranchVerdict",
    "Budget",
    "BudgetExceededError",
    "Call",
    "ChildFailedError",
    "Choice",
    "Clock",
    "ConfigurationError",
    "Context",
    "ContextOverflowError",
    "Denial",
    "DepthLimitExceededError",
    "Diagnostic",
    "ExecutionCancelledError",
    "ExecutionConflictError",
    "ExecutionStatus",
    "Failure",
    "File",
    "Flow",
    "FlowChangedError",
    "FlowError",
    "ForkOrigin",
    "From",
    "Handle",
    "InputError",
    "InvalidOutputError",
    "Keyed",
    "Launch",
    "LimitError",
    "ModelArbiter",
    "ModelError",
    "ModelRouter",
    "NotFinishedError",
    "NotFoundError",
    "Observer",
    "Path",
    "Pause",
    "PauseClosedError",
    "Price",
    "ProviderAccessError",
    "ProviderLimits",
    "ProviderUnreachableError",
    "PydanticAgent",
    "Question",
    "QuestionExpiredError",
    "QuoralError",
    "QuorumNotReachedError",
    "Ranking",
    "RecordedError",
    "Reducer",
    "Reject",
    "RepeatedCrashError",
    "Result",
    "Retry",
    "Spend",
    "StateConflictError",
    "Step",
    "StepFailedError",
    "StepInfo",
    "StepTimeoutError",
    "StoreError",
    "StreamEvent",
    "Telemetry",
    "ThisWorkflow",
    "Token",
    "ToolError",
    "ToolRequest",
    "TraceEntry",
    "UsageError",
    "Veto",
    "VetoError",
    "Vote",
    "Workflow",
    "action",
    "any_of",
    "arbiter",
    "best",
    "case_of",
    "finish",
    "for_each",
    "group",
    "hours",
    "loop",
    "minutes",
    "on_answer",
    "optional",
    "parallel",
    "quorum",
    "route",
    "router",
    "seconds",
    "start",
    "switch",
    "to",
    "tool",
    "vote",
]
