"""The journal keeps seconds since the epoch; users read `datetime` and `timedelta`."""

from datetime import UTC, datetime, timedelta

from quoral.core.error_records import ErrorRecord


def moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)


def moment_or_none(at: float | None) -> datetime | None:
    return None if at is None else moment(at)


class Activity:
    """An execution, launch, branch or trace entry: it may have started, may have ended, and may have failed."""

    __slots__ = ()

    @property
    def span(self) -> tuple[float | None, float | None]:
        """The start and the end, in seconds since the epoch."""
        raise NotImplementedError

    @property
    def started_at(self) -> datetime | None:
        return moment_or_none(self.span[0])

    @property
    def ended_at(self) -> datetime | None:
        return moment_or_none(self.span[1])

    @property
    def duration(self) -> timedelta | None:
        start, end = self.span
        return None if start is None or end is None else timedelta(seconds=end - start)

    @property
    def error_record(self) -> ErrorRecord | None:
        """The error as it is stored."""
        raise NotImplementedError

    @property
    def error(self) -> Exception | None:
        """Why it failed."""
        return None if (record := self.error_record) is None else record.restore()
