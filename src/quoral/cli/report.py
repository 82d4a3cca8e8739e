"""An execution on a terminal: live while it runs, and in full afterwards."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from quoral.cli.output import console, json_text, local_time
from quoral.cli.timeline_view import TimelineView
from quoral.core.error_records import describe_error
from quoral.core.errors import QuoralError
from quoral.core.statuses import ExecutionStatus
from quoral.results.render.summary import headline
from quoral.results.render.timeline import lay_out
from quoral.results.render.wording import one_line, plain
from quoral.results.result import Result
from quoral.results.times import moment

_FRAME_SECONDS = 0.1
_IDLE_FACTOR = 10
"""The view waits this many times as long as a frame took to draw, so that watching a large run barely slows it."""
_MAX_OUTPUT_CHARS = 4_000
_MAX_TRACEBACKS = 3


@asynccontextmanager
async def live_view(read: Callable[[], Awaitable[Result[Any]]]) -> AsyncIterator[None]:
    """Keep the timeline of what `read` gives on standard error, and take it away at the end."""
    terminal = console(stderr=True)

    async def draw(live: Live) -> None:
        rest = _FRAME_SECONDS
        while True:
            await asyncio.sleep(rest)
            began = time.process_time()
            with suppress(QuoralError):  # The run itself reports a store that fails.
                live.update(_frame(await read(), max_lines=max(1, terminal.height - 3)), refresh=True)
            rest = max(_FRAME_SECONDS, (time.process_time() - began) * _IDLE_FACTOR)

    with Live(console=terminal, auto_refresh=False, transient=True) as live:
        drawing = asyncio.create_task(draw(live))
        try:
            yield
        finally:
            drawing.cancel()
            await asyncio.wait([drawing])


def print_frame(result: Result[Any]) -> None:
    """Print the last frame of the live view on standard error."""
    console(stderr=True).print(_frame(result))


def print_details(result: Result[Any], *, everything: bool) -> None:
    """Print the timeline, input, spend and outcome. Unless `everything`, long parts are cut."""
    most = {"max_branches": sys.maxsize, "max_rows": sys.maxsize} if everything else {"max_branches": 20}
    parts: list[RenderableType] = [
        Text(headline(result), style="bold"),
        Text(f"started {local_time(moment(result.span[0]))}\n", style="dim"),
        TimelineView(lay_out(result, now=time.time(), **most)),
        *_section("input", one_line(json_text(result.input), 400)),
        *_section("spend", "\n".join(f"{name}: {spend}" for name, spend in result.spend.by_account.items())),
        *_section("waits for", "\n".join(f"{pause.name} ({pause.id})" for pause in result.pauses)),
    ]
    if result.error is not None:
        parts += _section("error", describe_error(result.error))
    parts += _tracebacks(result, everything=everything)
    if result.status == ExecutionStatus.FINISHED:
        output = msgspec.json.format(result.output_json).decode()
        if len(output) > _MAX_OUTPUT_CHARS and not everything:
            output = f"{output[:_MAX_OUTPUT_CHARS]}… (--all shows the rest)"
        parts += _section(f"output ({result.finish})", output)
    console().print(Group(*parts), soft_wrap=True)


def _tracebacks(result: Result[Any], *, everything: bool) -> list[RenderableType]:
    """Each different one once: of the execution's error, then of the failures that it went on without."""
    failures = [(result.workflow, result.error_record)]
    failures += [(entry.name, entry.error_record) for member in result.tree for entry in member.trace]
    found: dict[tuple[str, ...], list[RenderableType]] = {}
    for name, record in failures:
        if record is not None and (frames := tuple(link.traceback for link in record.chain() if link.traceback)):
            found.setdefault(frames, _section(f"where {name} failed", record.format_traceback()))
    shown = list(found.values())[: None if everything else _MAX_TRACEBACKS]
    rest = [Text(f"\nand {len(found) - len(shown)} more (--all shows them)")] if len(found) > len(shown) else []
    return [*(part for section in shown for part in section), *rest]


def _frame(result: Result[Any], *, max_lines: int | None = None) -> RenderableType:
    timeline = lay_out(result, now=time.time(), max_branches=12, max_rows=40)
    return Group(TimelineView(timeline, max_lines=max_lines), Text(headline(result), style="bold"))


def _section(title: str, text: str) -> list[RenderableType]:
    return [Text(f"\n{plain(title)}", style="bold"), Text(plain(text))] if text else []
