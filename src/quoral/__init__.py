"""Run LLM agents in parallel and go on as soon as enough good answers are in."""

from quoral.analysis.workflow import Workflow
from quoral.app.app import App
from quoral.app.batch import Keyed
from quoral.app.handle import Handle
from quoral.app.observers import Observer
from quoral.app.telemetry import Telemetry
from quoral.core.clock import Clock
from quoral.core.context import Context, StepInfo
from quoral.core.durations import hours, minutes, seconds
from quoral.core.errors import (
    ArbiterError,
    BudgetExceededError,
    ChildFailedError,
    ConfigurationError,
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
    ProviderUnreachableError,
    QuestionExpiredError,
    QuoralError,
    QuorumNotReachedError,
    RecordedError,
    StateConflictError,
    StepFailedError,
    StepTimeoutError,
    StoreError,
    UsageError,
    VetoError,
)
from quoral.core.files import File
from quoral.core.money import Budget
from quoral.core.providers import Price, ProviderLimits
from quoral.core.reducer import Reducer
from quoral.core.statuses import BranchStatus, BranchVerdict, ExecutionStatus
from quoral.core.values import Answer, Choice, Failure, Reject, Veto, Vote
from quoral.flow.agents import Agent, ModelArbiter, ModelRouter, PydanticAgent
from quoral.flow.arbiters import Arbiter, any_of, arbiter, on_answer
from quoral.flow.markers import START, From
from quoral.flow.paths import Flow, Path, case_of, finish, for_each, group, optional, parallel, route, start, to
from quoral.flow.routers import router
from quoral.flow.steps import Action, Question, Retry, Step, ThisWorkflow, action
from quoral.flow.tools import Denial, ToolError, ToolRequest, tool
from quoral.journal.events import Token
from quoral.journal.launches import Branch, Launch
from quoral.journal.pauses import Pause
from quoral.journal.result import Result
from quoral.journal.spend import Call, Spend
from quoral.journal.stream import StreamEvent
from quoral.journal.trace import TraceEntry
from quoral.launch.standalone import quorum, vote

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
    "ProviderLimits",
    "ProviderUnreachableError",
    "PydanticAgent",
    "Question",
    "QuestionExpiredError",
    "QuoralError",
    "QuorumNotReachedError",
    "RecordedError",
    "Reducer",
    "Reject",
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
    "case_of",
    "finish",
    "for_each",
    "group",
    "hours",
    "minutes",
    "on_answer",
    "optional",
    "parallel",
    "quorum",
    "route",
    "router",
    "seconds",
    "start",
    "to",
    "tool",
    "vote",
]
