"""`quoral runs`: stored executions. Only `fork` needs the workflow's code."""

import asyncio
import re
import time
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from quoral.cli.copies import fork, import_run
from quoral.cli.options import JsonOption, StoreOption, TagFilterOption
from quoral.cli.output import command_line, json_text, local_time, print_json, print_table, say
from quoral.cli.stores import existing_app, existing_store, store_option
from quoral.core.errors import NotFoundError, UsageError
from quoral.core.statuses import ExecutionStatus
from quoral.core.tags import parse_tags
from quoral.results.export import result_json
from quoral.results.render.wording import count_of, format_cost, format_seconds, one_line
from quoral.results.result import Result
from quoral.results.times import moment
from quoral.stores.contract import Store, Summary
from quoral.stores.texts import Preview, query_words
from quoral.tables.files import file_errors, open_privately

IdArgument = Annotated[str, typer.Argument(metavar="ID", help="An execution's id.", show_default=False)]
WorkflowOption = Annotated[str | None, typer.Option("--workflow", metavar="NAME", help="Only this workflow's.")]
_AGE = re.compile(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([smhdw])")
_QUIET_BATCHES = 40
_PREVIEWS_AT_ONCE = 100
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def list_runs(
    search: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Only those with these words in the input, output or error.")
    ] = None,
    id_prefix: Annotated[str | None, typer.Option(metavar="TEXT", help="Only those whose id begins like this.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="Only those that started then or later.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Only those that had started by then.")] = None,
    workflow: WorkflowOption = None,
    status: Annotated[ExecutionStatus | None, typer.Option(help="Only those with this status.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="ID", help="Only the rows of this batch or map.")] = None,
    tag: TagFilterOption = None,
    thread: Annotated[str | None, typer.Option(metavar="ID", help="Only those of this thread.")] = None,
    children: Annotated[bool, typer.Option("--children", help="List child executions too.")] = False,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=1_000_000, help="How many to list.")] = 20,
    before: Annotated[str | None, typer.Option(metavar="ID", help="Only those older than this one.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List executions, newest first."""
    from quoral.app.listing import parse_period, with_open_calls

    tags, (first, last) = parse_tags(tag), parse_period(since, until)
    if search is not None:
        query_words(search)  # Refuse it before the wait for the index.

    async def read() -> tuple[list[Summary], dict[str, Preview]]:
        async with existing_store(store, or_empty=True) as opened:
            if before is not None and await opened.summary(before) is None:
                raise NotFoundError(f"no execution has the id {before!r}")
            if search is not None:
                await _index_all(opened)
            rows = await opened.summaries(
                text=search,
                id_prefix=id_prefix,
                since=first,
                until=last,
                workflow=workflow,
                status=status,
                map_id=batch,
                tags=tags,
                thread=thread,
                with_children=children,
                before=before,
                limit=limit + 1,
            )
            return await with_open_calls(opened, rows), await _previews(opened, rows)

    found, previews = asyncio.run(read())
    page = found[:limit]
    if as_json:
        print_json([_summary_json(summary, previews[summary.id]) for summary in page])
    elif page:
        headers = ["ID", "WORKFLOW", "STATUS", "TIME", "CALLS", "COST", "STARTED", "INPUT", "OUTCOME"]
        print_table(headers, [_summary_cells(summary, previews[summary.id]) for summary in page])
    else:
        say("no executions")
    if len(found) > limit:
        say(f"there are more: raise --limit, or add --before {page[-1].id}")


def show(
    id: IdArgument,
    everything: Annotated[bool, typer.Option("--all", help="Give every branch and step a row.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draw an execution's timeline, with its outcome and cost."""
    result = asyncio.run(_read(store, id))
    if as_json:
        print_json(result_json(result))
    else:
        from quoral.cli.report import print_details

        print_details(result, everything=everything)


def export(
    id: IdArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write here. A name ending in .html means --html."),
    ] = None,
    as_html: Annotated[bool, typer.Option("--html", help="The timeline, as one self-contained page.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="The result and every journal. The default.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    with_private: Annotated[
        bool, typer.Option("--with-private", help="Include private and excluded fields, which a replay needs.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Write an execution and its children as JSON, or its timeline as HTML."""
    from quoral.results.render.html import page_html

    if as_html and as_json:
        raise UsageError("choose one of --html and --json")
    is_html = as_html or (not as_json and output is not None and output.suffix.lower() in (".html", ".htm"))
    if is_html:
        text = page_html(asyncio.run(_read(store, id)))
    else:
        text = json_text(asyncio.run(_archive(store, id, with_private=with_private))) + "\n"
    if output is None:
        print(text, end="")
        return
    if output.is_file() and not force:
        raise UsageError(f"{output} exists; add --force to replace it")
    with file_errors(output, "write"), open(output, "w", encoding="utf-8", opener=open_privately) as file:
        if output.is_file():  # An export holds every prompt and answer, so a replaced file becomes private too.
            output.chmod(0o600)
        file.write(text)
    say(f"wrote {output}")


def cancel(id: IdArgument, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Cancel an execution and all its children."""

    async def request() -> tuple[bool, ExecutionStatus]:
        async with existing_app(store) as app:
            before = await app.store.summary(id)  # The index can be read even if the journal is damaged.
            after = (await app.cancel(id)).status
            return after.has_ended if before is None else before.status.has_ended and before.is_at_rest, after

    had_ended, after = asyncio.run(request())
    if as_json:
        print_json({"id": id, "status": after, "had_ended": had_ended})
    elif after is ExecutionStatus.UNDOING:
        say(f"{id} is undoing: it is cancelled once a worker with its code has run its undos")
    else:
        say(f"{id} had already ended: it is {after}" if had_ended else f"{id} is {after}")


def retry(id: IdArgument, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Ask a worker to run again what failed. What succeeded is kept."""

    async def request() -> str | None:
        async with existing_app(store) as app:
            await app.retry(id)
            return store_option(app.store)

    address = asyncio.run(request())
    if as_json:
        print_json({"id": id, "is_requested": True})
    else:
        say(f"a worker will retry {id}; without one, run: {command_line('run', 'FILE', '--id', id, store=address)}")


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="How long ago they ended, such as 30d, 12h or 0s.", show_default=False)
    ],
    workflow: WorkflowOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete old executions that have ended, with their children. Unfinished work is never deleted."""
    if (age := _AGE.fullmatch(older_than)) is None:
        raise UsageError(f"--older-than takes a number and one of s, m, h, d and w, such as 30d, not {older_than!r}")
    before = time.time() - timedelta(**{_UNITS[age[2]]: float(age[1])}).total_seconds()

    async def delete() -> int:
        async with existing_store(store, or_empty=True) as opened:
            return await opened.prune(before=before, workflow=workflow, dry_run=dry_run)

    count = asyncio.run(delete())
    if as_json:
        print_json({"pruned": count, "is_dry_run": dry_run})
    else:
        print(f"{'would delete' if dry_run else 'deleted'} {count_of(count, 'execution')}")


async def _index_all(store: Store) -> None:
    batches = 0
    while await store.index_texts():
        if (batches := batches + 1) == _QUIET_BATCHES:
            say("indexing the executions that are new since the last search")


async def _previews(store: Store, rows: list[Summary]) -> dict[str, Preview]:
    """A page at a time, since inputs may be large. A row that was pruned meanwhile has an empty one."""
    previews = {row.id: Preview() for row in rows}
    for first in range(0, len(rows), _PREVIEWS_AT_ONCE):
        previews |= await store.previews([row.id for row in rows[first : first + _PREVIEWS_AT_ONCE]])
    return previews


async def _read(address: str | None, execution_id: str) -> Result[Any]:
    from quoral.app.reading import read_result

    async with existing_store(address) as store:
        return await read_result(store, execution_id)


async def _archive(address: str | None, execution_id: str, *, with_private: bool) -> dict[str, Any]:
    from quoral.app.exports import export_json

    async with existing_store(address) as store:
        document = await export_json(store, execution_id, with_private=with_private)
    if document["omits_private"]:
        say("private and excluded fields were left out; to import or replay it, export it with --with-private")
    return document


def _summary_cells(summary: Summary, preview: Preview) -> list[str]:
    spend = summary.spend
    cost = format_cost(spend.usd, is_estimated=summary.is_spend_estimated, has_unpriced=summary.has_unpriced_calls)
    return [
        summary.id,
        summary.workflow,
        summary.status,
        format_seconds(summary.updated_at - summary.started_at) if summary.status.has_ended else "",
        f"{spend.calls:,}",
        cost if spend.calls else "",
        local_time(moment(summary.started_at)),
        one_line(preview.input, 40),
        one_line(preview.outcome(summary.finish, summary.error), 60),
    ]


def _summary_json(summary: Summary, preview: Preview) -> dict[str, Any]:
    names = ("id", "workflow", "status", "finish", "error", "root_id", "parent_id", "map_id", "tags", "thread")
    return {
        **{name: getattr(summary, name) for name in names},
        "preview": {"input": preview.input, "output": preview.output, "cause": preview.cause},
        "started_at": moment(summary.started_at),
        "ended_at": moment(summary.updated_at) if summary.status.has_ended else None,
        "spend": {
            "usd": None if summary.has_unpriced_calls else summary.spend.usd,
            "is_estimated": summary.is_spend_estimated,
            "calls": summary.spend.calls,
            "tokens": summary.spend.tokens,
        },
    }


COMMANDS = {
    "list": list_runs,
    "show": show,
    "cancel": cancel,
    "retry": retry,
    "fork": fork,
    "export": export,
    "import": import_run,
    "prune": prune,
}
