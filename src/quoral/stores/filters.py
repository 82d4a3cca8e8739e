"""What narrows each of a store's queries. A filter that is left out, or is `None`, keeps everything."""

from typing import TypedDict

from quoral.core.statuses import ExecutionStatus


class SummaryFilters(TypedDict, total=False):
    workflow: str | None
    status: ExecutionStatus | None
    map_id: str | None
    with_children: bool
    """Without it, only roots are listed."""
    before: str | None
    """The id that ended the previous page."""


class PauseFilters(TypedDict, total=False):
    root_id: str | None
    """Keeps the pauses of one tree."""
    map_id: str | None
    """Keeps those of one map's rows and their descendants."""
    after: str | None
    """The id that ended the previous page."""


class ReadyFilters(TypedDict, total=False):
    root_id: str | None
    only_waiting: bool
    """Keeps the parents that are `waiting`, and have a message or a `wake_at` that is due."""
