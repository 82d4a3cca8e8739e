"""Compares two batches on the inputs that they share."""

import json
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from quoral.core.errors import InputError, NotFoundError
from quoral.core.statuses import ExecutionStatus
from quoral.results.result import Result
from quoral.stores.contract import Store
from quoral.tuning.answer_files import key_of
from quoral.tuning.answers import RecordedQuestion, Sample, Warn
from quoral.tuning.executions import identity, stored_results
from quoral.tuning.gold import GoldFile
from quoral.tuning.labels import match_labels, matching_field
from quoral.tuning.statistics import paired_interval

Change = Literal["fixed", "broken", "changed", "same"]


class BatchRow(Struct, frozen=True, kw_only=True):
    """What one batch did with one input."""

    execution_id: str
    status: ExecutionStatus
    output: Any
    """`None` unless it finished."""
    usd: float | None
    tokens: int
    calls: int
    seconds: float
    is_right: bool | None = None

    def answer(self, field: str | None) -> Any:
        """The part of the output that is compared."""
        return self.output.get(field) if field and isinstance(self.output, dict) else self.output


class RowPair(Struct, frozen=True, kw_only=True):
    """An input, and what each batch did with it."""

    input: Any
    gold: Any = None
    change: Change = "same"
    """`fixed` and `broken` say that only B, or only A, is right."""
    a: BatchRow
    b: BatchRow


class BatchFigures(Struct, frozen=True, kw_only=True):
    """One batch on the paired rows. The costs are means for a row."""

    id: str
    accuracy: float | None
    """In percent of the labelled rows. A row that failed is wrong."""
    failed: int
    usd: float | None
    tokens: float
    calls: float
    median_seconds: float
    p95_seconds: float
    unpaired: int
    """Its rows that are left out, because the other batch lacks their input or one of the two has not ended."""


class BatchComparison(Struct, frozen=True, kw_only=True):
    """Batch B against batch A."""

    a: BatchFigures
    b: BatchFigures
    paired: int
    labelled: int
    field: str | None
    """The field of the output that was compared, if not the whole."""
    difference: float | None
    """B's accuracy less A's, in points."""
    interval: tuple[float, float] | None
    """The difference's paired 95% interval."""
    verdict: Literal["better", "worse", "unclear"] | None
    """Of B. It is `unclear` while the interval includes 0."""
    fixed: int
    broken: int
    changed: tuple[RowPair, ...]
    """The rows whose answers differ: the broken ones, the fixed ones, then the others."""


async def compare_batches(
    store: Store, a: str, b: str, gold: Path | None, field: str | None, warn: Warn
) -> BatchComparison:
    """See `quoral.tuning.compare`."""
    (rows_a, size_a), (rows_b, size_b) = await _ended_rows(store, a), await _ended_rows(store, b)
    pairs = [
        RowPair(input=input, a=one, b=other)
        for key, rows in rows_a.items()
        for (input, one), (_, other) in zip(rows, rows_b.get(key, ()), strict=False)
    ]
    if not pairs:
        raise InputError(f"the batches {a!r} and {b!r} have ended no execution on the same input")
    for batch, size in ((a, size_a), (b, size_b)):
        if size > len(pairs):
            warn(f"Left out {size - len(pairs):,} of {size:,} rows of {batch}: unfinished, or not in the other batch.")
    labels = _labels(pairs, GoldFile(gold, warn), warn) if gold else {}
    outputs = [(row.output, {labels[at]}) for at in labels for row in (pairs[at].a, pairs[at].b)]
    if field and not any(isinstance(row.output, dict) and field in row.output for p in pairs for row in (p.a, p.b)):
        raise InputError(f"no output has a field {field!r}")
    field = field or matching_field(outputs)
    pairs = _judged(pairs, labels, field, warn)

    gains = [bool(pair.b.is_right) - bool(pair.a.is_right) for pair in pairs if pair.a.is_right is not None]
    low, high = paired_interval(gains or [0])
    order = ("broken", "fixed", "changed")
    return BatchComparison(
        a=_figures(a, [pair.a for pair in pairs], size_a),
        b=_figures(b, [pair.b for pair in pairs], size_b),
        paired=len(pairs),
        labelled=len(gains),
        field=field,
        difference=100 * fmean(gains) if gains else None,
        interval=(low, high) if gains else None,
        verdict=("better" if low > 0 else "worse" if high < 0 else "unclear") if gains else None,
        fixed=gains.count(1),
        broken=gains.count(-1),
        changed=tuple(pair for change in order for pair in pairs if pair.change == change),
    )


