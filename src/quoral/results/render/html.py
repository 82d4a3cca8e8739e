"""A timeline as HTML that needs no script and no network. Every piece of stored text is escaped."""

from collections.abc import Callable
from html import escape
from importlib.resources import files

import msgspec

from quoral.core.error_records import describe_error
from quoral.core.statuses import ExecutionStatus
from quoral.results.render.summary import headline
from quoral.results.render.timeline import Timeline, TimelineRow, lay_out
from quoral.results.render.wording import format_seconds, plain
from quoral.results.untyped import UntypedResult

STYLE = files("quoral.results.render").joinpath("timeline.css").read_text(encoding="utf-8")
_MAX_VALUE_CHARS = 20_000
_MARK_NAMES = {
    "decision": "decision",
    "deadline": "deadline",
    "beyond": "deadline, beyond the right edge",
    "hedge": "overdue, so a hedge may start",
}

Link = Callable[[TimelineRow], str | None]


def timeline_html(timeline: Timeline, link: Link | None = None) -> str:
    """A fragment that `STYLE` styles. `link` gives the address that a row's label leads to."""
    ticks = "".join(f"<span>{format_seconds(timeline.seconds * part) if part else 0}</span>" for part in (0, 0.5, 1))
    axis = f'<div class="q-row q-head"><span>step</span><span class="q-axis">{ticks}</span>'
    axis += '<span>state</span><span class="q-number">time</span><span class="q-number">cost</span></div>'
    rows = "".join(_row(timeline, row, 0, link) for row in timeline.rows)
    marks = [mark for _, row in timeline.flatten() for mark in row.marks]
    kinds = {"beyond" if mark.is_beyond else mark.kind for mark in marks}
    legend = "".join(
        f'<span><i class="q-mark q-{kind}"></i>{name}</span>' for kind, name in _MARK_NAMES.items() if kind in kinds
    )
    return f'<div class="q-timeline">{axis}{rows}<div class="q-legend">{legend}</div></div>'


def result_html(result: UntypedResult) -> str:
    """A fragment with its own style: the headline, the timeline, and the output, error or pauses."""
    parts = [f'<p class="q-title">{escape(headline(result))}</p>', timeline_html(lay_out(result))]
    if result.status == ExecutionStatus.FINISHED:
        parts.append(_block("Output", msgspec.json.format(result.output_json).decode()))
    if result.error is not None:
        parts.append(_block("Error", describe_error(result.error)))
    if result.pauses:
        parts.append(_block("Waits for", "\n".join(f"{pause.name} ({pause.id})" for pause in result.pauses)))
    return f'<style>{STYLE}</style><div class="q-result">{"".join(parts)}</div>'


def page_html(result: UntypedResult) -> str:
    """A whole document."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(plain(f'{result.workflow} {result.id}'))}</title></head>"
        f'<body style="max-width:76rem;margin:2rem auto;padding:0 1rem">{result_html(result)}</body></html>\n'
    )


def _block(title: str, text: str) -> str:
    shown = text if len(text) <= _MAX_VALUE_CHARS else f"{text[:_MAX_VALUE_CHARS]}…"
    return f'<p class="q-title">{title}</p><pre>{escape(plain(shown))}</pre>'


def _row(timeline: Timeline, row: TimelineRow, depth: int, link: Link | None) -> str:
    label = escape(row.label)
    if link is not None and (address := link(row)):
        label = f'<a href="{escape(address)}">{label}</a>'
    cells = (
        f'<span class="q-label" style="--depth:{depth}" title="{escape(row.label)}">{label}</span>'
        f'<span class="q-track">{_track(timeline, row)}</span><span class="q-state">{row.state}</span>'
        f'<span class="q-number">{"" if row.seconds is None else format_seconds(row.seconds)}</span>'
        f'<span class="q-number">{escape(row.cost)}</span>'
    )
    is_folded = depth > 1 and any(inner.kind == "child" for inner in row.rows)
    details = [row.detail, row.rows[0].detail if is_folded and row.child_id else ""]
    if detail := "; ".join(filter(None, details)):
        cells += f'<span class="q-detail">{escape(detail)}</span>'
    classes = f"q-row q-{row.kind} q-is-{row.state.replace(' ', '-')}"
    if not row.rows:
        return f'<div class="{classes}">{cells}</div>'
    below = "".join(_row(timeline, inner, depth + 1, link) for inner in row.rows)
    key = escape(f"{row.kind}:{row.execution_id}:{row.path}")
    summary = f'<summary class="{classes}">{cells}</summary>'
    return f'<details data-key="{key}"{"" if is_folded else " open"}>{summary}{below}</details>'


def _track(timeline: Timeline, row: TimelineRow) -> str:
    pieces = []
    if row.start is not None and row.end is not None:
        left, right = timeline.share(row.start), timeline.share(row.end)
        pieces.append(f'<i class="q-bar" style="left:{left:.2%};width:{right - left:.2%}"></i>')
    for mark in row.marks:
        title = f"{_MARK_NAMES[mark.kind]} at {format_seconds(mark.at)}"
        classes = f"q-mark q-{mark.kind}{' q-beyond' * mark.is_beyond}"
        pieces.append(f'<i class="{classes}" style="left:{timeline.share(mark.at):.2%}" title="{title}"></i>')
    return "".join(pieces)
