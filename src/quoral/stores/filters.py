"""What narrows each of a store's queries. A filter that is left out, or is `None`, keeps everything."""

from collections.abc import Collection, Mapping
from typing import TypedDict

from quoral.core.statuses import ExecutionStatus


class SummaryFilters(TypedDict, total=False):
    workflow: str | None
    status: ExecutionStatus | None
    map_id: str | None
    thread: str | None
    tags: Mapping[str, str] | None
    """Keeps those that have all of these."""
    text: str | None
    """Keeps those whose input, output or error has all these words, as far as `Store.index_texts` has come."""
    id_prefix: str | None
    since: float | None
    until: float | None
    """These keep the executions that started at or after `since`, and before `until`."""
    is_unfinished: bool | None
    """One that has ended counts as unfinished if it is ready, as after a request to retry."""
    with_children: bool
    """Without it, only roots are listed."""
    before: str | None
    """The id that ended the previous page."""


class PauseFilters(TypedDict, total=False):
    root_id: str | None
    """Keeps the pauses of one tree."""
    workflow: str | None
    name: str | None
    """Keeps those of one question or tool."""
    map_id: str | None
    """Keeps those of one map's rows and their descendants."""
    tags: Mapping[str, str] | None
    """Keeps those of the executions that have all of these."""
    after: str | None
    """The id that ended the previous page."""


class ReadyFilters(TypedDict, total=False):
    root_id: str | None
    only_waiting: bool
    """Keeps the parents that are `waiting`, and have a message or a `wake_at` that is due."""
    flows: Collection[str] | None
    """Keeps the executions that run under one of these digests. One that was stored in format 1 has none."""
    after: float | None
    """For `next_wake`: keeps the times that are later than this."""
