from decimal import Decimal

import pytest
from msgspec import Raw, json
from msgspec.structs import replace

from quoral import UsageError
from quoral.core.error_records import record_error
from quoral.journal.events import ExecutionContinued
from quoral.journal.index import map_pool
from quoral.stores.contract import BatchInputs, InvalidInput, Release
from quoral.stores.sql import search
from quoral.stores.texts import MAX_WORDS, Preview
from tests.support.writes import Pen, call, child, started, step, stopped


def given(value, **fields):
    return replace(started(**fields), input=Raw(json.encode(value)))


async def finished(store, execution_id, input, output=None, **fields):
    pen = await Pen.create(store, execution_id, start=given(input, **fields))
    await pen.write(step("scratch"), stopped("finished", output=Raw(json.encode(output))), release=Release())


async def found(store, text=None, **filters):
    while await store.index_texts():
        pass
    return [row.id for row in await store.summaries(text=text, **filters)]


async def test_every_store_finds_the_same_words(store):
    await finished(store, "a", {"text": "Refund for\nORDER-1234, Zoë"}, ["approved", 17])
    await finished(store, "b", "order 12345 NEAR the café's bar", {"city": "東京タワー", "note": "Жизнь\0 лишь नमस्ते"})
    for text, ids in {
        "order": "ba",
        "REFUNDS": "",
        "refu approv": "a",
        "order 1234": "a",
        "17": "a",
        "zoe": "a",
        "CAFÉ": "b",
        "fo": "",
        "東京": "b",
        "京東": "",
        "жизнь лишь": "b",
        "नमस्ते": "b",
        "scratch": "",
        'NEAR("bar") & -caf*:': "b",
        "refund OR bar": "",
    }.items():
        assert await found(store, text) == list(ids), text
    for text in ("?!", "word " * 100):
        with pytest.raises(UsageError, match="search"):
            await found(store, text)


async def test_words_ids_dates_and_tags_narrow_each_other(store):
    for number, execution_id in enumerate(["a_1", "ab1", "A_2", "a_3"]):
        await finished(store, execution_id, "apple", at=float(number), tags={"odd": str(number % 2)})
    assert await found(store, id_prefix="a_") == ["a_3", "a_1"]
    assert await found(store, "apple", since=1.0, until=3.0) == ["A_2", "ab1"]
    assert await found(store, "apple", tags={"odd": "1"}, before="a_3") == ["ab1"]
    assert await found(store, "pear", tags={"odd": "1"}) == []


async def test_the_index_follows_an_execution_through_a_failure_and_a_retry(store):
    pen = await Pen.create(store, "a", start=given("apple"))
    assert await found(store, "apple") == ["a"]
    error = RuntimeError("a step failed")
    error.__cause__ = ValueError("rotten")
    await pen.write(stopped("failed", error=record_error(error)))
    assert await store.previews(["a", "unknown"]) == {"a": Preview("apple", "", "ValueError: rotten")}
    assert await found(store, "rotten") == ["a"]
    await pen.write(ExecutionContinued(4.0, is_retry=True))
    assert await found(store, "rotten") == []
    await pen.write(stopped("finished", output=Raw(b'{"drink":"cider"}')), release=Release())
    assert await found(store, "apple cider") == ["a"]
    assert await store.previews(["a"]) == {"a": Preview("apple", "drink: cider")}
    await store.rename("a", "b")
    assert await found(store, "cider") == ["b"]


async def test_a_long_error_is_previewed_by_its_start_and_its_end(store):
    error = record_error(OSError("compiling\n" * 100 + "no space left"))
    await Pen.create(store, "a", stopped("failed", error=error))
    cause = (await store.previews(["a"]))["a"].cause
    assert (cause[:18], cause[-13:], len(cause)) == ("OSError: compiling", "no space left", 200)


async def test_an_output_that_is_stored_as_a_repeat_is_found(store):
    text = " ".join(f"word{number}" for number in range(1000))
    pen = await Pen.create(store, "a", start=(start := given(text)))
    stop = stopped("finished", output=Raw(json.encode(f"{text} finale")))
    await pen.write(stop, journal=[start, stop], release=Release())
    assert await found(store, "finale") == ["a"]


