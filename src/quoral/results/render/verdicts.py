"""What became of the answer that one attempt at a step gave."""

from msgspec import Struct

from quoral.core.paths import branches_above, revision_beside, split_revision
from quoral.results.history import Attempt
from quoral.results.launches import Branch
from quoral.results.render.summary import branch_note, rejection_note
from quoral.results.render.wording import one_line
from quoral.results.untyped import UntypedResult


class StepVerdict(Struct, frozen=True):
    outcome: str
    note: str
    branch: Branch | None = None
    """Set if this is the answer with which its branch ended."""


def verdict_on(result: UntypedResult, attempt: Attempt) -> StepVerdict | None:
    """`None` if no join or arbiter has judged it. An answer that was revised or retried keeps its rejection."""
    place = next(branches_above(result.launches_by_path, attempt.started.path), None)
    if place is None or not attempt.gave_value:
        return None
    branch = place[0].branches[place[1]]
    is_latest = branch.answer_source is attempt
    if is_latest and branch.verdict is not None:
        return StepVerdict(branch.outcome, branch_note(branch), branch)
    checks = (check.checked for check in result.view.checks_of(attempt))
    against = [check for check in checks if check is not None and not check.is_accepted]
    agent, revision = split_revision(attempt.started.path)
    if not against or (is_latest and revision_beside(agent, revision + 1) not in result.view.history.attempts):
        return None
    last = against[-1]
    return StepVerdict("rejected", one_line(rejection_note([c.arbiter for c in against], last.reason, last.is_veto)))
