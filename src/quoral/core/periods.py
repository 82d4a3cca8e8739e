"""Calendar periods in UTC. A week begins on Monday."""

from datetime import UTC, date, datetime, timedelta
from typing import Literal

Period = Literal["day", "week", "month"]
PERIODS: tuple[Period, ...] = ("day", "week", "month")


def day_of(time: float) -> date:
    """The day in which `time`, in seconds since the Unix epoch, falls."""
    return datetime.fromtimestamp(time, UTC).date()


def first_day(day: date, per: Period) -> date:
    """The first day of the period that holds `day`."""
    if per == "month":
        return day.replace(day=1)
    return day - timedelta(days=day.weekday()) if per == "week" else day


def period_end(day: date, per: Period) -> datetime:
    """When the period after the one that holds `day` begins."""
    following = first_day(first_day(day, per) + timedelta(days={"day": 1, "week": 7, "month": 31}[per]), per)
    return datetime(following.year, following.month, following.day, tzinfo=UTC)
