import pytest

from quoral import StoreError
from tests.studio.pages import crawl, words
from tests.studio.reporting import figures_on
from tests.studio.samples import MARKUP, confirm, family, fragile, marked, offer, payment, vote
from tests.studio.test_finding import parity, run_batch


@pytest.mark.parametrize("path", ["/", "/toke/", "/token2/", "/TOKEN/", "/é/", "/static/studio.css", "/inbox"])
async def test_nothing_is_served_without_the_token(client, path):
    response = await client.get(f"http://127.0.0.1:7867{path}")
    assert response.status_code == 403
    assert "quoral studio" in response.text


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 200), ("127.0.0.1", 200), ("site.example", 403), ("localhost.site.example", 403), ("", 403)],
)
async def test_only_a_loopback_host_is_answered(client, host, status):
    assert (await client.get("", headers={"Host": host})).status_code == status


@pytest.mark.parametrize("origin", ["http://site.example", "http://127.0.0.1:1", "null"])
async def test_a_foreign_origin_changes_nothing(client, run, viewer, origin):
    await run(confirm, "Go?")
    assert (await client.post("cancel?id=run", headers={"Origin": origin})).status_code == 403
    assert (await viewer.get("run")).status == "paused"


async def test_following_a_link_changes_nothing(client, run, viewer):
    await run(confirm, "Go?")
    assert (await client.get("cancel?id=run")).status_code == 405
    assert (await viewer.get("run")).status == "paused"


async def test_every_link_works_and_every_page_is_escaped_local_and_under_the_policy(client, run, address):
    for number, workflow in enumerate((marked, offer, fragile, payment, vote)):
        await run(workflow, MARKUP, id=f"{number}{MARKUP}")
    await run(family, "one")
    await run_batch(address, fragile, ["1", MARKUP, [MARKUP]], "rows")
    for id in "ab":
        await run_batch(address, parity, [1], id, lambda _, id=id: id + MARKUP)
    for place in ("compare?a=a&b=b", "frontier?name=parity"):
        response = await figures_on(client, place)
        assert (response.status_code, "<img src=x" in response.text) == (200, False)
    paths = set()
    async for response in crawl(client):
        paths.add(response.url.path.removeprefix("/token/"))
        assert response.status_code == 200, response.url
        if response.url.path.endswith("/download"):
            assert response.headers["content-disposition"].startswith("attachment")
            continue
        assert "<img src=x" not in response.text
        assert "<script>" not in response.text
        assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert paths >= {"", "execution", "launch", "step", "steps", "inbox", "pause", "workflows", "workflow"}
    assert paths >= {"batches", "batch", "download", "frontier"}


async def test_text_that_reorders_itself_is_spelled_out(client, run):
    pause = (await run(confirm, "pay \u202e001")).pauses[0]
    assert "pay \\u202e001" in words(await client.get("pause", params={"id": pause.id}))


async def test_a_store_failure_is_shown_without_a_password(client, viewer, monkeypatch):
    async def fail(**_):
        raise StoreError("cannot reach postgresql://me:hunter2@db/quoral")

    monkeypatch.setattr(viewer.store, "summaries", fail)
    response = await client.get("")
    assert response.status_code == 503
    assert "cannot reach postgresql://me:[redacted]@db/quoral" in words(response)


@pytest.mark.parametrize(
    ("address_", "status", "message"),
    [
        ("execution", 400, "lacks its id"),
        ("execution?id=nope", 404, "no execution has the id 'nope'"),
        ("execution?id=%00", 400, "NUL"),
        ("?status=odd", 400, "a status is one of"),
        ("steps?id=run&page=two", 400, "page takes a whole number"),
        ("step?id=run&path=nope", 404, "no step at 'nope'"),
        ("step?id=run&path=parallel/x", 404, "no step at 'parallel/x'"),
        ("launch?id=run&path=nope", 404, "no launch at 'nope'"),
        ("pause?id=nope", 404, "no pause has the id"),
        ("workflow?name=nope", 404, "no workflow named 'nope'"),
        ("no/such/page", 404, "Not Found"),
    ],
)
async def test_a_wrong_address_names_its_fault(client, run, address_, status, message):
    await run(vote, "6 x 7")
    response = await client.get(address_)
    assert (response.status_code, message in words(response)) == (status, True)
