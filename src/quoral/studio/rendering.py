"""The templates and their filters. Whatever a template prints is escaped, unless it is `Markup`."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import json

from quoral.core.encoding.stored import plain_value
from quoral.core.statuses import ExecutionStatus
from quoral.results.render.html import timeline_html
from quoral.results.render.summary import step_note
from quoral.results.render.timeline import Timeline, TimelineRow, input_preview
from quoral.results.render.wording import count_of, distinct_labels, format_cost, format_seconds, one_line, plain
from quoral.results.times import moment
from quoral.stores.contract import Summary
from quoral.stores.texts import is_plain_text

_MOST_FIELDS = 40
_GIST_CHARS = 160
_RETRY_WATCH_MS = 3000


def link(page: str, /, **query: object) -> str:
    """A relative address, which keeps the token out of the page."""
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{page}?{given}" if given else page


def _row_link(row: TimelineRow) -> str | None:
    if row.kind == "child":
        return link("execution", id=row.execution_id)
    if row.kind == "omitted" and row.state:
        return link("launch", id=row.execution_id, path=row.path, state=row.state)
    if row.start is None and row.kind != "omitted":
        return None
    return link("launch" if row.kind == "launch" else "step", id=row.execution_id, path=row.path)


def _draw(timeline: Timeline) -> Markup:
    return Markup(timeline_html(timeline, _row_link))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.format(json.encode(value)).decode()


def _field_text(value: object) -> str:
    return value if is_plain_text(value) else json.format(json.encode(value)).decode()


def _fields(value: object) -> Iterator[tuple[str | None, str]]:
    """An object field by field, so that its texts read as texts. Anything else is one field with no name."""
    if isinstance(value, dict) and 0 < len(value) <= _MOST_FIELDS:
        yield from ((name, _field_text(field)) for name, field in value.items())
    else:
        yield None, _as_text(value)


def _flat(value: object) -> str:
    if not isinstance(value, dict):
        return _field_text(value)
    return "; ".join(text if name is None else f"{name}: {text}" for name, text in _fields(value))


def _gist(value: object, limit: int = _GIST_CHARS) -> str:
    return one_line(_flat(value), limit)


def _contrasted(pair: tuple[object, object]) -> list[str]:
    """A line for each of two values that shows how they differ: of objects, the changed fields, the shortest first."""
    a, b = pair
    if not (isinstance(a, dict) and isinstance(b, dict)):
        texts = [" ".join(_flat(value).split()) for value in pair]
        if texts[0] == texts[1]:
            texts = [json.encode(value).decode() for value in pair]
        return texts if texts[0] == texts[1] else distinct_labels(texts, _GIST_CHARS)
    changed = [name for name in a | b if name not in a or name not in b or json.encode(a[name]) != json.encode(b[name])]
    parts = {name: _contrasted((a.get(name, "(absent)"), b.get(name, "(absent)"))) for name in changed[:_MOST_FIELDS]}
    names = sorted(parts, key=lambda name: sum(map(len, parts[name])))
    return [one_line("; ".join(f"{name}: {parts[name][side]}" for name in names), 3 * _GIST_CHARS) for side in (0, 1)]


def _summary_cost(summary: Summary) -> str:
    estimated, unpriced = summary.is_spend_estimated, summary.has_unpriced_calls
    return format_cost(summary.spend.usd, is_estimated=estimated, has_unpriced=unpriced)


def _refresh(status: ExecutionStatus, milliseconds: int) -> int:
    """How often a page updates, or 0 for never. What failed or was cancelled may yet be retried elsewhere."""
    if status is ExecutionStatus.FINISHED:
        return 0
    return _RETRY_WATCH_MS if status.has_ended else milliseconds


def _visible(value: Any) -> Any:
    """Spell out the characters that would hide or reorder stored text."""
    return plain(value.replace("\r\n", "\n")) if isinstance(value, str) and not isinstance(value, Markup) else value


TEMPLATES = Environment(
    loader=PackageLoader("quoral.studio"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals["link"] = link
TEMPLATES.filters.update(
    count_of=count_of,
    decoded=json.decode,
    plain_value=plain_value,
    draw=_draw,
    fields=_fields,
    gist=_gist,
    contrasted=_contrasted,
    grouped="{:,}".format,
    input_preview=input_preview,
    local_time=lambda at: f"{moment(at).astimezone():%Y-%m-%d %H:%M:%S}",
    one_line=one_line,
    percent="{:.0%}".format,
    refresh=_refresh,
    seconds=format_seconds,
    step_note=step_note,
    summary_cost=_summary_cost,
)
