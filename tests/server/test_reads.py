import asyncio


async def test_a_start_that_waits_does_not_read_back_what_it_has_just_finished(served, monkeypatch):
    reads, read = [], served.app.store.read
    monkeypatch.setattr(served.app.store, "read", lambda *given: reads.append(given) or read(*given))
    response = await served.http.post("/v1/workflows/talk/executions", json={"input": "x", "wait": True})

    assert reads == []
    assert response.json() == (await served.http.get(f"/v1/executions/{response.json()['id']}")).json()


async def test_the_requests_of_one_thread_do_not_each_watch_the_store(served, monkeypatch):
    reads, thread_head = [], served.app.store.thread_head
    monkeypatch.setattr(served.app.store, "thread_head", lambda thread: reads.append(thread) or thread_head(thread))
    body = {"input": {"unitPrice": 3, "count": 2}, "wait": True, "thread": "t"}
    responses = await asyncio.gather(*(served.http.post("/v1/workflows/bill/executions", json=body) for _ in range(60)))

    assert {response.json()["status"] for response in responses} == {"finished"}
    assert len(reads) < 60 * 15
