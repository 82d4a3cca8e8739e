"""A vote's tally as one cell of a table."""

import json
from typing import Any

from quoral.results.result import Result
from quoral.tables.json_rows import is_json


def last_tally(result: Result[Any]) -> object:
    """That of the last vote to be decided, won or not. Keys that are lists or objects give `[key, weight]` pairs."""
    votes = [launch for launch in result.launches if launch.join == "vote" and launch.is_decided]
    if not votes:
        return None
    vote = max(reversed(votes), key=lambda launch: launch.span[1] or 0)
    texts = {branch.vote for branch in vote.branches if isinstance(branch.vote, str)}
    pairs = [
        (json.loads(key) if isinstance(key, str) and key not in texts and is_json(key) else key, weight)
        for key, weight in vote.tally.items()
    ]
    pairs = [(key, int(weight) if weight == int(weight) else weight) for key, weight in pairs]
    tally = {key if isinstance(key, str) else json.dumps(key): weight for key, weight in pairs}
    is_flat = len(tally) == len(pairs) and not any(isinstance(key, dict | list | tuple) for key, _ in pairs)
    return tally if is_flat else pairs
