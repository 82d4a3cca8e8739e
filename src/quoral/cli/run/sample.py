"""The work of `quoral record`: picks the rows, states what they will cost, and runs them."""

import hashlib
import heapq
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from decimal import Decimal
from typing import Any

from msgspec import Struct

from quoral.analysis.plan import LaunchNode, Node, StepNode
from quoral.app.batch import Keyed
from quoral.cli.asking import read_line
from quoral.cli.hosting import CommandJob, HostedApp
from quoral.cli.output import FAILED, MISUSED, command_line, say
from quoral.cli.run.ids import check_keys, default_batch_id
from quoral.cli.run.rows import BatchRows
from quoral.cli.stores import store_option
from quoral.core.errors import InputError
from quoral.flow.steps import Step
from quoral.results.render.wording import count_of, format_cost, one_line
from quoral.results.result import Result
from quoral.results.spend import Spend
from quoral.tuning.executions import stored_results
from quoral.tuning.stored_votes import describe_failures, failures_in, ran_every_branch

_FIRST_ROWS = 3
_OVERRUN = 1.5
_CHARACTERS_IN_A_TOKEN = 3
_ASSUMED_OUTPUT_TOKENS = 500
_MOST_FAILURES = 10


class _RowCost(Struct, frozen=True):
    """The mean cost of a row."""

    calls: float
    tokens: float
    usd: float
    has_unpriced: bool
    basis: str

    def exceeds(self, stated: "_RowCost") -> bool:
        return self.usd > _OVERRUN * stated.usd or (self.has_unpriced and self.tokens > _OVERRUN * stated.tokens)

    def statement(self, rows: int) -> str:
        cost = format_cost(Decimal(self.usd * rows), is_estimated=True, has_unpriced=self.has_unpriced)
        return (
            f"Recording {count_of(rows, 'row')} takes about {count_of(round(self.calls * rows), 'call')} and "
            f"{self.tokens * rows:,.0f} tokens: {cost}, {self.basis}."
        )


async def record_sample(job: CommandJob, rows: BatchRows, size: int, id: str | None, *, is_accepted: bool) -> int:
    """Gives the exit code. If the first rows cost much more than was stated, it asks again or stops."""
    for note in rows.table.notes:
        say(note)
    sample = heapq.nsmallest(size, _ranked(rows), key=lambda entry: entry[0])
    async with job.app() as app:
        id = id or await default_batch_id(app.store, job.workflow.name, rows, tuple)
        await check_keys(app.store, id, rows, ())
        stored = stored_results(app.store, batch=id, with_children=False, limit=sys.maxsize)
        done = {result.id: result async for result in stored if _is_recorded(result)}
        inputs = [keyed for _, keyed, _ in sample]
        left = [keyed for keyed in inputs if f"{id}:{keyed.key}" not in done]
        flawed = [keyed for keyed in inputs if (row := done.get(f"{id}:{keyed.key}")) and _failures(row)]
        stated = _measured(done.values()) or _assumed(app, job, sum(size for *_, size in sample) / len(sample))
        if job.retry and flawed:
            say(f"In {count_of(len(flawed), 'row')} only the calls that failed are made again, so they cost less.")
            left += flawed
        if left and not await _agrees(stated.statement(len(left)), is_accepted=is_accepted):
            say("Nothing was run. Add --yes to accept that cost, or lower --sample.")
            return MISUSED
        began = app.clock.time()
        # With nothing left, one recorded row still goes to the app, which refuses a batch whose prompts have changed.
        results = await _run(app, job, id, left[:_FIRST_ROWS] or inputs[:1], retry=job.retry and bool(left))
        rest, measured = left[_FIRST_ROWS:], _measured(results)
        if rest and measured and measured.exceeds(stated):
            say("The first rows cost more than was stated.")
            if not await _agrees(measured.statement(len(rest)), is_accepted=False):
                say("They are kept. Run the same command again to accept the new cost.")
                return FAILED
        if rest and (measured or (any(map(_is_recorded, results)) and _measured(done.values()))):
            results += await _run(app, job, id, rest, retry=job.retry)
        gold = ("--gold", str(rows.table.path)) if _gold_column(rows) is not None else ()
        tune = command_line("tune", "--batch", id, *gold, store=store_option(app.store))
    spend = Spend(children={result.id: result.spend.since(began) for result in results})
    done |= {result.id: result for result in results}
    ids = (f"{id}:{keyed.key}" for keyed in inputs)
    return _conclude(id, [done[row_id] for row_id in ids if row_id in done], len(inputs), spend, tune)


