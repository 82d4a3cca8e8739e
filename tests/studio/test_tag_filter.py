from quoral import Question, Workflow, start

asking = Workflow("asking", start(str).to(Question("approve", input=str, output=bool)).finish(bool))


async def test_executions_and_the_inbox_are_filtered_by_tag(run, client):
    for customer in ("acme", "initech"):
        await run(asking, "ok?", id=f"run-of-{customer}", tags={"customer": customer})
    for page in ("./", "inbox"):
        text = (await client.get(page, params={"tag": "customer=acme"})).text
        assert ("run-of-acme" in text, "run-of-initech" in text) == (True, False)
