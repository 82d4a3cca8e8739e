"""What each join must decide, worked out from scratch after every answer. It shares no code with the rules."""

from collections import Counter
from math import inf

from quoral.core.joins import JoinAll, JoinBest, JoinGroups, JoinQuorum


def decide(join, names, ended, *, is_expired=False):
    """`(is_reached, answers, group)` after these `BranchEnded` events, or `None` while the launch is open."""
    counted = [event for event in ended if event.status == "finished" and not event.rejected_by]
    answers = [event.index for event in counted]
    done = {event.index for event in ended}
    left = [] if is_expired else [name for index, name in enumerate(names) if index not in done]
    if any(event.status == "failed" or event.is_veto for event in ended):
        return False, answers, None
    if isinstance(join, JoinAll):
        return None if left else (True, answers, None)
    if isinstance(join, JoinQuorum):
        is_open = left and len(answers) < join.max and len(answers) + len(left) >= join.min
        return None if is_open else (len(answers) >= join.min, answers, None)
    if isinstance(join, JoinBest):
        return _decide_best(join, counted, len(left))
    if isinstance(join, JoinGroups):
        return _decide_groups(join, names, answers, left)
    return _decide_vote(join, len(names), counted, len(left))


def _decide_best(join, counted, left):
    good = [event.index for event in counted if join.enough is not None and event.score >= join.enough]
    if good:
        return True, good[:1], None
    if left and (join.enough is not None or len(counted) + left >= join.min):
        return None
    if len(counted) < join.min:
        return False, [event.index for event in counted], None
    return True, [min(counted, key=lambda event: (-event.score, event.index)).index], None


def _decide_groups(join, names, answers, left):
    given = [names[index] for index in answers]
    complete, possible = [], []
    for position, group in enumerate(join.groups):
        places, rank = Counter(group.members), group.priority or inf
        if places <= Counter(given):
            when = next(count for count in range(len(given) + 1) if places <= Counter(given[:count]))
            complete.append((rank, when, position))
        elif places <= Counter(given + left):
            possible.append(rank)
    if not complete:
        return None if possible else (False, answers, None)
    rank, _, position = min(complete)
    if any(other < rank for other in possible):
        return None
    return True, [index for index in answers if names[index] in join.groups[position].members], position


def _decide_vote(join, width, counted, left):
    voters = {}
    for event in counted:
        if bytes(event.key) != b"null":
            voters.setdefault(bytes(event.key), []).append(event.index)
    ranking = sorted(voters.values(), key=lambda indexes: (-len(indexes), min(indexes)))
    top, second, *_ = *map(len, ranking), 0, 0

    def wins(votes):
        return votes - second >= join.lead if join.lead else votes >= (join.agree or width // 2 + 1)

    if wins(top) or (join.or_plurality and not left and top):
        return True, [min(ranking[0])], None
    if left and (join.or_plurality or wins(top + left)):
        return None
    return False, [event.index for event in counted], None