def _conclude(id: str, results: Sequence[Result[Any]], size: int, spend: Spend, tune: str) -> int:
    """`results` are the sample's rows so far, and `spend` is what this run paid."""
    failures = [result for result in results if not _is_recorded(result)]
    for result in failures[:_MOST_FAILURES]:
        errors = [result.error_record, *(one.error_record for launch in result.launches for one in launch.branches)]
        say(f"{result.id}: {one_line(next((error.message for error in errors if error), result.status), 400)}")
    missing = size - len(results) + len(failures)
    failed_calls = describe_failures(one for result in results if _is_recorded(result) for one in _failures(result))
    calls = count_of(spend.calls, "call")
    say(f"batch {id}: {size - missing:,} of {count_of(size, 'row')} recorded; {spend.cost}, {calls} in this run")
    for line in failed_calls:
        say(f"{line}; until those calls succeed, tune counts them as abstentions")
    if missing or failed_calls:
        say("to record the rest, fix the cause and run the same command with --retry")
    if missing < size:
        say(f"choose a panel with: {tune}")
    return FAILED if missing or failed_calls else 0


def _ranked(rows: BatchRows) -> Iterator[tuple[tuple[bool, bytes], Keyed[Any], int]]:
    """Each valid row with its rank and its length. The rank depends on its key alone, so a larger sample adds rows."""
    gold, invalid = _gold_column(rows), 0
    for key, row in rows:
        try:
            value = rows.input_of(row)
        except InputError:
            invalid += 1
            continue
        assert key is not None
        label = None if gold is None else rows.table.cells(row)[gold]
        rank = label is None or not str(label).strip(), hashlib.blake2b(key.encode(errors="replace")).digest()
        yield rank, Keyed(key, value), len(rows.table.json(row))
    if not rows.total:
        raise InputError(f"{rows.table.path} has no rows")
    if invalid:
        say(f"Left out {count_of(invalid, 'row')} that the workflow cannot take.")


def _gold_column(rows: BatchRows) -> int | None:
    return rows.table.find("gold") if rows.table.columns else None


def _assumed(app: HostedApp, job: CommandJob, characters: float) -> _RowCost:
    plan = job.workflow.plan
    calls, tokens, usd, has_unpriced = 0, 0, 0.0, False
    for step, count in _steps(plan.starts[0].nodes):
        if step in plan.model_steps:
            sent = round((characters + len(getattr(step, "instructions", ""))) / _CHARACTERS_IN_A_TOKEN)
            price = app.models.price_of(step)
            calls, tokens = calls + count, tokens + count * (sent + _ASSUMED_OUTPUT_TOKENS)
            usd += count * float(price.cost(sent, _ASSUMED_OUTPUT_TOKENS)) if price else 0
            has_unpriced |= price is None
    return _RowCost(calls, tokens, usd, has_unpriced, f"if an answer is one call of {_ASSUMED_OUTPUT_TOKENS} tokens")


def _steps(nodes: Sequence[Node], times: int = 1) -> Iterator[tuple[Step, int]]:
    """The steps that every row runs, and how often. Whatever else it runs shows in the cost of the first rows."""
    for node in nodes:
        if isinstance(node, StepNode):
            yield node.step, times
        elif isinstance(node, LaunchNode):
            for branch in node.branches:
                yield from _steps(branch.nodes, times * branch.count)


def _measured(results: Iterable[Result[Any]]) -> _RowCost | None:
    """Only a row in which every call worked shows the whole cost."""
    spends = [result.spend for result in results if _is_recorded(result) and not _failures(result)]
    if not (count := len(spends)):
        return None
    return _RowCost(
        calls=sum(spend.calls for spend in spends) / count,
        tokens=sum(spend.tokens for spend in spends) / count,
        usd=float(sum(spend.known_usd for spend in spends)) / count,
        has_unpriced=any(spend.usd is None for spend in spends),
        basis=f"going by the {count_of(count, 'row')} recorded",
    )


def _is_recorded(result: Result[Any]) -> bool:
    return result.status.has_ended and any(one.join == "vote" and ran_every_branch(one) for one in result.launches)


def _failures(result: Result[Any]) -> list[tuple[str, str]]:
    return [failure for launch in result.launches if launch.join == "vote" for failure in failures_in(launch)]


async def _agrees(statement: str, *, is_accepted: bool) -> bool:
    say(statement)
    if is_accepted or not sys.stdin.isatty():
        return is_accepted
    with suppress(EOFError):
        return (await read_line("Go on? [y/N] ")).lower() in ("y", "yes")
    return False


async def _run(
    app: HostedApp, job: CommandJob, id: str, inputs: Sequence[Keyed[Any]], *, retry: bool
) -> list[Result[Any]]:
    async with aclosing(app.map(job.workflow, inputs, id=id, budget=job.budget, retry=retry)) as results:
        return [result async for result in results]
