"""Tags: names and values that a caller attaches to a tree of executions."""

import re
from collections.abc import Iterable, Mapping

from quoral.core.checks import check_identifier
from quoral.core.errors import UsageError

MAX_TAGS = 32
_NAME = re.compile(r"[\w.:/-]{1,64}")


def checked_tags(tags: Mapping[str, str] | None) -> dict[str, str]:
    """A copy of `tags`. Raises `TypeError` or `UsageError` for what cannot be stored or searched for."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping):
        raise TypeError(f'tags takes a mapping, such as {{"customer": "acme"}}, not {type(tags).__name__}')
    if len(tags) > MAX_TAGS:
        raise UsageError(f"an execution has at most {MAX_TAGS} tags, not {len(tags):,}")
    for name, value in tags.items():
        check_tag_name(name)
        check_identifier(f"the value of the tag {name!r}", value, UsageError)
    return dict(tags)


def check_tag_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a tag's name is a string, not {name!r}")
    if not _NAME.fullmatch(name):
        raise UsageError(f"a tag's name has 1 to 64 letters, digits and any of _ . : / -, not {name[:80]!r}")


def parse_tags(written: Iterable[str] | None) -> dict[str, str]:
    """The tags that are written as `NAME=VALUE`. Raises `UsageError`."""
    tags: dict[str, str] = {}
    for text in written or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"a tag is written NAME=VALUE, such as customer=acme, not {text[:80]!r}")
        if tags.setdefault(name, value) != value:
            raise UsageError(f"the tag {name!r} is given twice, with different values")
    return checked_tags(tags)


def written_tags(tags: Mapping[str, str]) -> list[str]:
    """Each tag as `NAME=VALUE`. A name holds no `=`, so no two tags are written alike."""
    return [f"{name}={value}" for name, value in tags.items()]
