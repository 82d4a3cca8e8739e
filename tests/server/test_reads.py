async def test_a_start_that_waits_does_not_read_back_what_it_has_just_finished(served, monkeypatch):
    reads, read = [], served.app.store.read
    monkeypatch.setattr(served.app.store, "read", lambda *given: reads.append(given) or read(*given))
    response = await served.http.post("/v1/workflows/talk/executions", json={"input": "x", "wait": True})

    assert reads == []
    assert response.json() == (await served.http.get(f"/v1/executions/{response.json()['id']}")).json()
