"""The fixed tables of types that the exact form stores as one leaf. Reading one imports nothing."""

import re
import sys
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cache
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

from quoral.core.encoding.stored import TAG


class Scalar(NamedTuple):
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _base64(data: bytes) -> str:
    return urlsafe_b64encode(data).decode()


_known_zones = cache(available_timezones)


def _zone(key: str) -> ZoneInfo:
    if key not in _known_zones():
        raise ValueError(f"this machine does not know the time zone {key!r}")
    return ZoneInfo(key)


_SCALARS: dict[type, Scalar] = {
    float: Scalar(lambda number: str(Decimal(number)), float),
    bytes: Scalar(_base64, urlsafe_b64decode),
    bytearray: Scalar(_base64, lambda text: bytearray(urlsafe_b64decode(text))),
    datetime: Scalar(datetime.isoformat, datetime.fromisoformat),
    date: Scalar(date.isoformat, date.fromisoformat),
    time: Scalar(time.isoformat, time.fromisoformat),
    timedelta: Scalar(to_jsonable_python, SchemaValidator(core_schema.timedelta_schema()).validate_python),
    ZoneInfo: Scalar(str, _zone),
    re.Pattern: Scalar(lambda pattern: pattern.pattern, str),
    **{cls: Scalar(str, cls) for cls in (Decimal, Fraction, complex, UUID, Path, PurePosixPath, PureWindowsPath)},
    **{cls: Scalar(str, cls) for cls in (IPv4Interface, IPv4Address, IPv4Network)},
    **{cls: Scalar(str, cls) for cls in (IPv6Interface, IPv6Address, IPv6Network)},
}
_BY_NAME = {cls.__name__: scalar for cls, scalar in _SCALARS.items()}
_OF_LIBRARIES: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "NaTType": ("pandas", lambda _: None, lambda pandas, _: pandas.NaT),
    "NAType": ("pandas", lambda _: None, lambda pandas, _: pandas.NA),
    "Timestamp": ("pandas", lambda moment: moment.isoformat(), lambda pandas, text: pandas.Timestamp(text)),
    "Timedelta": ("pandas", str, lambda pandas, text: pandas.Timedelta(text)),
    "datetime64": ("numpy", str, lambda numpy, text: numpy.datetime64(text)),
    "timedelta64": (
        "numpy",
        lambda span: [int(span.view("int64")), span.dtype.name],
        lambda numpy, parts: numpy.int64(parts[0]).view(numpy.dtype(parts[1])),
    ),
}
"""Cells of a DataFrame that no standard type can hold: the library, how to write one, and how to read it."""


def _zone_name(value: datetime | time) -> str | None:
    if isinstance(value.tzinfo, ZoneInfo):
        return value.tzinfo.key if value.tzinfo.key in _known_zones() else None
    if not has_changing_offset(value):
        return None
    # The only public trace of a `dateutil` zone's name is the file in its `repr`.
    name = repr(value.tzinfo).removeprefix("tzfile('").removesuffix("')").rpartition("zoneinfo/")[2]
    is_known = name in _known_zones() and value.replace(tzinfo=ZoneInfo(name)).utcoffset() == value.utcoffset()
    return name if is_known else None


def has_changing_offset(value: datetime | time) -> bool:
    """Whether its zone has another offset in some month of its year, so that one offset cannot stand for the zone."""
    if not isinstance(value, datetime) or value.tzinfo is None or isinstance(value.tzinfo, timezone):
        return False
    months = (datetime(value.year, month, 15, tzinfo=value.tzinfo) for month in range(1, 13))
    return any(moment.utcoffset() != value.utcoffset() for moment in months)


def scalar_tree(value: Any) -> dict[str, Any] | None:
    """The tree of `value`, if the table has its type or a base type that holds all of it."""
    name = type(value).__name__
    library, write, _ = _OF_LIBRARIES.get(name, (None, str, None))
    own = {TAG: name, "value": write(value)} if library == type(value).__module__.partition(".")[0] else None
    cls = next((cls for cls in type(value).__mro__ if cls in _SCALARS), None)
    if own is not None and (cls is None or own["value"] is None):
        return own
    if cls is None or (isinstance(value, re.Pattern) and not isinstance(value.pattern, str)):
        return None
    tree: dict[str, Any] = {TAG: cls.__name__, "value": _SCALARS[cls].write(value)}
    if isinstance(value, re.Pattern):
        tree["flags"] = int(value.flags)
    elif isinstance(value, datetime | time) and (zone := _zone_name(value)):
        tree |= {"zone": zone, "fold": value.fold}
    if cls is type(value) or (read_scalar(tree) == value and not getattr(value, "nanoseconds", 0)):
        return tree
    return own and tree | own


def read_scalar(tree: dict[str, Any]) -> Any:
    if tree[TAG] in _OF_LIBRARIES:
        library, _, read = _OF_LIBRARIES[tree[TAG]]
        if library not in sys.modules:
            raise ValueError(f"it holds a {tree[TAG]}, and {library} is not loaded; import {library}")
        value = read(sys.modules[library], tree["value"])
        return value.tz_convert(_zone(tree["zone"])) if "zone" in tree else value
    if tree[TAG] not in _BY_NAME:
        raise ValueError(f"{tree[TAG]!r} is not a kind of value that this version stores")
    value = _BY_NAME[tree[TAG]].read(tree["value"])
    if "flags" in tree:
        return re.compile(value, tree["flags"])
    return value.replace(tzinfo=_zone(tree["zone"]), fold=tree["fold"]) if "zone" in tree else value
