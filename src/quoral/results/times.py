"""The journal keeps seconds since the epoch; users read `datetime` and `timedelta`."""

from datetime import UTC, datetime, timedelta


def moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)


def moment_or_none(at: float | None) -> datetime | None:
    return None if at is None else moment(at)


class Timed:
    """Something with a start and an end, either of which may not have come."""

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
