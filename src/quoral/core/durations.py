"""Durations are `timedelta`. A bare number is refused, because its unit would be a guess."""

from datetime import timedelta


def seconds(count: float) -> timedelta:
    """A duration of `count` seconds."""
    return timedelta(seconds=count)


def minutes(count: float) -> timedelta:
    """A duration of `count` minutes."""
    return timedelta(minutes=count)


def hours(count: float) -> timedelta:
    """A duration of `count` hours."""
    return timedelta(hours=count)


def check_duration(option: str, value: object) -> None:
    """Refuse anything but `None` or a positive `timedelta`."""
    if value is None:
        return
    if not isinstance(value, timedelta):
        raise TypeError(f"{option} takes a duration such as seconds(30), not {value!r}")
    if value <= timedelta(0):
        raise ValueError(f"{option} must be longer than zero, not {value.total_seconds():g} s")
