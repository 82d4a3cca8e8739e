"""What a join hands to the path after it: answers, failures, the vote or ranking, state and history."""

from collections.abc import Iterable, Sequence

from quoral.analysis.plan import Intake
from quoral.core.encoding.codec import CodecError
from quoral.core.errors import StateConflictError
from quoral.core.values import Failure, Ranking, Vote
from quoral.engine.branches import Branches
from quoral.engine.frame import turns_since
from quoral.engine.scope import Held, JoinedList, Made, Scope
from quoral.journal.events import NOTHING, BranchEnded, JoinDecided
from quoral.rules.keys import recorded_key, recorded_tally, tally_by_key


async def take_answers(
    branches: Branches, intake: Intake, answers: Sequence[int], ended: Iterable[BranchEnded]
) -> None:
    """Put these answers in the scope of the launch's path, in order, and the failures among `ended`."""
    await branches.replay(answers)
    scope, path, kinds = branches.parent.scope, branches.path, branches.layout.kinds
    for slot in intake.clears:
        scope.pop(slot, None)
    lists: dict[int, list[Held]] = {}
    for slots in intake.lists:
        joined = JoinedList(path)
        lists[slots[0]] = joined.items
        for slot in slots:
            scope[slot] = joined
    singles: Scope = {}
    accepted = branches.accepted
    for index in answers:
        for give in intake.gives[kinds[index]]:
            held = accepted[index].get(give.source)
            if held is not None:
                for slot in give.singles:
                    singles.setdefault(slot, held)
                for slot in give.lists:
                    lists[slot].append(held)
                for slot in give.extends:
                    lists[slot] += held.items if isinstance(held, JoinedList) else held.split()
    scope.update(singles)
    if intake.failures is not None:
        failures = []
        for event in sorted(ended, key=lambda event: event.index):
            if (error := event.error) is not None:
                raised = error.cause if error.name == "StepFailedError" and error.cause else error
                failures.append(Failure(branches[event.index].name, event.index, raised.name, raised.message))
        scope[intake.failures] = Made(path, failures.copy)


async def merge_changes(branches: Branches, answers: Sequence[int]) -> None:
    """Add these branches' changes to the state and the conversation, in listed order, or none of them."""
    await branches.replay(answers)
    parent, step, path = branches.parent, branches.node.key, branches.path
    changes = [(index, *branches.changes[index]) for index in sorted(answers) if index in branches.changes]
    if parent.state is not None:
        try:
            parent.state = parent.state.merge([(branches.label(index), state) for index, state, _ in changes if state])
        except StateConflictError as error:
            error.step, error.path = step, path
            raise
        except CodecError as error:
            raise StateConflictError(f"the merged state is not valid: {error}", step=step, path=path) from error
    base = parent.history
    for _, _, history in changes:
        for turns in turns_since(history, base):
            parent.history = parent.history, turns


def ranking_of(branches: Branches, decided: JoinDecided, counted: Sequence[BranchEnded]) -> Made:
    """Each reader gets a `Ranking` of its own."""
    (index,) = decided.answers
    scored = {event.index: float(event.score) for event in counted if event.score is not None}
    scores = [scored.get(position) for position in range(len(branches.layout.kinds))]
    slot = branches[index].answer
    assert slot is not None
    winner = branches.accepted[index].get(slot)
    return Made(branches.path, lambda: Ranking(None if winner is None else winner.take(), scored[index], scores.copy()))


async def won_vote(branches: Branches, decided: JoinDecided, counted: Sequence[BranchEnded]) -> Made:
    """Each reader gets a `Vote` of its own."""
    voters = {recorded_key(bytes(event.key)): event.index for event in counted if event.key is not NOTHING}
    await branches.replay(voters.values())
    keys, tally = {text: branches.key_of(index)[0] for text, index in voters.items()}, recorded_tally(decided.tally)
    abstained, slot = sum(event.key is NOTHING for event in counted), branches[decided.answers[0]].answer
    assert slot is not None
    winner = branches.accepted[decided.answers[0]][slot]
    return Made(
        branches.path,
        lambda: Vote(winner.take(), keys[tally[0][0]], tally_by_key(tally, keys), abstained, decided.is_plurality),
    )
