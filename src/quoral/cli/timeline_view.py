"""A timeline for the terminal."""

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from quoral.results.render.timeline import Timeline, TimelineRow
from quoral.results.render.wording import format_seconds

_COLOURS = {
    **dict.fromkeys(("counted", "won", "reached"), "green"),
    **dict.fromkeys(("finished", "joined", "voted"), "blue"),
    **dict.fromkeys(("failed", "skipped"), "red"),
    **dict.fromkeys(("paused", "waiting", "surplus"), "magenta"),
    **dict.fromkeys(("dissented", "outscored", "unused"), "bright_cyan"),
    "rejected": "yellow",
    "running": "cyan",
}
_MARKS = {"decision": ("│", "bold"), "deadline": ("┊", "bold red"), "hedge": ("»", "bold yellow")}
_MAX_LABEL = 32
_MAX_TRACK = 48
_MIN_NOTE = 24


class TimelineView:
    """Given `max_lines`, it keeps the end of the timeline, which is where a run is."""

    def __init__(self, timeline: Timeline, *, max_lines: int | None = None) -> None:
        self._timeline = timeline
        self._max_lines = max_lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = list(self._timeline.flatten())
        if not rows:
            return
        labels = [Text("  " * min(depth, 8) + row.label, style=_label_style(row)) for depth, row in rows]
        facts = _facts([row for _, row in rows])
        label_width = min(max(label.cell_len for label in labels), _MAX_LABEL, options.max_width // 3)
        room = options.max_width - label_width - facts[0].cell_len - 4
        note_width = min(max(len(_note(row)) for _, row in rows) + 2, room - _MIN_NOTE)
        track_width = max(4, min(_MAX_TRACK, room - note_width if note_width >= _MIN_NOTE else room))
        lines: list[Text] = []
        for (_, row), label, fact in zip(rows, labels, facts, strict=True):
            label.truncate(label_width, overflow="ellipsis", pad=True)
            line = Text("  ").join([label, self._track(row, track_width), fact])
            lines += _with_note(line, Text(_note(row), style="dim"), label_width + 2, console, options.max_width)
        lines += self._legend([row for _, row in rows], label_width + 2)
        for line in lines[-self._max_lines :] if self._max_lines else lines:
            line.rstrip()
            line.truncate(options.max_width, overflow="ellipsis")
            yield line

    def _track(self, row: TimelineRow, width: int) -> Text:
        cells = [(" ", "")] * width
        if row.start is not None and row.end is not None:
            first, last = self._column(row.start, width), self._column(row.end, width)
            glyph = "─" if row.kind in ("launch", "child") else "━" if _is_solid(row) else "╌"
            cells[first : last + 1] = [(glyph, _colour(row))] * (last + 1 - first)
        for mark in row.marks:
            if not mark.is_beyond:  # The note gives it.
                cells[self._column(mark.at, width)] = _MARKS[mark.kind]
        return Text.assemble(*cells)

    def _column(self, at: float, width: int) -> int:
        return round(self._timeline.share(at) * (width - 1))

    def _legend(self, rows: list[TimelineRow], indent: int) -> list[Text]:
        kinds = {mark.kind for row in rows for mark in row.marks if not mark.is_beyond}
        keys = [Text.assemble(mark, (f" {kind}", "dim")) for kind, mark in _MARKS.items() if kind in kinds]
        return [Text(" " * indent) + Text("   ").join(keys)] if keys else []


def _facts(rows: list[TimelineRow]) -> list[Text]:
    times = ["" if row.seconds is None else format_seconds(row.seconds) for row in rows]
    costs = [row.cost for row in rows]
    state_width, time_width, cost_width = (max(map(len, column)) for column in ([r.state for r in rows], times, costs))
    return [
        Text.assemble(
            (row.state.ljust(state_width), _colour(row)),
            f"  {time:>{time_width}}",
            f"  {cost:>{cost_width}}" if cost_width else "",
        )
        for row, time, cost in zip(rows, times, costs, strict=True)
    ]


def _note(row: TimelineRow) -> str:
    return "; ".join(filter(None, [row.detail, row.child_id and f"child {row.child_id}"]))


def _with_note(line: Text, note: Text, indent: int, console: Console, width: int) -> list[Text]:
    if line.cell_len + 2 + note.cell_len <= width or not note:
        return [Text("  ").join([line, note])]
    return [line, *(Text(" " * indent) + piece for piece in note.wrap(console, max(10, width - indent)))]


def _is_solid(row: TimelineRow) -> bool:
    return row.state not in ("cancelled", "paused", "waiting", "interrupted", "undoing")


def _colour(row: TimelineRow) -> str:
    return _COLOURS.get(row.state, "dim")


def _label_style(row: TimelineRow) -> str:
    return {"launch": "bold", "child": "bold", "omitted": "dim"}.get(row.kind, "")
