import pytest

from quoral import App, Retry, Workflow, action, start
from tests.studio.pages import follow, links, words
from tests.studio.samples import batched, confirm, family, fragile, numbers, panel, vote, wide


async def test_executions_are_filtered_and_paged_with_none_lost(client, address, run):
    await run(fragile, "x", id="broken")
    async with App(store=address) as app:
        assert len([result async for result in app.map(fragile, map(str, range(60)), id="row")]) == 60
    first = await client.get("", params={"status": "finished", "batch": "row", "workflow": "fragile"})
    second = await follow(client, first, "Older")
    shown = [text for page in (first, second) for text in links(page) if text.startswith(("row:", "broken"))]
    assert sorted(shown) == sorted(f"row:{number}" for number in range(60))
    assert "Older" not in links(second)
    failed = await client.get("?status=failed")
    assert "broken" in links(failed)
    assert "row:" not in words(failed)


@pytest.mark.parametrize("id", ["a/b", "..", "a b+c&d=e#f?%2F", "日本語"])
async def test_any_id_can_be_opened(client, run, id):
    await run(fragile, "7", id=id)
    step = await follow(client, await follow(client, await client.get(""), id), "parse")
    assert "Answer 7" in words(step)


async def test_the_timeline_gives_each_verdict_and_marks_the_decision_and_deadline(client, run):
    await run(panel, "cv")
    page = await client.get("execution?id=run")
    for told in ("skills counted 1.5 s", "risks rejected 1 s", "growth cancelled 3 s", "It cites nothing in the CV."):
        assert told in words(page)
    assert "decision at 3 s" in page.text
    assert "deadline at 5 s" in page.text


async def test_a_vote_shows_its_tally_and_hedge(client, run):
    await run(vote, "6 x 7")
    page = words(await client.get("execution?id=run"))
    assert "Tally parallel 42 won 3 41 1" in page
    assert "hedge; voted 42" in page


async def test_a_child_unfolds_and_leads_back_to_its_parent(client, run):
    result = await run(family, "one")
    step = await follow(client, await client.get("execution?id=run"), "skills")
    assert step.url.params["id"] == result.children[0].id
    child = await follow(client, step, f"panel {result.children[0].id}")
    assert (await follow(client, child, "Parent and root run")).url.params["id"] == "run"


async def test_a_step_shows_its_input_prompt_tools_answer_and_cost(client, run):
    await run(panel, "Eight years at Acme")
    page = words(await follow(client, await client.get("execution?id=run"), "skills"))
    for told in (
        "From the execution's input Eight years at Acme",
        "Instructions Score technical skill. Prompt Eight years at Acme",
        'Tool call look_up {"employer":"Acme"} Tool result look_up Acme has 40 staff.',
        "Answer score 8 reason Eight years of Python.",
        "Cost $0.0028 Tokens 2,000 in 200 out",
        "grounded accepted",
    ):
        assert told in page


async def test_a_rejected_step_gives_the_arbiters_reason(client, run):
    await run(panel, "cv")
    page = words(await client.get("step?id=run&path=parallel/1/risks"))
    assert "Rejected by grounded: It cites nothing in the CV." in page


async def test_a_step_after_a_join_shows_only_the_counted_answers(client, run):
    await run(panel, "cv")
    page = words(await client.get("step?id=run&path=average"))
    assert "Led a team of four." in page
    assert "Just a feeling." not in page


@action
async def letters(count: int) -> list[bool]:
    return [True] * count


@action
async def beside(word: str, flags: list[bool]) -> bytes:
    return word.encode()


async def test_a_branch_shows_its_own_item_or_batch_and_other_lists_whole(client, run):
    flow = start(int).to(letters).to(numbers).for_each(beside).join().finish(list[bytes])
    await run(Workflow("zipped", flow), 2)
    page = words(await client.get("step?id=run&path=for_each/1/beside"))
    assert "item 1 of its 2 word-1 From letters [ true, true ]" in page
    await run(batched, 10, id="batched")
    page = await follow(client, await client.get("steps?id=batched&under=for_each/2"), "for_each/2/size")
    assert 'items 8 to 9 of its 10 [ "word-8", "word-9" ]' in words(page)


async def test_each_attempt_of_a_step_can_be_read(client, run):
    failures = [ValueError("first try")]

    @action(retry=Retry(attempts=2))
    async def flaky(text: str) -> int:
        if failures:
            raise failures.pop()
        return 7

    await run(Workflow("flaky", start(str).to(flaky).finish(int)), "x")
    latest = await client.get("step?id=run&path=flaky")
    assert "Attempt 2 of 2" in words(latest)
    earlier = words(await follow(client, latest, "Earlier"))
    assert "first try" in earlier
    assert "in flaky raise failures.pop()" in earlier


async def test_long_text_is_cut_until_asked_for_but_a_question_is_whole(client, run):
    pause = (await run(confirm, "x" * 30_000 + "the end")).pauses[0]
    page = await client.get("execution?id=run")
    assert "the end" not in page.text
    assert "the end" in (await follow(client, page, "Show all 30,007 characters")).text
    assert "the end" in (await client.get("pause", params={"id": pause.id})).text


async def test_every_branch_of_a_wide_launch_is_on_some_page(client, run):
    await run(wide, 120)
    pages = [await follow(client, await client.get("execution?id=run"), "70 more branches")]
    while "Next" in links(pages[-1]):
        pages.append(await follow(client, pages[-1], "Next"))
    assert [text for page in pages for text in links(page) if "[" in text] == [f"shout[{n}]" for n in range(120)]


async def test_branches_are_filtered_by_state(client, run):
    await run(panel, "cv")
    page = await follow(client, await client.get("launch?id=run&path=parallel"), "rejected 1")
    assert {"skills", "risks", "fit", "growth"} & set(links(page)) == {"risks"}


async def test_cancelling_needs_no_worker_and_withdraws_the_pause(client, run, viewer):
    await run(confirm, "Go?")
    page = await client.post("cancel?id=run", headers={"Origin": "http://127.0.0.1:7867"})
    assert "confirm run cancelled" in words(page)
    assert await viewer.pauses() == []


async def test_a_retry_says_that_it_waits_for_a_worker_until_one_takes_it(client, run):
    failures = [ValueError("not yet")]

    @action
    async def once(text: str) -> int:
        if failures:
            raise failures.pop()
        return 1

    workflow = Workflow("once", start(str).to(once).finish(int))
    await run(workflow, "x")
    assert "a worker must be running" in words(await client.post("retry?id=run"))
    assert (await run(workflow, "x")).output == 1
    assert "a worker must be running" not in words(await client.get("execution?id=run"))
    refused = await client.post("retry?id=run")
    assert (refused.status_code, "nothing to retry" in words(refused)) == (400, True)


async def test_many_counted_answers_do_not_hide_the_one_failure(client, run):
    @action
    async def check(word: str) -> bool:
        if word == "word-70":
            raise ValueError("the odd one out")
        return True

    await run(Workflow("checks", start(int).to(numbers).for_each(check).join_quorum(min=99).finish(list[bool])), 100)
    assert "the odd one out" in words(await client.get("execution?id=run"))
