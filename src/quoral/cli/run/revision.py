"""The `revision` of an output row: a digest of the flows, prompts and models that made it.

The store refuses to continue a batch that has changed. Once rows are pruned, only their revision can show a change.
"""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any

from quoral.engine.fit.fit import flow_of
from quoral.journal.events import ExecutionContinued, ExecutionStarted
from quoral.results.result import Result

Versions = Mapping[str, tuple[str, str, str, Mapping[str, str]]]
"""By workflow: the digests of its flow, of its prompts and of its models, and the version of each model step."""


def revision_of(today: Versions, result: Result[Any] | None = None) -> str:
    """That of `result`, or else of today's code. A child workflow that did not run counts as it is today."""
    versions = dict(today)
    for member in () if result is None else result.tree:
        if member.workflow not in today:
            continue
        flow, prompts, models = flow_of(member.shared_events), "", ""
        steps = today[member.workflow][3]  # Format 1 did not record these.
        for event in member.shared_events:
            if isinstance(event, ExecutionStarted | ExecutionContinued):
                prompts, models = event.prompt_version or prompts, event.model_version or models
                steps = event.settings_versions or steps
        versions[member.workflow] = flow, prompts, models, steps
    return _digest(tuple((name, *own, *sorted(steps.items())) for name, (*own, steps) in sorted(versions.items())))


@cache
def _digest(versions: object) -> str:
    return "r" + hashlib.blake2b(repr(versions).encode(), digest_size=4).hexdigest()  # A spreadsheet sees no number.
