"""What a join hands to the path after it: answers, failures, the vote, state and history."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from quoral.analysis.plan import Give, Intake
from quoral.core.encoding.codec import CodecError
from quoral.core.errors import StateConflictError
from quoral.core.paths import StepPath
from quoral.core.values import Failure, Vote
from quoral.engine.frame import Frame, turns_since
from quoral.engine.scope import Held, JoinedList, Scope
from quoral.journal.events import BranchEnded
from quoral.rules.keys import tally_by_key


def take_in(scope: Scope, intake: Intake, path: StepPath, answers: Iterable[tuple[Sequence[Give], Scope]]) -> None:
    """Put the answers in `scope`, given in order as what each branch gives and the scope it ended with."""
    for slot in intake.clears:
        scope.pop(slot, None)
    lists: dict[int, list[Held]] = {}
    for slots in intake.lists:
        joined = JoinedList(path)
        lists[slots[0]] = joined.items
        scope.update(dict.fromkeys(slots, joined))
    singles: Scope = {}
    for gives, ended_with in answers:
        for give in gives:
            held = ended_with.get(give.source)
            if held is not None:
                for slot in give.singles:
                    singles.setdefault(slot, held)
                for slot in give.lists:
                    lists[slot].append(held)
                for slot in give.extends:
                    lists[slot] += held.items if isinstance(held, JoinedList) else held.split()
    scope.update(singles)


def merge_into(frame: Frame, branches: Sequence[tuple[str, Frame]], *, step: str, path: StepPath) -> None:
    """Add the state changes and conversation turns of `branches`, which are in listed order, or none of them."""
    if frame.state is not None:
        try:
            frame.state = frame.state.merge([(name, each.state) for name, each in branches if each.state is not None])
        except StateConflictError as error:
            error.step, error.path = step, path
            raise
        except CodecError as error:
            raise StateConflictError(f"the merged state is not valid: {error}", step=step, path=path) from error
    base = frame.history
    for _, branch in branches:
        if branch.history is not base:
            for turns in turns_since(branch.history, base):
                frame.history = frame.history, turns


def failures_of(events: Iterable[BranchEnded], name_of: Callable[[int], str]) -> list[Failure]:
    failures = []
    for event in sorted(events, key=lambda event: event.index):
        if event.error is not None:
            is_wrapper = event.error.name == "StepFailedError" and event.error.cause is not None
            raised = event.error.cause if is_wrapper and event.error.cause else event.error
            failures.append(Failure(name_of(event.index), event.index, raised.name, raised.message))
    return failures


class Ballots(Struct, frozen=True):
    """A won vote, from which each reader gets a `Vote` of its own."""

    winner: Held
    keys: dict[str, object]
    """The key that each JSON text stands for."""
    tally: tuple[tuple[str, float], ...]
    abstained: int
    is_plurality: bool

    def vote(self) -> Vote[object]:
        tally = tally_by_key(self.tally, self.keys)
        return Vote(self.winner.take(), self.keys[self.tally[0][0]], tally, self.abstained, self.is_plurality)
