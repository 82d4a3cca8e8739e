"""The `revision` of an output row: a digest of the flows, prompts and models that made it.

The store refuses to continue a batch that has changed. Once rows are pruned, only their revision can show a change.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any

from quoral.journal.events import ExecutionContinued, ExecutionStarted
from quoral.results.result import Result

Versions = Mapping[str, tuple[str, str, str]]
"""By workflow: the digests of its flow, of its prompts and of its models."""


def revision_of(today: Versions, result: Result[Any] | None = None) -> str:
    """That of `result`, or else of today's code. A child workflow that did not run counts as it is today."""
    versions = dict(today)
    for member in () if result is None else result.tree:
        flow = prompts = models = ""
        for event in member.events:
            if isinstance(event, ExecutionStarted | ExecutionContinued):
                flow = event.flow if isinstance(event, ExecutionStarted) else flow
                prompts, models = event.prompt_version or prompts, event.model_version or models
        if member.workflow in versions:
            versions[member.workflow] = flow, prompts, models
    return _digest(tuple(sorted(versions.items())))


@cache
def _digest(versions: object) -> str:
    return "r" + hashlib.blake2b(repr(versions).encode(), digest_size=4).hexdigest()  # A spreadsheet sees no number.
