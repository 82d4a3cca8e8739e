"""A `Result` as JSON for other programs. Money is a string of decimal digits, and times are RFC 3339."""

from math import isinf
from typing import Any

from msgspec import Raw
from msgspec.structs import asdict

from quoral.core.encoding.codec import untyped_json
from quoral.core.error_records import ErrorRecord, record_error
from quoral.core.statuses import ExecutionStatus
from quoral.journal.format import FORMAT_VERSION
from quoral.results.launches import Branch, Launch
from quoral.results.pauses import Pause
from quoral.results.plain import shown_events
from quoral.results.result import Result
from quoral.results.spend import Spend
from quoral.results.trace import TraceEntry

_SPEND = ("usd", "is_estimated", "calls", "reused_calls", "tokens", "input_tokens", "output_tokens", "cached_tokens")
_TIMES = ("started_at", "ended_at")
_VERDICT = ("verdict", "accepted_sequence", "rejected_by", "reason")
_BRANCH = (
    "name",
    "index",
    "copy_number",
    "item_index",
    "status",
    *_VERDICT,
    "vote",
    "revisions",
    "is_hedge",
    *_TIMES,
    "output",
)
_LAUNCH = ("path", "join", "rule", "is_quorum_reached", "reason", "group", "deadline", "dropped_items", *_TIMES)
_ENTRY = ("kind", "name", "path", "status", "attempt", *_VERDICT, "notes", "child_ids", *_TIMES)


def outcome_json(result: Result[Any]) -> dict[str, Any]:
    """How it ended, and what it cost."""
    return {
        **_pick(result, "id", "workflow", "status", "finish"),
        "output": Raw(result.output_json) if result.status == ExecutionStatus.FINISHED else None,
        "error": _error(result.error_record),
        "pauses": [pause_json(pause) for pause in result.pauses],
        "spend": _pick(result.spend, *_SPEND),
    }


def result_json(result: Result[Any]) -> dict[str, Any]:
    return {
        **outcome_json(result),
        **_pick(result, "input", "tags", "thread", "origin", *_TIMES, "prompt_version", "model_version"),
        "spend_by_account": _split(result.spend.by_account),
        "spend_by_model": _split(result.spend.by_model),
        "launches": [_launch(launch) for launch in result.launches],
        "trace": [_item(entry, _ENTRY) for entry in result.trace],
        "undo_errors": [{"path": error.path, **(_error(record_error(error)) or {})} for error in result.undo_errors],
        "children": [_pick(child, "id", "workflow", "status") for child in result.children],
    }


def archive_json(result: Result[Any]) -> dict[str, Any]:
    """With the journal of every execution in the tree."""
    journals = {member.id: list(shown_events(member.shared_events)) for member in result.tree}
    return {**result_json(result), "format": FORMAT_VERSION, "journals": journals}


def pause_json(pause: Pause) -> dict[str, Any]:
    return {**asdict(pause), "input": Raw(untyped_json(pause.input))}


def _launch(launch: Launch) -> dict[str, Any]:
    return {
        **_item(launch, _LAUNCH),
        "tally": [{"key": key, "weight": weight} for key, weight in launch.tally.items()],
        "branches": [_branch(branch) for branch in launch.branches],
    }


def _branch(branch: Branch) -> dict[str, Any]:
    score = branch.score
    return {**_item(branch, _BRANCH), "score": str(score) if score is not None and isinf(score) else score}


def _item(item: Launch | Branch | TraceEntry, fields: tuple[str, ...]) -> dict[str, Any]:
    return {**_pick(item, *fields), "error": _error(item.error_record), "spend": _pick(item.spend, *_SPEND)}


def _split(parts: dict[str, Spend]) -> dict[str, Any]:
    return {name: _pick(spend, *_SPEND) for name, spend in parts.items()}


def _error(record: ErrorRecord | None) -> dict[str, str] | None:
    return None if record is None else {"type": record.name, "message": record.message}


def _pick(source: object, *fields: str) -> dict[str, Any]:
    return {field: getattr(source, field) for field in fields}
