"""Where an error began: the step or launch that raised it, in whichever execution of the tree."""

from msgspec import Struct

from quoral.core.error_records import ErrorRecord
from quoral.core.paths import StepPath, nearest
from quoral.journal.events import StepFailed
from quoral.results.untyped import UntypedResult


class ErrorPlace(Struct, frozen=True):
    result: UntypedResult
    path: StepPath


def place_of(result: UntypedResult, error: ErrorRecord | None) -> ErrorPlace | None:
    """Follows `error`, an error of `result`, down through its causes and failed children."""
    found = None
    while error is not None:
        child = None
        for cause in error.chain():
            if (path := _path_of(result, cause)) is not None:
                found = ErrorPlace(result, path)
            if (child := result.children_by_id.get(str(cause.details.get("child_id")))) is not None:
                break
        if child is None:
            break
        result, error = child, child.error_record
    return found


def _path_of(result: UntypedResult, error: ErrorRecord) -> StepPath | None:
    history = result.view.history
    if not any(kind.startswith("quoral.") for kind in error.classes):
        return None
    if isinstance(named := error.details.get("path"), str) and (path := StepPath(named)):
        if path in history.launches:
            return path
        step = nearest(history.attempts, path)
        return result.view.branch_around(path) or None if step is None else step.started.path
    # A limit or a refused key names no step.
    for path, attempt in reversed(history.attempts.items()):
        if isinstance(attempt.ended, StepFailed) and attempt.ended.error.message == error.message:
            return path
    return None