async def _ended_rows(store: Store, batch: str) -> tuple[dict[str, list[tuple[Any, BatchRow]]], int]:
    """The executions that ended, by input and in the order of their ids; and the size of the batch."""
    size, ended = 0, []
    async for result in stored_results(store, batch=batch, with_children=False, limit=sys.maxsize):
        size += 1
        if result.status.has_ended:
            ended.append((result.input, _row(result)))
    if not size:
        recent = dict.fromkeys(row.map_id for row in await store.summaries(limit=5000) if row.map_id)
        known = f"; the latest are {', '.join(map(repr, list(recent)[:5]))}" if recent else ""
        raise NotFoundError(f"the store has no batch {batch!r}{known}")
    rows = defaultdict(list)
    for input, row in sorted(ended, key=lambda pair: (len(pair[1].execution_id), pair[1].execution_id)):
        rows[identity(input)].append((input, row))
    return rows, size


def _row(result: Result) -> BatchRow:
    spend, (started, ended) = result.spend, result.span
    return BatchRow(
        execution_id=result.id,
        status=result.status,
        output=result.output if result.status == ExecutionStatus.FINISHED else None,
        usd=None if spend.usd is None else float(spend.usd),
        tokens=spend.tokens,
        calls=spend.calls,
        seconds=(ended or started) - started,
    )


def _labels(pairs: Sequence[RowPair], gold: GoldFile, warn: Warn) -> dict[int, str]:
    """By the pair's position. A bare key is one of A's, since B may number its rows otherwise."""
    of_a = gold.labels({pair.a.execution_id: pair.input for pair in pairs})
    of_b = gold.labels({pair.b.execution_id: pair.input for pair in pairs}, by_key=not of_a)
    found = (of_a.get(pair.a.execution_id) or of_b.get(pair.b.execution_id) for pair in pairs)
    labels = {at: label for at, label in enumerate(found) if label}
    if not labels:
        raise InputError(
            f"no row of the --gold file has the id or the input of a paired row, such as {pairs[0].a.execution_id!r}"
        )
    if len(labels) < len(pairs):
        warn(f"{len(pairs) - len(labels):,} of {len(pairs):,} rows have no label, and do not count in the accuracy.")
    return labels


def _judged(pairs: Sequence[RowPair], labels: dict[int, str], field: str | None, warn: Warn) -> list[RowPair]:
    keys = [[key_of(row.answer(field)) for row in (pair.a, pair.b)] for pair in pairs]
    if labels:
        ids = [pair.a.execution_id for pair in pairs]
        match_labels(
            [RecordedQuestion(tuple(map(Sample, keys[at])), labels[at], source=ids[at]) for at in labels], warn
        )
    # Each answer is judged alone, since the batches may spell the right one differently.
    answers = [RecordedQuestion((Sample(key),), labels[at]) for at in labels for key in keys[at]]
    is_right = iter(
        [one.gold == one.samples[0].key for one in match_labels(answers, lambda _: None)] if answers else []
    )
    judged = []
    for at, pair in enumerate(pairs):
        change: Change = "same" if keys[at][0] == keys[at][1] and pair.a.status == pair.b.status else "changed"
        if at in labels:
            a, b = replace(pair.a, is_right=next(is_right)), replace(pair.b, is_right=next(is_right))
            pair = replace(pair, gold=json.loads(labels[at]), a=a, b=b)
            change = change if a.is_right == b.is_right else "fixed" if b.is_right else "broken"
        judged.append(replace(pair, change=change))
    return judged


def _figures(id: str, rows: Collection[BatchRow], size: int) -> BatchFigures:
    marks = [row.is_right for row in rows if row.is_right is not None]
    prices = [row.usd for row in rows if row.usd is not None]
    seconds = sorted(row.seconds for row in rows)
    return BatchFigures(
        id=id,
        accuracy=100 * fmean(marks) if marks else None,
        failed=sum(row.status != ExecutionStatus.FINISHED for row in rows),
        usd=fmean(prices) if len(prices) == len(rows) else None,
        tokens=fmean(row.tokens for row in rows),
        calls=fmean(row.calls for row in rows),
        median_seconds=median(seconds),
        p95_seconds=seconds[(95 * len(seconds) - 1) // 100],
        unpaired=size - len(rows),
    )