async def test_the_largest_text_fits_the_index(store):
    texts = [" ".join(f"{side}{number:07}{'x' * 90}" for number in range(MAX_WORDS + 500)) for side in "io"]
    await finished(store, "a", *texts)
    assert await found(store, f"i0000000 o{MAX_WORDS - 1:07}{'x' * 90}") == ["a"]


async def test_pruned_text_leaves_the_index(store, address, tmp_path):
    await finished(store, "a", "confidential")
    assert await found(store, "confidential") == ["a"]
    await store.prune(before=10.0)
    await finished(store, "b", "public")  # SQLite gives it the number of the pruned one.
    assert (await found(store, "confidential"), await found(store, "public")) == ([], ["b"])
    if address.startswith("sqlite"):
        blocks = await store._fetch("SELECT block FROM words_data UNION ALL SELECT data FROM previews")
        assert not any(b"onfidential" in block for (block,) in blocks)


async def test_two_owners_index_a_backlog_together(store, other, monkeypatch):
    monkeypatch.setattr(search, "BATCH_BYTES", 1)
    for number in range(5):
        await finished(store, str(number), "apple")
    await other.index_texts()
    assert await found(store, "apple") == await found(other, "apple") == list("43210")


async def test_a_batch_counts_its_rows_and_not_their_children(store):
    await finished(store, "a", 1, map_id="old", workflow="v")
    await finished(store, "b", 2, map_id="m")
    kid = child("kid", "c", workflow="v")
    kid = replace(kid, started=replace(kid.started, map_id="m"))
    await Pen.create(store, "c", call("0.5"), start=started(map_id="m"), pools=("c", map_pool("m")), children=[kid])
    batch = await store.batch("m")
    assert (batch.workflow, batch.statuses) == ("w", {"finished": 1, "running": 1})
    assert batch.spent.amount.usd == Decimal("0.5")
    assert await store.batch("unknown") is None
    assert (await store.map_ids(), await store.map_ids(workflow="v")) == (["m", "old"], ["old"])
    assert (
        set(await store.list_owned(root_ids=["c", "b"])) == set(await store.list_owned(map_ids=["m"])) == {"c", "kid"}
    )


async def test_a_search_ignores_trailing_zeros_stroked_letters_and_korean_particles(store):
    await finished(store, "a", {"amount": 12.5, "whole": 140, "city": "Łódź"}, "환불을 원합니다")
    await finished(store, "b", "paid 7.250 on 01.10.2027", "Tromsø")
    for id, texts in {"a": ("12.50", "12,50", "140.00", "lodz", "환불"), "b": ("7.25", "01.10.2027", "tromso")}.items():
        assert [await found(store, text) for text in texts] == [[id]] * len(texts)
    assert await found(store, "12.05") == []


async def test_a_map_without_executions_is_listed_by_when_its_inputs_were_saved(store):
    await finished(store, "a", 1, map_id="rows")
    for map_id, now in {"rows": 2e12, "later": 1e12, "earlier": -1.0}.items():
        await store.save_batch_inputs(map_id, BatchInputs(1), now=now)
    assert (await store.map_ids(), await store.map_ids(workflow="w")) == (["later", "rows", "earlier"], ["rows"])


async def test_a_batchs_inputs_are_replaced_and_go_with_its_rows(store):
    inputs = BatchInputs(3, 1, (InvalidInput("row 2", "a\0", "no number"),))
    await finished(store, "a", 1, map_id="rows")
    for map_id in ("rows", "empty"):
        await store.save_batch_inputs(map_id, BatchInputs(9), now=1.0)
        await store.save_batch_inputs(map_id, inputs, now=1.0)
        assert await store.batch_inputs(map_id) == inputs
    assert (await store.batch("rows")).ready == 0
    await store.prune(before=1e12)
    assert await store.batch_inputs("rows") == await store.batch_inputs("empty") == BatchInputs()
